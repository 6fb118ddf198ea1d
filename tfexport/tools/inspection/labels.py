"""Makes short labels for the rows and columns of a matrix, no two of them alike."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix

from tfexport.tools.inspection.wording import escaped

# A shortened label shows this many characters before the place where two texts part.
_CONTEXT = 3


def labels(texts: Sequence[str], max_length: int = 18) -> list[str]:
    """Returns a quoted label for each text.

    A text that starts like another keeps the place where the two part. Labels that are still alike
    get their text's number.
    """
    escaped_texts = [escaped(text) for text in texts]
    # This is the length of the longest prefix that each text shares with another.
    shared = dict.fromkeys(escaped_texts, 0)
    for pair in pairwise(sorted(escaped_texts)):
        prefix_length = len(commonprefix(pair))  # noqa: RUF071, since these are not paths
        for text in pair:
            shared[text] = max(shared[text], prefix_length)
    shortened = [_shortened(text, shared[text], max_length) for text in escaped_texts]
    uses = Counter(shortened)
    return [
        f"'{label}' #{number}" if uses[label] > 1 else f"'{label}'"
        for number, label in enumerate(shortened, 1)
    ]


def _shortened(text: str, shared: int, max_length: int) -> str:
    """Cuts a text to `max_length`, but keeps what follows its first `shared` characters."""
    if len(text) <= max_length:
        return text
    start = text[: max_length - 1]
    if shared + _CONTEXT < len(start):
        return f"{start}…"
    head = text[: max_length // 4]
    room = max_length - len(head) - 1
    rest = text[min(shared - _CONTEXT, len(text) - room) :]
    if len(rest) > room:
        rest = f"{rest[: room - 1]}…"
    return f"{head}…{rest}"
