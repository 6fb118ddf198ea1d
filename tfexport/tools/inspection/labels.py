"""Makes short labels for the rows and columns of a matrix, no two of them alike."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from os.path import commonprefix

from tfexport.tools.inspection.wording import escaped

# A shortened label shows up to this many characters before a place where two texts part.
_CONTEXT = 3
# It shows at least this many characters of each such place.
_MIN_EXCERPT = 4


def labels(texts: Sequence[str], max_length: int = 18) -> list[str]:
    """Returns a quoted label for each text.

    Long texts that would get one label keep the places where they part, as far as those fit. Labels
    that are still alike get their text's number.
    """
    escaped_texts = [escaped(text) for text in texts]
    places: dict[str, list[int]] = {text: [] for text in escaped_texts}
    for _ in range(max_length // (_MIN_EXCERPT + 1)):
        by_label = defaultdict(list)
        for text, own in places.items():
            # Texts that part only in a label's last characters would look alike too.
            by_label[_shortened(text, own, max_length - (0 if own else _CONTEXT))].append(text)
        for alike in (group for group in by_label.values() if len(group) > 1):
            place = len(commonprefix(alike))  # noqa: RUF071, since these are not paths
            for text in alike:
                places[text] = sorted({*places[text], place})
    shortened = [_shortened(text, places[text], max_length) for text in escaped_texts]
    uses = Counter(shortened)
    return [
        f"'{label}' #{number}" if uses[label] > 1 else f"'{label}'"
        for number, label in enumerate(shortened, 1)
    ]


def _shortened(text: str, places: Sequence[int], max_length: int) -> str:
    """Cuts a text to about `max_length`, and keeps an excerpt from each of the sorted `places`."""
    if len(text) <= max_length:
        return text
    if not places:
        return f"{text[: max_length - 1]}…"
    # The text's start gets a share of the room, unless the places need all of it.
    head = max_length // 4 if len(places) == 1 else 0
    size = (max_length - head - 1) // len(places) - 1
    kept = set(range(head))
    for place in places:
        start = min(max(place - min(_CONTEXT, size // 3), 0), len(text) - size)
        kept.update(range(start, start + size))
    shown = (c if at in kept else "…" * (at == 0 or at - 1 in kept) for at, c in enumerate(text))
    return "".join(shown)
