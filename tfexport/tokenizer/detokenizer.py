"""Ids back to vocabulary entries and bytes."""

import tensorflow as tf

from tfexport.ops.resources import Stored
from tfexport.tokenizer.description import Bpe, Description, Entry


class Detokenizer:
    """Any int32 may be looked up. One that is not an id has an empty entry and no bytes."""

    def __init__(self, description: Description) -> None:
        self.size = len(description.entries)
        entries = [entry or Entry("", b"", b"") for entry in (*description.entries, None)]
        pieces, data, opening, stays_open = zip(*entries, strict=True)
        self._is_id = Stored([entry is not None for entry in (*description.entries, None)])
        self._pieces, self._bytes = Stored(pieces), Stored(data)
        self._lengths = Stored([len(entry) for entry in data])
        self._opening = None if opening == data else Stored(opening)
        self._stays_open = Stored(stays_open)
        self._ends_words = isinstance(description.model, Bpe) and description.model.marks_word_end

    def _index(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.where((ids >= 0) & (ids < self.size), ids, self.size)

    def is_id(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._is_id, self._index(ids))

    def decode(self, ids: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        """The bytes that each padded row spells, as a whole text."""
        parts = self.parts(ids, tf.sequence_mask(length, tf.shape(ids)[1]))
        text = tf.strings.reduce_join(parts, axis=1)
        return tf.strings.regex_replace(text, r" \z", "") if self._ends_words else text

    def parts(self, ids: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        """Returns what each id adds to the text of its row's visible ids. All are `[rows, T]`."""
        index = self._index(tf.where(visible, ids, -1))
        parts = tf.gather(self._bytes, index)
        if self._opening is None:
            return parts
        closes = tf.cast(visible & ~tf.gather(self._stays_open, index), tf.int32)
        is_open = tf.equal(tf.cumsum(closes, 1, exclusive=True), 0)
        return tf.where(is_open, tf.gather(self._opening, index), parts)

    def pieces(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._pieces, self._index(ids))

    def bytes(self, ids: tf.Tensor) -> tf.Tensor:
        """What each id adds in the middle of a text."""
        return tf.gather(self._bytes, self._index(ids))

    def opening(self, ids: tf.Tensor) -> tf.Tensor:
        """What each id gives at the start of a text."""
        return tf.gather(self._bytes if self._opening is None else self._opening, self._index(ids))

    def lengths(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._lengths, self._index(ids))


def cleaned_up(text: tf.Tensor) -> tf.Tensor:
    """Does to valid UTF-8 what Transformers' `clean_up_tokenization` does, in the same order."""
    for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"):
        text = tf.strings.regex_replace(
            text, spaced.replace(".", "[.]").replace("?", "[?]"), spaced.strip()
        )
    return text
