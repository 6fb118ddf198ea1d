"""Joins groups and tokens into spans of whole characters, since nobody can read part of one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff.comparison import KINDS, Comparison, Kind

# How much of one text the views show. The statistics and the JSON cover all of it.
SHOWN_BYTES = 200_000

# In UTF-8, each byte of a character but the first has the form 10xxxxxx.
_CONTINUATION_MASK = 0b1100_0000
_CONTINUATION_BITS = 0b1000_0000

# Characters that would drive a terminal, vanish in a page, or turn the text around them backwards.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# The kind to show for each union of kinds. A span is one-sided only if nothing in it is split.
_SHOWN_AS = {int(kind): kind for kind in KINDS} | {
    int(split | Kind.ONE_SIDED): split
    for split in (Kind.STUDENT_SPLIT, Kind.TEACHER_SPLIT, Kind.BOTH_SPLIT)
}


class GroupSpan(NamedTuple):
    """Holds one group, or the several that split a character.

    `start` and `end` are byte offsets, and `student` and `teacher` slice each side's ids.
    """

    start: int
    end: int
    kind: Kind
    student: slice
    teacher: slice


def visible(text: str) -> str:
    """Returns `text` with its control characters written as escapes."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def spans(comparison: Comparison, only_disagreeing: bool = False) -> Iterator[GroupSpan]:
    """Yields the spans of a text in order, or only those that are not one to one."""
    if not len(comparison.end):
        return
    data = comparison.data
    ends_span = starts_character(data)[comparison.end]
    ends_span[-1] = True
    group_bounds = np.concatenate([[0], ends_span.nonzero()[0] + 1])
    kinds = np.bitwise_or.reduceat(comparison.kinds, group_bounds[:-1])
    ends = [0, *comparison.end[ends_span].tolist()]
    ends[-1] = character_end(data, ends[-1])
    student_bounds = comparison.student_bounds[group_bounds].tolist()
    teacher_bounds = comparison.teacher_bounds[group_bounds].tolist()
    chosen = kinds.nonzero()[0] if only_disagreeing else np.arange(len(kinds))
    for i, kind in zip(chosen.tolist(), kinds[chosen].tolist(), strict=True):
        student, teacher = (
            slice(student_bounds[i], student_bounds[i + 1]),
            slice(teacher_bounds[i], teacher_bounds[i + 1]),
        )
        yield GroupSpan(ends[i], ends[i + 1], _SHOWN_AS[kind], student, teacher)


def token_runs(data: bytes, tokens: TokenSpans) -> Iterator[tuple[int, int, slice]]:
    """Yields the start, the end and the tokens of each shortest run of whole characters."""
    if not len(tokens.ids):
        return
    ends_run = starts_character(data)[tokens.end] & (tokens.end > tokens.start)
    ends_run[:-1] &= tokens.start[1:] >= tokens.end[:-1]
    ends_run[-1] = True
    starts, ends = tokens.start.tolist(), tokens.end.tolist()
    first = 0
    for last in ends_run.nonzero()[0].tolist():
        start = starts[first]
        # The vocabulary may lack a character's first byte.
        while start < len(data) and data[start] & _CONTINUATION_MASK == _CONTINUATION_BITS:
            start -= 1
        yield start, character_end(data, ends[last]), slice(first, last + 1)
        first = last + 1


def character_end(data: bytes, offset: int) -> int:
    """Returns the first character boundary from `offset` on, and at most `len(data)`."""
    while offset < len(data) and data[offset] & _CONTINUATION_MASK == _CONTINUATION_BITS:
        offset += 1
    return min(offset, len(data))


def starts_character(data: bytes) -> np.ndarray:
    """Tells for each offset, `[bytes + 1]`, whether a character starts there or the text ends."""
    return np.frombuffer(data + b"\0", np.uint8) & _CONTINUATION_MASK != _CONTINUATION_BITS
