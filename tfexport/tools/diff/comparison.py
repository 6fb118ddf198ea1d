"""One text under two tokenizers, in the groups that the `align` signature gives."""

from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import Self

import numpy as np

from tfexport.tokenizer.alignment.offsets import TokenSpans, group_bounds, group_ends


class Kind(IntFlag):
    """Flags, so that groups shown as one span have the union of their kinds."""

    ONE_TO_ONE = 0
    STUDENT_SPLIT = 1
    TEACHER_SPLIT = 2
    BOTH_SPLIT = 3
    # One side has no token here, as where it drops the white space at the end of a text.
    ONE_SIDED = 4


KINDS = {
    Kind.ONE_TO_ONE: "one_to_one",
    Kind.STUDENT_SPLIT: "student_split",
    Kind.TEACHER_SPLIT: "teacher_split",
    Kind.BOTH_SPLIT: "both_split",
    Kind.ONE_SIDED: "one_sided",
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """Group `g` ends at byte `end[g]`, and holds a side's tokens `bounds[g]:bounds[g + 1]`."""

    number: int
    data: bytes
    student: TokenSpans
    teacher: TokenSpans
    student_bounds: np.ndarray
    teacher_bounds: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, number: int, text: str, student: TokenSpans, teacher: TokenSpans) -> Self:
        end = group_ends(student, teacher)
        bounds = group_bounds(student, end), group_bounds(teacher, end)
        return cls(number, text.encode(), student, teacher, *bounds, end)

    @cached_property
    def kinds(self) -> np.ndarray:
        ours, theirs = (b[1:] - b[:-1] for b in (self.student_bounds, self.teacher_bounds))
        kinds = (ours > 1) * int(Kind.STUDENT_SPLIT) + (theirs > 1) * int(Kind.TEACHER_SPLIT)
        kinds[(ours == 0) | (theirs == 0)] = Kind.ONE_SIDED
        return kinds

    @property
    def disagreeing(self) -> int:
        return int(np.count_nonzero(self.kinds))
