"""Groups the tokens of two tokenizers: a group closes at each byte where both end a token."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.ops.ragged import lengths_of, positions, previous, row_of, splits_of
from tfexport.tokenizer.graph import Tokens


class Groups(NamedTuple):
    """Holds the groups of a batch, each a student's and a teacher's tokens for the same text."""

    # Each token's group within its row, `[student_tokens]` and `[teacher_tokens]`.
    student: tf.Tensor
    teacher: tf.Tensor
    # The byte offset within its row at which each group ends, `[groups]`.
    end: tf.Tensor
    # Where each row's groups start in `end`, and then where the last row's end, `[rows + 1]`.
    splits: tf.Tensor


def align(student: Tokens, teacher: Tokens) -> Groups:
    """Returns the groups of two tokenizations of the same rows."""
    student_row, teacher_row = row_of(student.splits), row_of(teacher.splits)
    rows = tf.size(student.splits) - 1
    # Tokens left over form one last group, which ends where the last token does.
    last_end = tf.maximum(
        tf.math.unsorted_segment_max(student.end, student_row, rows),
        tf.math.unsorted_segment_max(teacher.end, teacher_row, rows),
    )
    has_tokens = last_end >= 0
    # Laying the rows along one axis, a byte apart, aligns the whole batch at once.
    base = splits_of(tf.maximum(last_end, 0) + 1)

    student_ends = _ends(student, tf.gather(base, student_row))
    teacher_ends = _ends(teacher, tf.gather(base, teacher_row))
    nearest = tf.gather(
        tf.concat([teacher_ends, [-1]], 0), tf.searchsorted(teacher_ends, student_ends)
    )
    shared = tf.gather(student_ends, positions(tf.equal(nearest, student_ends)))
    group_ends = _union(shared, tf.gather(base[:-1] + last_end, positions(has_tokens)))
    splits = tf.searchsorted(group_ends, base)

    def groups_of(tokens: Tokens, row: tf.Tensor) -> tf.Tensor:
        # A token that covers no byte goes with the next group, or failing that the last.
        group = tf.searchsorted(group_ends, tokens.start + tf.gather(base, row), side="right")
        return tf.minimum(group - tf.gather(splits, row), tf.gather(lengths_of(splits), row) - 1)

    end = group_ends - tf.gather(base, row_of(splits))
    return Groups(groups_of(student, student_row), groups_of(teacher, teacher_row), end, splits)


def _ends(tokens: Tokens, base: tf.Tensor) -> tf.Tensor:
    """Returns the end plus `base`, `[tokens]`, of each token that covers a byte, as a vector."""
    return tf.gather(tokens.end + base, positions(tokens.end > tokens.start))


def _union(many: tf.Tensor, few: tf.Tensor) -> tf.Tensor:
    """Merges two ascending vectors into one without repeats, in linear time."""
    merged = tf.dynamic_stitch(
        [
            tf.range(tf.size(many)) + tf.searchsorted(few, many),
            tf.range(tf.size(few)) + tf.searchsorted(many, few, side="right"),
        ],
        [many, few],
    )
    return tf.gather(merged, positions(tf.not_equal(merged, previous(merged, -1))))
