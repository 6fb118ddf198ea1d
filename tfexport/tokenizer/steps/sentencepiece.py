"""Runs SentencePiece's normalizer without its model."""

from dataclasses import replace

import tensorflow as tf

from tfexport.ops.ragged import distinct, row_of, splits_of
from tfexport.ops.resources import SentencePieceKernel, StoredArray
from tfexport.tokenizer import sentencepiece_proto as proto
from tfexport.tokenizer.characters import ADDED_TOKEN_BYTE, Content
from tfexport.tokenizer.description import SentencePieceNormalize
from tfexport.tokenizer.models.sentencepiece import byte_spans, tokenize_rows
from tfexport.tokenizer.text import Edit, Text

# The model below starts with a piece for each byte, so these ids are the bytes themselves.
_BYTE_PIECES = 256


class SentencePieceNormalizer:
    """Runs `SentencePieceNormalize` in SentencePiece's own kernel.

    The kernel can only tokenize, so it gets a model of characters and bytes, whose tokens join up
    to the normalized text.
    """

    def __init__(self, step: SentencePieceNormalize) -> None:
        model = proto.ModelProto.FromString(step.proto)
        # The normalizer leaves these as they are, so it must still know them.
        symbols = [piece.piece for piece in model.pieces if piece.type == proto.USER_PIECE]
        # The kernel's time goes by the token, and any other character is a token for each byte.
        normal = (piece.piece for piece in model.pieces if piece.type == proto.NORMAL_PIECE)
        characters = [piece for piece in normal if len(piece) == 1]
        self._follows_added_tokens = step.follows_added_tokens
        self._has_byte_tokens = model.trainer_spec.byte_fallback
        model.ClearField("pieces")
        model.ClearField("self_test_data")
        model.trainer_spec.model_type = proto.CHAR_MODEL
        model.trainer_spec.byte_fallback = True
        for byte in range(_BYTE_PIECES):
            model.pieces.add(piece=f"<0x{byte:02X}>", type=proto.BYTE_PIECE)
        for kind, pieces in ((proto.USER_PIECE, symbols), (proto.NORMAL_PIECE, characters)):
            for piece in pieces:
                model.pieces.add(piece=piece, type=kind)
        model.pieces.add(piece="<unknown to the normalizer>", type=proto.UNKNOWN_PIECE)
        self._kernel = SentencePieceKernel(model.SerializeToString())
        single_bytes = [bytes([byte]) for byte in range(_BYTE_PIECES)]
        self._bytes = StoredArray(single_bytes + [piece.encode() for piece in symbols + characters])

    def __call__(self, text: Text) -> Text:
        return self._segments(text) if self._follows_added_tokens else self._rows(text)

    def _segments(self, text: Text) -> Text:
        """Normalizes each segment as a row of its own, and keeps the added tokens between them."""
        is_added = tf.equal(text.segments, ADDED_TOKEN_BYTE)
        # The kernel takes only UTF-8. A letter has an added token's size, and gives some token.
        alone = Text.of(tf.where(is_added, "a", text.segments))
        ids, splits, start, end = tokenize_rows(self._kernel, alone)
        segment = row_of(splits)
        is_last = tf.equal(tf.range(tf.size(ids)) + 1, tf.gather(splits[1:], segment))
        added_parts = tf.where(is_last, ADDED_TOKEN_BYTE, b"")
        parts = tf.where(tf.gather(is_added, segment), added_parts, tf.gather(self._bytes, ids))
        offsets = splits_of(tf.strings.length(parts))
        bounds = tf.gather(offsets, splits)
        rows, added_at = (
            tf.gather(bounds, tf.searchsorted(text.bounds, at)) for at in (text.rows, text.added_at)
        )
        return replace(
            text,
            content=Content(tf.strings.reduce_join(parts)),
            bounds=distinct(bounds),
            rows=rows,
            added_at=added_at,
            edits=(*text.edits, Edit(start, end, offsets[:-1], offsets[1:])),
        )

    def _rows(self, text: Text) -> Text:
        ids, splits, start, end = tokenize_rows(self._kernel, text)
        if self._has_byte_tokens:
            start, end = byte_spans(tf.where(ids < _BYTE_PIECES, ids, 0), start, end)
        parts = tf.gather(self._bytes, ids)
        offsets = splits_of(tf.strings.length(parts))
        rows = tf.gather(offsets, splits)
        return replace(
            text,
            content=Content(tf.strings.reduce_join(parts)),
            bounds=distinct(rows),
            rows=rows,
            edits=(*text.edits, Edit(start, end, offsets[:-1], offsets[1:])),
        )
