"""The signatures that need a tokenizer alone. Each method is the signature of that name."""

from collections.abc import Callable

import tensorflow as tf

from tfexport.alignment.groups import align
from tfexport.archive.rows import Errors, Limits, Outputs
from tfexport.sources.packing import Packing
from tfexport.tokenizer import utf8
from tfexport.tokenizer.flat import lengths_of, to_dense
from tfexport.tokenizer.graph import GraphTokenizer

Signatures = dict[str, Callable[..., Outputs]]


class TokenSignatures:
    def __init__(
        self, student: GraphTokenizer, teacher: GraphTokenizer, packing: Packing, limits: Limits
    ) -> None:
        self._student, self._teacher = student, teacher
        self._packing, self._limits = packing, limits

    def all(self) -> Signatures:
        names = ("tokenize", "offsets", "detokenize", "pieces", "preprocess", "align")
        return {name: getattr(self, name) for name in names}

    def tokenize(self, text: tf.Tensor, parse_special: bool = True) -> Outputs:
        errors = Errors(text, self._limits)
        tokens = self._student.encode(errors.checked_text(text), parse_special)
        return ids_reply(errors, tokens.ids, tokens.splits)

    def tokenize_plain(self, text: tf.Tensor) -> Outputs:
        return self.tokenize(text, parse_special=False)

    def offsets(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        tokens = self._student.encode(errors.checked_text(text))
        return ids_reply(errors, tokens.ids, tokens.splits) | {
            "start": errors.dense(tokens.start, tokens.splits),
            "end": errors.dense(tokens.end, tokens.splits),
        }

    def detokenize(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors, spelling = Errors(length, self._limits), self._student.spelling
        ids, length = errors.checked_ids(token_ids, length, spelling.is_id(token_ids))
        data = spelling.decode(ids, length)
        return errors.reply(text=utf8.repair(data), text_bytes=data)

    def pieces(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors, spelling = Errors(length, self._limits), self._student.spelling
        ids, length = errors.checked_ids(token_ids, length, spelling.is_id(token_ids))
        inside = tf.sequence_mask(length, tf.shape(ids)[1])
        return errors.reply(pieces=spelling.pieces(tf.where(inside, ids, -1)))

    def preprocess(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        tokens = self._student.encode(errors.checked_text(text))
        return packed_reply(errors, tokens.ids, tokens.splits, self._packing)

    def align(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        text = errors.checked_text(text)
        student = self._student.encode(text)
        teacher = student if self._teacher is self._student else self._teacher.encode(text)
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


def ids_reply(errors: Errors, ids: tf.Tensor, splits: tf.Tensor) -> Outputs:
    length = lengths_of(splits)
    errors.check_width(length)
    return errors.reply(token_ids=errors.dense(ids, splits), length=errors.clear(length))


def packed_reply(errors: Errors, ids: tf.Tensor, splits: tf.Tensor, packing: Packing) -> Outputs:
    before, after = len(packing.prefix), len(packing.suffix)
    room = max(packing.length - before - (after if packing.keeps_suffix else 0), 0)
    width = errors.checked_width(packing.length)
    length = lengths_of(splits)
    kept = tf.minimum(length, room)[:, None]

    prefix = tf.broadcast_to(tf.constant(packing.prefix, tf.int32), [errors.rows, before])
    framed = tf.concat([prefix, to_dense(ids, splits, width)], 1)[:, :width]
    past = tf.range(width) - before - kept
    ending = tf.constant([*packing.suffix, packing.pad_id], tf.int32)
    framed = tf.where(past < 0, framed, tf.gather(ending, tf.clip_by_value(past, 0, after)))
    mask = (past < after) & errors.ok[:, None]
    return errors.reply(
        token_ids=tf.where(mask, framed, packing.pad_id),
        padding_mask=mask,
        truncated=errors.ok & (length > room),
    )
