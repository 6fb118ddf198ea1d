"""A whole SentencePiece model, run by tensorflow-text's kernel."""

import tensorflow as tf

from tfexport.tokenizer.description import SentencePiece
from tfexport.tokenizer.flat import cut, row_of
from tfexport.tokenizer.resources import Kernel, Stored
from tfexport.tokenizer.text import Text, Tokens


class SentencePieceModel:
    def __init__(self, model: SentencePiece) -> None:
        self._kernel = Kernel(model.proto)
        self._ids = Stored(model.ids)

    def __call__(self, text: Text) -> Tokens:
        tokens = tokenize_rows(self._kernel, text)
        return tokens._replace(ids=tf.gather(self._ids, tokens.ids))


def tokenize_rows(kernel: Kernel, text: Text) -> Tokens:
    ids, splits, start, end = kernel.with_offsets(cut(text.content.joined, text.rows))
    base = tf.gather(text.rows, row_of(splits))
    return Tokens(ids, splits, start + base, end + base)
