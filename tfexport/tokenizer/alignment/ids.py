"""Groups two lists of ids that spell one text, however each was tokenized or sampled.

Special tokens at either end may be text that the other side spells too, or may only frame the
text. So may a leading space, if the tokenizer adds one. A trimming says which of these each side
leaves out. Of the trimmings under which both sides agree, the one that leaves out least is taken.
"""

from collections.abc import Collection
from itertools import product
from typing import NamedTuple

import tensorflow as tf

from tfexport.ops.ragged import between, positions, row_of, scatter, spans, splits_of, to_bytes
from tfexport.tokenizer.alignment.groups import Groups, align
from tfexport.tokenizer.graph import GraphTokenizer, Tokens

# A side may leave out no special token, one, all of them, or at the start all and a space.
_NONE, _ONE, _ALL, _ALL_AND_SPACE = range(4)
_START_TRIMS = (_NONE, _ONE, _ALL, _ALL_AND_SPACE)
_END_TRIMS = (_NONE, _ONE, _ALL)
# Each is the student's start and end trim, then the teacher's. The smallest come first.
_TRIMMINGS = sorted(product(_START_TRIMS, _END_TRIMS, repeat=2), key=sum)


class DecodedIds:
    """Decodes one side's `ids`, `[rows, width]`, of which `length`, `[rows]`, are not padding.

    The `special` tokens are written out as their pieces.
    """

    def __init__(
        self, tokenizer: GraphTokenizer, special: Collection[int], ids: tf.Tensor, length: tf.Tensor
    ) -> None:
        detokenizer = tokenizer.detokenizer
        self.width = tf.shape(ids)[1]
        mask = tf.sequence_mask(length, self.width)
        special_table = scatter(tf.constant(sorted(special), tf.int32), True, detokenizer.size)
        is_special = tf.gather(special_table, ids) & mask
        parts = tf.where(
            is_special, detokenizer.pieces(ids), detokenizer.bytes(tf.where(mask, ids, -1))
        )
        self.joined = tf.strings.reduce_join(parts)
        # Where each token starts in `joined`, and then where the last ends, `[rows * width + 1]`.
        self._offsets = splits_of(tf.reshape(tf.strings.length(parts), [-1]))
        self._row_start = tf.range(tf.size(length)) * self.width

        # The columns from `text_start` to `text_end` lie between the outer special tokens.
        columns = tf.range(self.width)
        is_plain = mask & ~is_special
        text_start = tf.minimum(tf.reduce_min(tf.where(is_plain, columns, self.width), 1), length)
        text_end = tf.maximum(tf.reduce_max(tf.where(is_plain, columns + 1, 0), 1), text_start)
        # The columns that each trim keeps from and to, `[rows, start_trims]`, `[rows, end_trims]`.
        self._start_column = tf.stack(
            [tf.zeros_like(text_start), tf.minimum(text_start, 1), text_start, text_start], 1
        )
        self._end_column = tf.stack([length, tf.maximum(length - 1, text_end), text_end], 1)
        # `self.start` and `self.end` give the same as byte offsets in `joined`.
        start = self._offset(self._start_column)
        self.end = self._offset(self._end_column)
        first_byte = between(
            self.joined, start[:, _ALL], tf.minimum(start[:, _ALL] + 1, self.end[:, _ALL])
        )
        # Whether each text starts with a space, and whether the tokenizer may have added it.
        self.has_space = tf.equal(first_byte, " ")
        self.may_add_space = self.has_space & tokenizer.description.adds_space
        trims_space = [int(trim == _ALL_AND_SPACE) for trim in _START_TRIMS]
        self.start = start + tf.cast(self.may_add_space, tf.int32)[:, None] * trims_space

    def _offset(self, columns: tf.Tensor) -> tf.Tensor:
        """Returns where the tokens in `columns`, `[rows, k]`, start in `joined`, `[rows, k]`."""
        return tf.gather(self._offsets, self._row_start[:, None] + columns)

    def skip_space(self, rows: tf.Tensor) -> None:
        """Makes no trim start at the leading space, where the mask `rows`, `[rows]`, is true."""
        at_space = rows[:, None] & tf.equal(self.start, self.start[:, _ALL, None])
        self.start += tf.cast(at_space, tf.int32)

    def candidates(
        self, start_trims: list[int], end_trims: list[int]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns each trimming's start and end in `joined`, and whether it is worth comparing.

        All three are `[rows, trimmings]`. It is not if a smaller trim gives the same offset.
        """
        start = tf.gather(self.start, start_trims, axis=1)
        end = tf.gather(self.end, end_trims, axis=1)
        is_new_start = tf.gather(_differs_from_previous(self.start), start_trims, axis=1)
        is_new_end = tf.gather(_differs_from_previous(self.end), end_trims, axis=1)
        return start, end, is_new_start & is_new_end

    def tokens(self, start_trim: tf.Tensor, end_trim: tf.Tensor, ok: tf.Tensor) -> Tokens:
        """Returns the tokens that each row's trims keep, and none for a row that is not `ok`.

        All arguments are `[rows]`. The tokens' `ids` are their indices in the flattened input.
        """
        start_column = tf.gather(self._start_column, start_trim, batch_dims=1)
        end_column = tf.gather(self._end_column, end_trim, batch_dims=1)
        text_offset = tf.gather(self.start, start_trim, batch_dims=1)
        end_column = tf.where(ok, end_column, start_column)
        indices = spans(self._row_start + start_column, self._row_start + end_column)
        splits = splits_of(end_column - start_column)
        base = tf.gather(text_offset, row_of(splits))
        start, end = (tf.maximum(tf.gather(self._offsets, indices + i) - base, 0) for i in (0, 1))
        return Tokens(indices, splits, start, end)


def _differs_from_previous(offsets: tf.Tensor) -> tf.Tensor:
    """Tells whether each of `offsets`, `[rows, trims]`, is first or differs from the one before."""
    first = tf.ones_like(offsets[:, :1], tf.bool)
    return tf.concat([first, tf.not_equal(offsets[:, 1:], offsets[:, :-1])], 1)


class Agreement(NamedTuple):
    """Says in which rows the two sides spell the same text, and with which trimming."""

    # Whether any trimming makes the sides equal, `[rows]`.
    agrees: tf.Tensor
    # The first entry of `_TRIMMINGS` that does, `[rows, 4]`.
    trimming: tf.Tensor


def compare(student: DecodedIds, teacher: DecodedIds) -> Agreement:
    """Finds each row's smallest trimming under which both sides spell the same text.

    This also moves both sides' starts past a space that both tokenizers add.
    """
    # As in `align` and `detokenize`, a space that both tokenizers add is no part of the text.
    for side in (student, teacher):
        side.skip_space(student.may_add_space & teacher.may_add_space)
    trims = [list(column) for column in zip(*_TRIMMINGS, strict=True)]
    student_start, student_end, student_is_new = student.candidates(*trims[:2])
    teacher_start, teacher_end, teacher_is_new = teacher.candidates(*trims[2:])
    size = student_end - student_start
    possible = student_is_new & teacher_is_new & tf.equal(size, teacher_end - teacher_start)
    size = tf.reshape(tf.where(possible, size, 0), [-1])
    student_bytes, teacher_bytes = (
        tf.strings.substr(side.joined, tf.reshape(start, [-1]), size)
        for side, start in ((student, student_start), (teacher, teacher_start))
    )
    same = possible & tf.reshape(tf.equal(student_bytes, teacher_bytes), tf.shape(possible))
    last = len(_TRIMMINGS) - 1
    best = tf.reduce_min(tf.where(same, tf.range(last + 1), last), 1)
    return Agreement(tf.reduce_any(same, 1), tf.gather(_TRIMMINGS, best))


def first_difference(student: DecodedIds, teacher: DecodedIds, differs: tf.Tensor) -> tf.Tensor:
    """Returns the first byte of its text at which each row's two sides differ, `[rows]`.

    The result is 0 where `differs`, `[rows]`, is false.
    """
    starts, sizes = [], []
    for side, other in ((student, teacher), (teacher, student)):
        space_is_text = other.has_space & ~other.may_add_space
        starts.append(tf.where(space_is_text, side.start[:, _ALL], side.start[:, _ALL_AND_SPACE]))
        sizes.append(side.end[:, _ALL] - starts[-1])
    shared_size = tf.where(differs, tf.minimum(*sizes), 0)
    student_bytes, teacher_bytes = (
        to_bytes(tf.strings.reduce_join(between(side.joined, start, start + shared_size)))
        for side, start in zip((student, teacher), starts, strict=True)
    )
    splits = splits_of(shared_size)
    mismatches = positions(tf.not_equal(student_bytes, teacher_bytes))
    next_mismatch = tf.gather(
        tf.concat([mismatches, splits[-1:]], 0), tf.searchsorted(mismatches, splits[:-1])
    )
    return tf.minimum(next_mismatch - splits[:-1], shared_size)


def align_decoded(
    student: DecodedIds, teacher: DecodedIds, trimming: tf.Tensor, ok: tf.Tensor
) -> Groups:
    """Returns the groups under `trimming`, `[rows, 4]`, of the rows that are `ok`, `[rows]`.

    Each side's groups are padded as its ids were, `[rows, width]`, with -1 for what is left out.
    """
    student_tokens = student.tokens(trimming[:, 0], trimming[:, 1], ok)
    teacher_tokens = teacher.tokens(trimming[:, 2], trimming[:, 3], ok)
    groups = align(student_tokens, teacher_tokens)
    rows = tf.size(ok)

    def padded(side: DecodedIds, tokens: Tokens, group: tf.Tensor) -> tf.Tensor:
        # `scatter` fills with 0, which the shift by one turns into -1.
        flat = scatter(tokens.ids, group + 1, rows * side.width) - 1
        return tf.reshape(flat, [rows, side.width])

    return groups._replace(
        student=padded(student, student_tokens, groups.student),
        teacher=padded(teacher, teacher_tokens, groups.teacher),
    )
