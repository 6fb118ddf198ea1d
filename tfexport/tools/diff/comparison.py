"""Compares one text under two tokenizers, in the groups that the `align` signature gives."""

from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import Self

import numpy as np

from tfexport.tokenizer.alignment.offsets import TokenSpans, group_bounds, group_ends


class Kind(IntFlag):
    """Says which sides have several tokens in a group.

    These are flags, so that groups shown as one span have the union of their kinds.
    """

    ONE_TO_ONE = 0
    STUDENT_SPLIT = 1
    TEACHER_SPLIT = 2
    BOTH_SPLIT = 3
    # One side has no token here, as where it drops the white space at the end of a text.
    ONE_SIDED = 4


# The name of each kind in the JSON and in the style sheet.
KINDS = {
    Kind.ONE_TO_ONE: "one_to_one",
    Kind.STUDENT_SPLIT: "student_split",
    Kind.TEACHER_SPLIT: "teacher_split",
    Kind.BOTH_SPLIT: "both_split",
    Kind.ONE_SIDED: "one_sided",
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """Holds one text, both sides' tokens, and their alignment groups.

    Group `g` ends at byte `end[g]`, and holds a side's tokens `bounds[g]:bounds[g + 1]`.
    """

    # The text's position in the corpus, from 1.
    number: int
    # The text in UTF-8.
    data: bytes
    student: TokenSpans
    teacher: TokenSpans
    student_bounds: np.ndarray
    teacher_bounds: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, number: int, text: str, student: TokenSpans, teacher: TokenSpans) -> Self:
        """Aligns the two sides' tokens of `text`."""
        end = group_ends(student, teacher)
        bounds = group_bounds(student, end), group_bounds(teacher, end)
        return cls(number, text.encode(), student, teacher, *bounds, end)

    @cached_property
    def kinds(self) -> np.ndarray:
        """Returns each group's `Kind` as an integer, `[groups]`."""
        student_counts = self.student_bounds[1:] - self.student_bounds[:-1]
        teacher_counts = self.teacher_bounds[1:] - self.teacher_bounds[:-1]
        kinds = np.where(student_counts > 1, int(Kind.STUDENT_SPLIT), 0)
        kinds |= np.where(teacher_counts > 1, int(Kind.TEACHER_SPLIT), 0)
        kinds[(student_counts == 0) | (teacher_counts == 0)] = Kind.ONE_SIDED
        return kinds

    @property
    def disagreeing(self) -> int:
        """Returns how many groups are not one to one."""
        return int(np.count_nonzero(self.kinds))
