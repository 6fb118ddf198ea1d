"""Groups two lists of ids that spell one text, however each was tokenized or sampled.

Special tokens at either end may be text that the other side spells too, or may only frame the
text. So may a leading space, if the tokenizer adds one. Of the readings under which both sides
agree, the one that leaves out least is taken.
"""

from collections.abc import Collection
from itertools import product
from typing import NamedTuple

import tensorflow as tf

from tfexport.ops.ragged import between, positions, row_of, scatter, spans, splits_of, to_bytes
from tfexport.tokenizer.alignment.groups import Groups, align
from tfexport.tokenizer.graph import GraphTokenizer, Tokens

# What a side may leave out. At the start: nothing, one special token, all of them, or all and
# a space. At the end: the first three of those.
_ALL, _ALL_AND_SPACE = 2, 3
_READINGS = sorted(product(range(4), range(3), repeat=2), key=sum)


class Spelled:
    """One side's padded ids as bytes, with special tokens written out."""

    def __init__(
        self, tokenizer: GraphTokenizer, special: Collection[int], ids: tf.Tensor, length: tf.Tensor
    ) -> None:
        detokenizer, self.width = tokenizer.detokenizer, tf.shape(ids)[1]
        inside = tf.sequence_mask(length, self.width)
        table = scatter(tf.constant(sorted(special), tf.int32), True, detokenizer.size)
        is_special = tf.gather(table, ids) & inside
        parts = tf.where(
            is_special, detokenizer.pieces(ids), detokenizer.bytes(tf.where(inside, ids, -1))
        )
        self.joined = tf.strings.reduce_join(parts)
        # Where each token starts in `joined`, and each row ends.
        self._offsets = splits_of(tf.reshape(tf.strings.length(parts), [-1]))
        self._row_start = tf.range(tf.size(length)) * self.width

        columns, is_plain = tf.range(self.width), inside & ~is_special
        lead = tf.minimum(tf.reduce_min(tf.where(is_plain, columns, self.width), 1), length)
        trail = tf.maximum(tf.reduce_max(tf.where(is_plain, columns + 1, 0), 1), lead)
        self._first = tf.stack([tf.zeros_like(lead), tf.minimum(lead, 1), lead, lead], 1)
        self._past = tf.stack([length, tf.maximum(length - 1, trail), trail], 1)
        start, self.end = (self._offset(at) for at in (self._first, self._past))
        opening = between(
            self.joined, start[:, _ALL], tf.minimum(start[:, _ALL] + 1, self.end[:, _ALL])
        )
        self.has_space = tf.equal(opening, " ")
        self.may_add_space = self.has_space & tokenizer.description.adds_space
        self.start = start + tf.cast(self.may_add_space, tf.int32)[:, None] * [0, 0, 0, 1]

    def _offset(self, columns: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._offsets, self._row_start[:, None] + columns)

    def without_space(self, rows: tf.Tensor) -> None:
        """In these rows, no reading starts at the leading space."""
        at_space = rows[:, None] & tf.equal(self.start, self.start[:, _ALL, None])
        self.start += tf.cast(at_space, tf.int32)

    def candidates(self, starts: list[int], ends: list[int]) -> tuple[tf.Tensor, ...]:
        """The span of each reading, and whether it differs from the reading before."""
        is_new = (
            tf.concat([tf.ones_like(at[:, :1], tf.bool), tf.not_equal(at[:, 1:], at[:, :-1])], 1)
            for at in (self.start, self.end)
        )
        chosen = zip((self.start, self.end, *is_new), (starts, ends) * 2, strict=True)
        start, end, new_start, new_end = (tf.gather(part, at, axis=1) for part, at in chosen)
        return start, end, new_start & new_end

    def tokens(self, opening: tf.Tensor, ending: tf.Tensor, ok: tf.Tensor) -> Tokens:
        """The tokens of a reading. Their `ids` are their places in the flattened input."""
        first, past, base = (
            tf.gather(options, chosen, batch_dims=1)
            for options, chosen in (
                (self._first, opening),
                (self._past, ending),
                (self.start, opening),
            )
        )
        past = tf.where(ok, past, first)
        places = spans(self._row_start + first, self._row_start + past)
        splits = splits_of(past - first)
        base = tf.gather(base, row_of(splits))
        start, end = (tf.maximum(tf.gather(self._offsets, places + i) - base, 0) for i in (0, 1))
        return Tokens(places, splits, start, end)


class Agreement(NamedTuple):
    agrees: tf.Tensor
    # For each row, the four choices of `_READINGS`.
    reading: tf.Tensor


def compare(student: Spelled, teacher: Spelled) -> Agreement:
    # As in `align` and `detokenize`, a space that both tokenizers add is no part of the text.
    for side in (student, teacher):
        side.without_space(student.may_add_space & teacher.may_add_space)
    choices = [list(column) for column in zip(*_READINGS, strict=True)]
    a_start, a_end, a_new = student.candidates(*choices[:2])
    b_start, b_end, b_new = teacher.candidates(*choices[2:])
    size = a_end - a_start
    possible = a_new & b_new & tf.equal(size, b_end - b_start)
    size = tf.reshape(tf.where(possible, size, 0), [-1])
    a, b = (
        tf.strings.substr(side.joined, tf.reshape(start, [-1]), size)
        for side, start in ((student, a_start), (teacher, b_start))
    )
    same = possible & tf.reshape(tf.equal(a, b), tf.shape(possible))
    last = len(_READINGS) - 1
    best = tf.reduce_min(tf.where(same, tf.range(last + 1), last), 1)
    return Agreement(tf.reduce_any(same, 1), tf.gather(_READINGS, best))


def first_difference(student: Spelled, teacher: Spelled, differs: tf.Tensor) -> tf.Tensor:
    """Where the rows that differ part, in bytes from the start of their text."""
    starts, sizes = [], []
    for side, other in ((student, teacher), (teacher, student)):
        is_text = other.has_space & ~other.may_add_space
        starts.append(tf.where(is_text, side.start[:, _ALL], side.start[:, _ALL_AND_SPACE]))
        sizes.append(side.end[:, _ALL] - starts[-1])
    shared = tf.where(differs, tf.minimum(*sizes), 0)
    a, b = (
        to_bytes(tf.strings.reduce_join(between(side.joined, start, start + shared)))
        for side, start in zip((student, teacher), starts, strict=True)
    )
    splits, wrong = splits_of(shared), positions(tf.not_equal(a, b))
    wrong = tf.gather(tf.concat([wrong, splits[-1:]], 0), tf.searchsorted(wrong, splits[:-1]))
    return tf.minimum(wrong - splits[:-1], shared)


def align_spelled(student: Spelled, teacher: Spelled, reading: tf.Tensor, ok: tf.Tensor) -> Groups:
    """The groups, with each side's padded as its ids were and -1 for what is left out."""
    a = student.tokens(reading[:, 0], reading[:, 1], ok)
    b = teacher.tokens(reading[:, 2], reading[:, 3], ok)
    groups, rows = align(a, b), tf.size(ok)
    own, other = (
        tf.reshape(scatter(tokens.ids, group + 1, rows * side.width) - 1, [rows, side.width])
        for side, tokens, group in ((student, a, groups.student), (teacher, b, groups.teacher))
    )
    return groups._replace(student=own, teacher=other)
