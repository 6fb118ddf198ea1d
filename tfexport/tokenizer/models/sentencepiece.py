"""Runs a whole SentencePiece model in tensorflow-text's kernel."""

import tensorflow as tf

from tfexport.ops.ragged import cut, positions, row_of
from tfexport.ops.resources import SentencePieceKernel, StoredArray
from tfexport.tokenizer.description import SentencePiece
from tfexport.tokenizer.sentencepiece_proto import BYTE_PIECE, ModelProto
from tfexport.tokenizer.text import ModelTokens, Text, Tokens

# In UTF-8, the bytes from the first of these up to the second continue a character. Lower ones are
# ASCII, and higher ones start a character of several bytes.
_FIRST_NON_ASCII = 0x80
_FIRST_LEAD_BYTE = 0xC0
# This is where the name of a byte's piece, such as `<0x0A>`, has its digits.
_HEX_DIGITS = slice(3, 5)


class SentencePieceModel:
    """This model takes whole rows, which the kernel normalizes and splits by itself."""

    def __init__(self, model: SentencePiece) -> None:
        self._kernel = SentencePieceKernel(model.proto)
        self._ids = StoredArray(model.ids)
        byte_values = [
            int(piece.piece[_HEX_DIGITS], 16) if piece.type == BYTE_PIECE else 0
            for piece in ModelProto.FromString(model.proto).pieces
        ]
        self._byte_values = StoredArray(byte_values) if any(byte_values) else None

    def __call__(self, text: Text) -> ModelTokens:
        """Returns the ids, `[tokens]`, their row splits, `[rows + 1]`, and what `spans` takes."""
        kernel_ids, splits, start, end = tokenize_rows(self._kernel, text)
        return ModelTokens(tf.gather(self._ids, kernel_ids), splits, (kernel_ids, start, end))

    def spans(
        self, kernel_ids: tf.Tensor, start: tf.Tensor, end: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the bytes of the text at which tokens start and end. All are `[tokens]`."""
        if self._byte_values is None:
            return start, end
        return byte_spans(tf.gather(self._byte_values, kernel_ids), start, end)


def byte_spans(
    byte_values: tf.Tensor, start: tf.Tensor, end: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `start` and `end`, with each byte-fallback token covering just its own byte.

    The kernel gives all of a character's bytes to the last of its tokens. `byte_values` holds the
    byte that each token stands for, and something below 0x80 for any other token. All the tensors
    are `[tokens]`.
    """
    starts_character = (byte_values < _FIRST_NON_ASCII) | (byte_values >= _FIRST_LEAD_BYTE)
    character = tf.cumsum(tf.cast(starts_character, tf.int32)) - 1
    character_splits = tf.concat([positions(starts_character), [tf.size(byte_values)]], 0)
    first_token, past_token = (tf.gather(character_splits, character + i) for i in (0, 1))
    character_start = tf.gather(start, past_token - 1)
    character_end = tf.gather(end, past_token - 1)
    # Normalization may have made the character from one of another size.
    has_same_size = tf.equal(character_end - character_start, past_token - first_token)
    is_exact = (byte_values >= _FIRST_NON_ASCII) & has_same_size
    byte_start = character_start + tf.range(tf.size(byte_values)) - first_token
    return tf.where(is_exact, byte_start, start), tf.where(is_exact, byte_start + 1, end)


def tokenize_rows(kernel: SentencePieceKernel, text: Text) -> Tokens:
    """Runs the kernel on each row of `text`.

    Returns the kernel's ids, `[tokens]`, their row splits, `[rows + 1]`, and the bytes of the whole
    text at which the tokens start and end, each `[tokens]`.
    """
    ids, splits, start, end = kernel.with_offsets(cut(text.content.joined, text.rows))
    row_start = tf.gather(text.rows, row_of(splits))
    return Tokens(ids, splits, start + row_start, end + row_start)
