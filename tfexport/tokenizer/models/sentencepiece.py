"""A whole SentencePiece model, run by tensorflow-text's kernel."""

import tensorflow as tf

from tfexport.tokenizer.description import SentencePiece
from tfexport.tokenizer.flat import cut, row_of
from tfexport.tokenizer.resources import Kernel, Stored
from tfexport.tokenizer.text import Found, Text, Tokens


class SentencePieceModel:
    def __init__(self, model: SentencePiece) -> None:
        self._kernel = Kernel(model.proto)
        self._ids = Stored(model.ids)

    def __call__(self, text: Text) -> Found:
        ids, splits, start, end = tokenize_rows(self._kernel, text)
        return Found(tf.gather(self._ids, ids), splits, (start, end))

    def spans(self, start: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return start, end


def tokenize_rows(kernel: Kernel, text: Text) -> Tokens:
    ids, splits, start, end = kernel.with_offsets(cut(text.content.joined, text.rows))
    base = tf.gather(text.rows, row_of(splits))
    return Tokens(ids, splits, start + base, end + base)
