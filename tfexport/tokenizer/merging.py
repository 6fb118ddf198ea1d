"""The third stage: words to ids, with no cache and no loop.

Each distinct word is looked up whole. Only the misses go to SentencePiece's BPE kernel.
"""

import numpy as np
import tensorflow as tf
import tensorflow_text as tf_text

from tfexport.tokenizer.alphabet import ALPHABET, unspell
from tfexport.tokenizer.description import Vocabulary
from tfexport.tokenizer.flat import assign, positions, previous, splits_of, to_bytes
from tfexport.tokenizer.merge_model import reachable_pieces, sentencepiece_model
from tfexport.tokenizer.segments import MARKER

MISSING_BYTE_ID = -1
_MISS = -2
_NEVER_IN_UTF8 = [0xC0, 0xC1, *range(0xF5, 0x100)]


class Merger:
    def __init__(self, vocabulary: Vocabulary) -> None:
        ids = dict(vocabulary.entries)
        ranks = reachable_pieces(vocabulary.merges)
        words = {unspell(piece) or b"": ids[piece] for piece in ranks}
        byte_ids = np.array([ids.get(character, MISSING_BYTE_ID) for character in ALPHABET])
        dropped = (byte_ids == MISSING_BYTE_ID) & vocabulary.drops_missing_bytes
        dropped[_NEVER_IN_UTF8] = False

        # Two bytes that stand side by side in no token never merge, so text can be cut between
        # them. That keeps words short even where no rule splits. Merges do cross a dropped byte.
        spelled = np.frombuffer(MARKER.join(words), np.uint8)
        safe = np.ones((256, 256), bool)
        safe[spelled[:-1], spelled[1:]] = False
        safe[dropped, :] = safe[:, dropped] = False
        self._safe = tf.constant(safe.ravel())

        words |= {bytes([byte]): int(byte_ids[byte]) for byte in np.flatnonzero(~dropped)}
        words |= {MARKER + token.text.encode(): token.id for token in vocabulary.added}
        initializer = tf.lookup.KeyValueTensorInitializer(
            tf.constant(list(words)), tf.constant(list(words.values()), tf.int32)
        )
        self._words = tf.lookup.StaticHashTable(initializer, _MISS)
        self._kernel = tf_text.SentencepieceTokenizer(sentencepiece_model(ranks))
        self._kernel_ids = tf.constant([*byte_ids, *(ids[piece] for piece in ranks)], tf.int32)
        self._alphabet = tf.constant([ord(character) for character in ALPHABET])
        self._kept = tf.constant(~dropped) if dropped.any() else None

    @property
    def resources(self) -> list[object]:
        """What a SavedModel must track."""
        return [self._words, self._kernel]

    def safe_cuts(self, data: tf.Tensor) -> tf.Tensor:
        codes = tf.cast(data, tf.int32)
        return tf.gather(self._safe, previous(codes, 0) * 256 + codes)

    def kept(self, data: tf.Tensor) -> tf.Tensor | None:
        """Which bytes end up in a token; None if all do."""
        return None if self._kept is None else tf.gather(self._kept, tf.cast(data, tf.int32))

    def __call__(self, words: tf.Tensor, added: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids of all words, and where each word's ids start. `added` indexes added tokens."""
        words = assign(words, added, tf.strings.join([MARKER, tf.gather(words, added)]))
        distinct, which = tf.unique(words)
        whole = self._words.lookup(distinct)
        misses = positions(tf.equal(whole, _MISS))
        merged = self._kernel.tokenize(self._spell(tf.gather(distinct, misses)))

        # One row for each distinct word, then one for each miss.
        count = tf.size(distinct)
        row = assign(tf.range(count), misses, count + tf.range(tf.size(misses)))
        splits = tf.concat([tf.range(count), count + tf.cast(merged.row_splits, tf.int32)], 0)
        (word_splits,), ids = tf.raw_ops.RaggedGather(
            params_nested_splits=[splits],
            params_dense_values=tf.concat([whole, tf.gather(self._kernel_ids, merged.values)], 0),
            indices=tf.gather(row, which),
            OUTPUT_RAGGED_RANK=1,
        )
        return ids, word_splits

    def _spell(self, words: tf.Tensor) -> tf.Tensor:
        data = to_bytes(tf.strings.reduce_join(words))
        splits = splits_of(tf.strings.length(words))
        if (kept := self.kept(data)) is not None:
            remaining = positions(kept)
            data, splits = tf.gather(data, remaining), tf.searchsorted(remaining, splits)
        spelled = tf.raw_ops.UnicodeEncode(
            input_values=tf.gather(self._alphabet, tf.cast(data, tf.int32)),
            input_splits=splits,
            output_encoding="UTF-8",
        )
        return tf.reshape(spelled, [-1])
