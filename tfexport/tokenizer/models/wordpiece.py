"""WordPiece takes the longest piece first, or gives one unknown token for the whole word."""

import tensorflow as tf
import tensorflow_text as tf_text

from tfexport.ops.resources import StoredArray
from tfexport.tokenizer.characters import ADDED_TOKEN_BYTE
from tfexport.tokenizer.description import WordPiece
from tfexport.tokenizer.models.words import MISS, WordModel, WordTokens, tokenize_distinct

_MAX_BYTES_PER_CHARACTER = 4


class WordPieceModel(WordModel):
    """This runs a WordPiece model in tensorflow-text's `FastWordpieceTokenizer`."""

    def __init__(self, model: WordPiece) -> None:
        ids = dict(model.pieces)
        self._model = model
        self._unknown_id = ids[model.unknown]
        # The kernel numbers the pieces by their order, and this holds the id of each.
        self._ids = StoredArray(list(ids.values()))
        self._kernel = tf_text.FastWordpieceTokenizer(
            list(ids),
            suffix_indicator=model.continuation,
            max_bytes_per_word=_MAX_BYTES_PER_CHARACTER * model.limit,
            token_out_type=tf.int32,
            unknown_token=model.unknown,
            no_pretokenization=True,
        )

    def tokenize_words(self, words: tf.Tensor) -> WordTokens:
        """Returns the tokens of `words`, `[words]`."""
        return tokenize_distinct(words, self._screen, self._run_kernel)

    def _screen(self, words: tf.Tensor) -> tf.Tensor:
        """Returns the unknown id for words that skip the kernel, and else `MISS`, `[words]`."""
        too_long = tf.strings.length(words, unit=self._model.unit) > self._model.limit
        # The kernel's trie takes NUL for the end of a piece.
        has_nul = tf.strings.regex_full_match(words, r"\C*\x00\C*")
        return tf.where(
            too_long | has_nul | tf.equal(words, ADDED_TOKEN_BYTE), self._unknown_id, MISS
        )

    def _run_kernel(self, words: tf.Tensor) -> WordTokens:
        """Returns the tokens that the kernel makes of `words`, `[words]`."""
        indices, start, end = self._kernel.tokenize_with_offsets(words)
        sizes = tf.cast(end.values - start.values, tf.int32)
        ids = tf.gather(self._ids, indices.values)
        return WordTokens(ids, sizes, tf.cast(indices.row_splits, tf.int32))
