"""Groups and tokens as whole characters, since people cannot read part of one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff.comparison import Comparison, Kind

# How much of one text the views show. The statistics and the JSON cover all of it.
SHOWN_BYTES = 200_000

# What would drive a terminal, vanish in a page, or turn the text around it backwards.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class GroupSpan(NamedTuple):
    """One group, or the several that split a character. `student` and `teacher` slice the ids."""

    start: int
    end: int
    kind: Kind
    student: slice
    teacher: slice


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def spans(comparison: Comparison, only_disagreeing: bool = False) -> Iterator[GroupSpan]:
    if not len(comparison.end):
        return
    data = comparison.data
    is_last = _between_characters(data, comparison.end)
    is_last[-1] = True
    cuts = np.concatenate([[0], is_last.nonzero()[0] + 1])
    kinds = np.bitwise_or.reduceat(comparison.kinds, cuts[:-1])
    ends = [0, *comparison.end[is_last].tolist()]
    ends[-1] = character_end(data, ends[-1])
    ours = comparison.student_bounds[cuts].tolist()
    theirs = comparison.teacher_bounds[cuts].tolist()
    chosen = kinds.nonzero()[0] if only_disagreeing else np.arange(len(kinds))
    for i, kind in zip(chosen.tolist(), kinds[chosen].tolist(), strict=True):
        student, teacher = slice(ours[i], ours[i + 1]), slice(theirs[i], theirs[i + 1])
        yield GroupSpan(ends[i], ends[i + 1], _SHOWN_AS[kind], student, teacher)


# A span is one-sided only if nothing in it is split.
_SHOWN_AS = [Kind(flags & 3 or flags) for flags in range(8)]


def token_runs(data: bytes, tokens: TokenSpans) -> Iterator[tuple[int, int, slice]]:
    """The start, the end and the tokens of each shortest run that covers whole characters."""
    if not len(tokens.ids):
        return
    is_last = _between_characters(data, tokens.end) & (tokens.end > tokens.start)
    is_last[:-1] &= tokens.start[1:] >= tokens.end[:-1]
    is_last[-1] = True
    starts, ends = tokens.start.tolist(), tokens.end.tolist()
    first = 0
    for last in is_last.nonzero()[0].tolist():
        start = starts[first]
        # The vocabulary may lack a character's first byte.
        while start < len(data) and data[start] & 0xC0 == 0x80:
            start -= 1
        yield start, character_end(data, ends[last]), slice(first, last + 1)
        first = last + 1


def character_end(data: bytes, offset: int) -> int:
    while offset < len(data) and data[offset] & 0xC0 == 0x80:
        offset += 1
    return min(offset, len(data))


def _between_characters(data: bytes, offsets: np.ndarray) -> np.ndarray:
    return np.frombuffer(data + b"\0", np.uint8)[offsets] & 0xC0 != 0x80
