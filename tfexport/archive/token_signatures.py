"""The signatures that need a tokenizer alone. Each method is the signature of that name."""

from collections.abc import Callable

import tensorflow as tf

from tfexport.archive.rows import Errors, Outputs
from tfexport.limits import Limits
from tfexport.sources.packing import Packing
from tfexport.tokenizer import utf8
from tfexport.tokenizer.flat import lengths_of, to_dense
from tfexport.tokenizer.graph import GraphTokenizer

Signatures = dict[str, Callable[..., Outputs]]


class TokenSignatures:
    def __init__(self, tokenizer: GraphTokenizer, packing: Packing, limits: Limits) -> None:
        self._tokenizer, self._packing, self._limits = tokenizer, packing, limits

    def all(self) -> Signatures:
        names = ("tokenize", "offsets", "detokenize", "pieces", "preprocess")
        return {name: getattr(self, name) for name in names}

    def tokenize(self, text: tf.Tensor) -> Outputs:
        if not (short_cut := self._tokenizer.short_cut()):
            return self._tokenize(text)

        def quickly() -> Outputs:
            ids, splits = short_cut.ids(text)
            error = tf.fill(tf.shape(text), "")
            return {
                "token_ids": to_dense(ids, splits),
                "length": lengths_of(splits),
                "error": error,
            }

        is_short = short_cut.takes(text, self._limits.max_text_bytes)
        return tf.cond(is_short, quickly, lambda: self._tokenize(text))

    def tokenize_plain(self, text: tf.Tensor) -> Outputs:
        return self._tokenize(text, within_turn=True)

    def _tokenize(self, text: tf.Tensor, within_turn: bool = False) -> Outputs:
        errors = Errors(text, self._limits)
        return ids_reply(errors, *self._tokenizer.ids(errors.checked_text(text), within_turn))

    def offsets(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        tokens = self._tokenizer.encode(errors.checked_text(text))
        return ids_reply(errors, tokens.ids, tokens.splits) | {
            "start": errors.dense(tokens.start, tokens.splits),
            "end": errors.dense(tokens.end, tokens.splits),
        }

    def detokenize(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors, spelling = Errors(length, self._limits), self._tokenizer.spelling
        ids, length = errors.spellable_ids(token_ids, length, spelling)
        data = spelling.decode(ids, length)
        return errors.reply(text=utf8.repair(data), text_bytes=data)

    def pieces(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors, spelling = Errors(length, self._limits), self._tokenizer.spelling
        ids, length = errors.spellable_ids(token_ids, length, spelling, is_joined=False)
        inside = tf.sequence_mask(length, tf.shape(ids)[1])
        return errors.reply(pieces=spelling.pieces(tf.where(inside, ids, -1)))

    def preprocess(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        ids = self._tokenizer.ids(self._packing.prepare(errors.checked_text(text)))
        return packed_reply(errors, *ids, self._packing)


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
    framed = tf.where(mask, framed, packing.pad_id)
    if packing.masks_pad_id:
        mask &= tf.not_equal(framed, packing.pad_id)
    constants = {}
    for name, row in packing.constants.items():
        kept = tf.constant(row)[None, : errors.checked_width(len(row))]
        constants[name] = tf.tile(kept, [errors.rows, 1])
    return errors.reply(
        **{packing.side + "token_ids": framed, packing.side + "padding_mask": mask},
        **constants,
        truncated=errors.ok & (length > room),
    )
