"""A whole SentencePiece model, run by tensorflow-text's kernel."""

from typing import Any

import tensorflow as tf
import tensorflow_text as tf_text

from tfexport.tokenizer.description import SentencePiece
from tfexport.tokenizer.flat import cut, row_of
from tfexport.tokenizer.text import Text, Tokens


class SentencePieceModel:
    def __init__(self, model: SentencePiece) -> None:
        self._kernel = tf_text.SentencepieceTokenizer(model.proto)
        self._ids = tf.constant(model.ids)
        self.resources = [self._kernel]

    def __call__(self, text: Text) -> Tokens:
        tokens = tokenize_rows(self._kernel, text)
        return tokens._replace(ids=tf.gather(self._ids, tokens.ids))


def tokenize_rows(kernel: Any, text: Text) -> Tokens:
    ids, start, end = kernel.tokenize_with_offsets(cut(text.content.joined, text.rows))
    splits = tf.cast(ids.row_splits, tf.int32)
    base = tf.gather(text.rows, row_of(splits))
    return Tokens(ids.values, splits, *(tf.cast(at.values, tf.int32) + base for at in (start, end)))
