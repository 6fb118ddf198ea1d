"""Turns ids back into vocabulary pieces and bytes, in the graph."""

import tensorflow as tf

from tfexport.ops.resources import StoredArray
from tfexport.tokenizer.description import Bpe, Description, Entry

# Transformers' `clean_up_tokenization` strips the spaces round these, in this order.
_CLEANED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Detokenizer:
    """Looks up any int32. A number that is not an id has an empty piece and no bytes."""

    def __init__(self, description: Description) -> None:
        self.size = len(description.entries)
        # The extra entry at the end answers for every number that is out of range.
        entries = (*description.entries, None)
        filled = [entry or Entry("", b"", b"") for entry in entries]
        pieces, data, opening, stays_open = zip(*filled, strict=True)
        self._is_id = StoredArray([entry is not None for entry in entries])
        self._pieces = StoredArray(pieces)
        self._bytes = StoredArray(data)
        self._lengths = StoredArray([len(entry) for entry in data])
        self._opening = None if opening == data else StoredArray(opening)
        self._stays_open = StoredArray(stays_open)
        self._ends_words = isinstance(description.model, Bpe) and description.model.marks_word_end

    def _index(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns each id's index in the tables, in the shape of `ids`."""
        return tf.where((ids >= 0) & (ids < self.size), ids, self.size)

    def is_id(self, ids: tf.Tensor) -> tf.Tensor:
        """Tells whether each number is in the vocabulary, in the shape of `ids`."""
        return tf.gather(self._is_id, self._index(ids))

    def decode(self, ids: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        """Returns the bytes of each row as a whole text, `[rows]`. They may not be valid UTF-8.

        `ids` is padded, `[rows, tokens]`, and `length` is `[rows]`.
        """
        parts = self.parts(ids, tf.sequence_mask(length, tf.shape(ids)[1]))
        text = tf.strings.reduce_join(parts, axis=1)
        return tf.strings.regex_replace(text, r" \z", "") if self._ends_words else text

    def parts(self, ids: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        """Returns the bytes that each id adds to the text of its row's `visible` ids.

        The arguments and the result are all `[rows, tokens]`.
        """
        index = self._index(tf.where(visible, ids, -1))
        parts = tf.gather(self._bytes, index)
        if self._opening is None:
            return parts
        ends_start = tf.cast(visible & ~tf.gather(self._stays_open, index), tf.int32)
        is_at_start = tf.equal(tf.cumsum(ends_start, 1, exclusive=True), 0)
        return tf.where(is_at_start, tf.gather(self._opening, index), parts)

    def pieces(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns each id's piece as the vocabulary writes it, in the shape of `ids`."""
        return tf.gather(self._pieces, self._index(ids))

    def bytes(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the bytes that each id adds in the middle of a text, in the shape of `ids`."""
        return tf.gather(self._bytes, self._index(ids))

    def opening(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the bytes that each id gives at the start of a text, in the shape of `ids`."""
        return tf.gather(self._bytes if self._opening is None else self._opening, self._index(ids))

    def lengths(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns how many bytes each id adds in the middle of a text, in the shape of `ids`."""
        return tf.gather(self._lengths, self._index(ids))


def clean_up_spaces(text: tf.Tensor) -> tf.Tensor:
    """Applies Transformers' `clean_up_tokenization` to valid UTF-8 strings of any shape."""
    for spaced in _CLEANED_UP:
        pattern = spaced.replace(".", "[.]").replace("?", "[?]")
        text = tf.strings.regex_replace(text, pattern, spaced.strip())
    return text
