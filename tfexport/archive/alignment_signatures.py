"""The signatures that set two tokenizers side by side. Each is the method of that name."""

from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from tfexport.alignment.groups import align
from tfexport.alignment.ids import Spelled, align_spelled, compare, first_difference
from tfexport.archive.rows import Errors, Outputs
from tfexport.archive.token_signatures import Signatures
from tfexport.limits import Limits
from tfexport.tokenizer.flat import lengths_of
from tfexport.tokenizer.graph import GraphTokenizer


class Party(NamedTuple):
    tokenizer: GraphTokenizer
    # The ids that may frame a text.
    special: Collection[int]


class AlignmentSignatures:
    def __init__(self, student: Party, teacher: Party, limits: Limits) -> None:
        self._student, self._teacher, self._limits = student, teacher, limits

    def all(self) -> Signatures:
        spell = all(p.tokenizer.description.spells_text for p in (self._student, self._teacher))
        return {"align": self.align} | ({"align_ids": self.align_ids} if spell else {})

    def align(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        text = errors.checked_text(text)
        student = teacher = self._student.tokenizer.encode(text)
        if self._teacher.tokenizer is not self._student.tokenizer:
            teacher = self._teacher.tokenizer.encode(text)
        errors.check_width(lengths_of(student.splits), lengths_of(teacher.splits))
        groups = align(student, teacher)
        return errors.reply(
            student_ids=errors.dense(student.ids, student.splits),
            student_length=errors.clear(lengths_of(student.splits)),
            student_group=errors.dense(groups.student, student.splits, -1),
            teacher_ids=errors.dense(teacher.ids, teacher.splits),
            teacher_length=errors.clear(lengths_of(teacher.splits)),
            teacher_group=errors.dense(groups.teacher, teacher.splits, -1),
            group_end=errors.dense(groups.end, groups.splits),
            group_count=errors.clear(lengths_of(groups.splits)),
        )

    def align_ids(
        self,
        student_ids: tf.Tensor,
        student_length: tf.Tensor,
        teacher_ids: tf.Tensor,
        teacher_length: tf.Tensor,
    ) -> Outputs:
        errors = Errors(student_length, self._limits)
        sides = [
            (party, *errors.spellable_ids(ids, length, party.tokenizer.spelling))
            for party, ids, length in (
                (self._student, student_ids, student_length),
                (self._teacher, teacher_ids, teacher_length),
            )
        ]
        student, teacher = (Spelled(*party, ids, errors.clear(size)) for party, ids, size in sides)
        agrees, reading = compare(student, teacher)
        at = tf.strings.as_string(first_difference(student, teacher, ~agrees))
        message = tf.strings.join(["the two sides spell different text, from byte ", at])
        errors.add(~agrees, "text_mismatch", message)
        groups = align_spelled(student, teacher, reading, errors.ok)
        return errors.reply(
            student_group=groups.student,
            teacher_group=groups.teacher,
            group_end=errors.dense(groups.end, groups.splits),
            group_count=errors.clear(lengths_of(groups.splits)),
        )
