"""WordPiece: the longest piece first, or one unknown token for the whole word."""

import tensorflow as tf
import tensorflow_text as tf_text

from tfexport.ops.resources import Stored
from tfexport.tokenizer.characters import ADDED
from tfexport.tokenizer.description import WordPiece
from tfexport.tokenizer.models.words import MISS, Pieces, WordModel, each_once


class WordPieceModel(WordModel):
    def __init__(self, model: WordPiece) -> None:
        self._model, ids = model, dict(model.pieces)
        self._unknown_id = ids[model.unknown]
        self._ids = Stored(list(ids.values()))
        self._kernel = tf_text.FastWordpieceTokenizer(
            list(ids),
            suffix_indicator=model.continuation,
            max_bytes_per_word=4 * model.limit,
            token_out_type=tf.int32,
            unknown_token=model.unknown,
            no_pretokenization=True,
        )

    def pieces(self, words: tf.Tensor) -> Pieces:
        return each_once(words, self._unknown_at_sight, self._match)

    def _unknown_at_sight(self, words: tf.Tensor) -> tf.Tensor:
        too_long = tf.strings.length(words, unit=self._model.unit) > self._model.limit
        # The kernel's trie takes NUL for the end of a piece.
        has_nul = tf.strings.regex_full_match(words, r"\C*\x00\C*")
        return tf.where(too_long | has_nul | tf.equal(words, ADDED), self._unknown_id, MISS)

    def _match(self, words: tf.Tensor) -> Pieces:
        ids, start, end = self._kernel.tokenize_with_offsets(words)
        sizes = tf.cast(end.values - start.values, tf.int32)
        return Pieces(tf.gather(self._ids, ids.values), sizes, tf.cast(ids.row_splits, tf.int32))
