"""The signatures of `--cache track`: KerasHub's own graph, behind our dense interface."""

from typing import Any

import tensorflow as tf

from tfexport.archive.rows import Errors, Outputs
from tfexport.archive.token_signatures import Signatures, ids_reply, packed_reply
from tfexport.limits import Limits
from tfexport.sources.packing import Packing
from tfexport.tokenizer import utf8
from tfexport.tokenizer.flat import Runs


class TrackedSignatures:
    def __init__(self, tokenizer: Any, packing: Packing, limits: Limits) -> None:
        self._tokenizer, self._packing, self._limits = tokenizer, packing, limits

    def all(self) -> Signatures:
        return {name: getattr(self, name) for name in ("tokenize", "detokenize", "preprocess")}

    def _encode(self, text: tf.Tensor) -> Runs:
        tokens = self._tokenizer.call(text)
        return tf.cast(tokens.values, tf.int32), tf.cast(tokens.row_splits, tf.int32)

    def tokenize(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        return ids_reply(errors, *self._encode(errors.checked_text(text)))

    def preprocess(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        text = self._packing.prepare(errors.checked_text(text))
        return packed_reply(errors, *self._encode(text), self._packing)

    def detokenize(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors = Errors(length, self._limits)
        size = self._tokenizer.vocabulary_size()
        ids, length = errors.checked_ids(token_ids, length, lambda ids: (ids >= 0) & (ids < size))
        data = self._tokenizer.detokenize(tf.RaggedTensor.from_tensor(ids, length))
        return errors.reply(text=utf8.repair(data), text_bytes=data)
