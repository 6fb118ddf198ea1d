"""Ids back to vocabulary entries and bytes."""

import tensorflow as tf

from tfexport.tokenizer.alphabet import unspell
from tfexport.tokenizer.description import Vocabulary


class Spelling:
    """Any int32 may be looked up. One that is not an id has an empty entry and no bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        entries = {id_: (text, unspell(text) or text.encode()) for text, id_ in vocabulary.entries}
        entries |= {token.id: (token.text, token.text.encode()) for token in vocabulary.added}
        self.size = max(entries, default=-1) + 1
        pieces, data = zip(*(entries.get(i, ("", b"")) for i in range(self.size + 1)), strict=True)
        self._pieces = tf.constant(pieces)
        self._bytes = tf.constant(data)
        self._lengths = tf.constant([len(entry) for entry in data])

    def _index(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.where((ids >= 0) & (ids < self.size), ids, self.size)

    def is_id(self, ids: tf.Tensor) -> tf.Tensor:
        return self.lengths(ids) > 0

    def decode(self, ids: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        """The bytes that each padded row spells."""
        inside = tf.sequence_mask(length, tf.shape(ids)[1])
        return tf.strings.reduce_join(self.bytes(tf.where(inside, ids, -1)), axis=1)

    def pieces(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._pieces, self._index(ids))

    def bytes(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._bytes, self._index(ids))

    def lengths(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._lengths, self._index(ids))
