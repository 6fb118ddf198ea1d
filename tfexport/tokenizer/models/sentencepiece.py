"""A whole SentencePiece model, run by tensorflow-text's kernel."""

import tensorflow as tf

from tfexport.ops.ragged import cut, positions, row_of
from tfexport.ops.resources import Kernel, Stored
from tfexport.tokenizer.description import SentencePiece
from tfexport.tokenizer.sentencepiece_proto import BYTE_PIECE, ModelProto
from tfexport.tokenizer.text import Found, Text, Tokens


class SentencePieceModel:
    def __init__(self, model: SentencePiece) -> None:
        self._kernel = Kernel(model.proto)
        self._ids = Stored(model.ids)
        pieces = ModelProto.FromString(model.proto).pieces
        values = [int(piece.piece[3:5], 16) if piece.type == BYTE_PIECE else 0 for piece in pieces]
        self._bytes = Stored(values) if any(values) else None

    def __call__(self, text: Text) -> Found:
        ids, splits, start, end = tokenize_rows(self._kernel, text)
        return Found(tf.gather(self._ids, ids), splits, (ids, start, end))

    def spans(
        self, ids: tf.Tensor, start: tf.Tensor, end: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return (
            (start, end)
            if self._bytes is None
            else byte_spans(tf.gather(self._bytes, ids), start, end)
        )


def byte_spans(values: tf.Tensor, start: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives each token that stands for a byte that byte. The kernel gives the last all of them.

    `values` holds those bytes, and something below 0x80 for any other token.
    """
    opens = (values < 0x80) | (values >= 0xC0)
    character = tf.cumsum(tf.cast(opens, tf.int32)) - 1
    first = tf.concat([positions(opens), [tf.size(values)]], 0)
    first, past = (tf.gather(first, character + i) for i in (0, 1))
    low, high = (tf.gather(edge, past - 1) for edge in (start, end))
    # Normalization may have made the character from one of another size.
    is_exact = (values >= 0x80) & tf.equal(high - low, past - first)
    own = low + tf.range(tf.size(values)) - first
    return tf.where(is_exact, own, start), tf.where(is_exact, own + 1, end)


def tokenize_rows(kernel: Kernel, text: Text) -> Tokens:
    ids, splits, start, end = kernel.with_offsets(cut(text.content.joined, text.rows))
    base = tf.gather(text.rows, row_of(splits))
    return Tokens(ids, splits, start + base, end + base)
