"""Short labels for the rows and columns of a matrix, no two of them alike."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix

from tfexport.tools.inspection.wording import escaped


def labels(texts: Sequence[str], most: int = 18) -> list[str]:
    """In quotes. A text that starts like another keeps the place where the two part."""
    whole = [escaped(text) for text in texts]
    ordered = sorted(whole)
    shared = dict.fromkeys(whole, 0)
    for pair in pairwise(ordered):
        alike = len(commonprefix(pair))  # noqa: RUF071, since these are not paths
        for text in pair:
            shared[text] = max(shared[text], alike)
    short = [_shortened(text, shared[text], most) for text in whole]
    uses = Counter(short)
    return [f"'{label}'" + f" #{i}" * (uses[label] > 1) for i, label in enumerate(short, 1)]


def _shortened(text: str, shared: int, most: int) -> str:
    if len(text) <= most:
        return text
    if shared < most - 4:
        return f"{text[: most - 1]}…"
    head = most // 4
    room = most - head - 1
    rest = text[min(shared - 3, len(text) - room) :]
    return f"{text[:head]}…{rest if len(rest) <= room else f'{rest[: room - 1]}…'}"
