"""Gives each byte of a batch the class of its character, for comparing it with its neighbours.

Working on bytes spares the gathers that a list of characters would cost. A mask of a class holds at
every byte of a character. `before` answers at a character's first byte, and `after` at its last.
"""

from functools import reduce

import numpy as np
import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import following, previous, scatter
from tfexport.tokenizer.characters import CODE_POINTS, CodePointTable, Content
from tfexport.tokenizer.description import Ranges
from tfexport.tokenizer.text import Text

# No white space character takes more bytes than this in UTF-8.
_MAX_WHITE_SPACE_BYTES = 3


class CharacterClasses:
    """Tells which characters are in each class, such as letters. Past ASCII, the later wins."""

    def __init__(self, *classes: Ranges) -> None:
        # A character's kind is the number of its class, from 1, or 0 if it is in none.
        kinds = np.zeros(CODE_POINTS, np.uint8)
        for kind, ranges in enumerate(classes, 1):
            for low, high in ranges:
                kinds[low : high + 1] = kind
        self._kinds = CodePointTable(kinds)
        self._in_ascii = [_ascii_part(ranges) for ranges in classes]

    def masks(self, text: Text) -> list[tf.Tensor]:
        """Returns for each class whether each byte belongs to one of its characters, `[bytes]`.

        ASCII is found by comparing, which is far faster than a gather or sums of bytes.
        """
        content = text.content
        data = content.data
        masks = tf.cond(
            tf.reduce_max(data) < utf8.ASCII_END,
            lambda: [tf.zeros_like(data, tf.bool)] * len(self._in_ascii),
            lambda: self._non_ascii_masks(content.copy()),
        )
        return [
            reduce(tf.logical_or, [_within(data, low, high) for low, high in ranges], mask)
            for ranges, mask in zip(self._in_ascii, masks, strict=True)
        ]

    def _non_ascii_masks(self, content: Content) -> list[tf.Tensor]:
        """Does as `masks`, for the characters past ASCII alone."""
        starts, points = content.non_ascii
        kinds = scatter(starts, self._kinds.of_points(points), content.size)
        continues = ~utf8.is_lead(content.data)
        return [_spread(tf.equal(kinds, i + 1), continues) for i in range(len(self._in_ascii))]


def _spread(mask: tf.Tensor, continues_character: tf.Tensor) -> tf.Tensor:
    """Spreads a mask of first bytes over all bytes of their characters. All are `[bytes]`."""
    for _ in range(utf8.MAX_CHARACTER_BYTES - 1):
        mask |= previous(mask, False) & continues_character
    return mask


def _ascii_part(ranges: Ranges) -> Ranges:
    last = utf8.ASCII_END - 1
    return tuple((low, min(high, last)) for low, high in ranges if low <= last)


def _within(data: tf.Tensor, low: int, high: int) -> tf.Tensor:
    """Tells whether each of `data`, `[bytes]`, is from `low` to `high` inclusive."""
    return tf.equal(data, low) if low == high else (data >= low) & (data <= high)


class ByteContext:
    """Holds masks of a text's bytes, each `[bytes]`, and shifts such masks within segments.

    `classes` must be the letters, the numbers and the white space, in that order.
    """

    def __init__(self, text: Text, classes: CharacterClasses) -> None:
        self.text = text
        self.data = text.content.data
        self.size = text.content.size
        self.starts_segment = scatter(text.bounds[:-1], True, self.size)
        self.is_lead = utf8.is_lead(self.data)
        self._continues_character = ~self.is_lead
        self._continues_segment = ~self.starts_segment
        self.letter, self.number, self.white = classes.masks(text)
        self.other = ~(self.letter | self.number | self.white)

    def equal(self, character: str) -> tf.Tensor:
        """Tells whether each byte is this ASCII character, `[bytes]`."""
        return tf.equal(self.data, ord(character))

    def before(self, mask: tf.Tensor) -> tf.Tensor:
        """Tells whether `mask` holds for the previous byte of each byte's segment, `[bytes]`."""
        return previous(mask, False) & self._continues_segment

    def after(self, mask: tf.Tensor) -> tf.Tensor:
        """Tells whether `mask` holds for the next byte of each byte's segment, `[bytes]`."""
        return following(mask & self._continues_segment, False)

    def spread(self, mask: tf.Tensor) -> tf.Tensor:
        """Spreads a mask of first bytes, `[bytes]`, over all bytes of their characters."""
        return _spread(mask, self._continues_character)

    def to_lead(self, mask: tf.Tensor) -> tf.Tensor:
        """Moves a mask, `[bytes]`, from the last byte of white space characters to their first."""
        for _ in range(_MAX_WHITE_SPACE_BYTES - 1):
            mask |= following(mask & self._continues_character, False)
        return mask & self.is_lead
