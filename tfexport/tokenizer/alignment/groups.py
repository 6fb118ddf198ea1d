"""Groups the tokens of two tokenizers: a group closes at each byte where both end a token."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.ops.ragged import lengths_of, positions, previous, row_of, splits_of
from tfexport.tokenizer.graph import Tokens


class Groups(NamedTuple):
    """Flat vectors: each token's group within its row, and each group's end."""

    student: tf.Tensor
    teacher: tf.Tensor
    end: tf.Tensor
    splits: tf.Tensor


def align(student: Tokens, teacher: Tokens) -> Groups:
    sides = [(tokens, row_of(tokens.splits)) for tokens in (student, teacher)]
    count = tf.size(student.splits) - 1
    # Tokens left over form one last group, which ends where the last token does.
    reach = tf.maximum(*(tf.math.unsorted_segment_max(t.end, row, count) for t, row in sides))
    has_tokens = reach >= 0
    # Laying the rows along one axis, a byte apart, aligns the whole batch at once.
    base = splits_of(tf.maximum(reach, 0) + 1)

    ends, others = (_ends(tokens, tf.gather(base, row)) for tokens, row in sides)
    nearest = tf.gather(tf.concat([others, [-1]], 0), tf.searchsorted(others, ends))
    shared = tf.gather(ends, positions(tf.equal(nearest, ends)))
    closes = _union(shared, tf.gather(base[:-1] + reach, positions(has_tokens)))
    splits = tf.searchsorted(closes, base)

    def groups_of(tokens: Tokens, row: tf.Tensor) -> tf.Tensor:
        # A token that covers no byte goes with the next group, or failing that the last.
        group = tf.searchsorted(closes, tokens.start + tf.gather(base, row), side="right")
        return tf.minimum(group - tf.gather(splits, row), tf.gather(lengths_of(splits), row) - 1)

    end = closes - tf.gather(base, row_of(splits))
    return Groups(groups_of(*sides[0]), groups_of(*sides[1]), end, splits)


def _ends(tokens: Tokens, base: tf.Tensor) -> tf.Tensor:
    return tf.gather(tokens.end + base, positions(tokens.end > tokens.start))


def _union(many: tf.Tensor, few: tf.Tensor) -> tf.Tensor:
    """Merge two ascending vectors in linear time."""
    merged = tf.dynamic_stitch(
        [
            tf.range(tf.size(many)) + tf.searchsorted(few, many),
            tf.range(tf.size(few)) + tf.searchsorted(many, few, side="right"),
        ],
        [many, few],
    )
    return tf.gather(merged, positions(tf.not_equal(merged, previous(merged, -1))))
