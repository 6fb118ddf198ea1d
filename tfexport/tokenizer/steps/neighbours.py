"""A batch's bytes with the class of each one's character, for comparing them with neighbours.

Working on bytes spares the gathers that a list of characters would cost. A mask of a class holds
at every byte of a character. `before` answers at a character's first byte, and `after` at its last.
"""

from functools import reduce

import numpy as np
import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import following, previous, scatter
from tfexport.tokenizer.characters import CODE_POINTS, CodePointTable, Content
from tfexport.tokenizer.description import Ranges
from tfexport.tokenizer.text import Text


class Classes:
    """Which characters are in each class, such as letters. Past ASCII, the later class wins."""

    def __init__(self, *classes: Ranges) -> None:
        kinds = np.zeros(CODE_POINTS, np.uint8)
        for kind, ranges in enumerate(classes, 1):
            for low, high in ranges:
                kinds[low : high + 1] = kind
        self._kinds = CodePointTable(kinds)
        self._in_ascii = [[(a, min(b, 0x7F)) for a, b in own if a < 0x80] for own in classes]

    def masks(self, text: Text) -> list[tf.Tensor]:
        """For each class, its bytes. Comparing is far faster than a gather or sums of bytes."""
        data, content = text.content.data, text.content
        wide = tf.cond(
            tf.reduce_max(data) < 0x80,
            lambda: tf.zeros_like(data),
            lambda: self._of_wide(content.copy()),
        )
        return [
            reduce(tf.logical_or, [_within(data, *span) for span in spans], tf.equal(wide, kind))
            for kind, spans in enumerate(self._in_ascii, 1)
        ]

    def _of_wide(self, content: Content) -> tf.Tensor:
        starts, ends, points = content.wide
        every_byte = tf.concat([starts, starts + 1, ends - 2, ends - 1], 0)
        kinds = tf.concat([self._kinds.of_points(points)] * 4, 0)
        return scatter(every_byte, kinds, content.size)


def _within(data: tf.Tensor, low: int, high: int) -> tf.Tensor:
    return tf.equal(data, low) if low == high else (data >= low) & (data <= high)


class ByteContext:
    def __init__(self, text: Text, classes: Classes) -> None:
        self.text, self.data, self.size = text, text.content.data, text.content.size
        # Where the segments so far start.
        self.first = scatter(text.bounds[:-1], True, self.size)
        self.is_lead = utf8.is_lead(self.data)
        self._continues, self._is_joined = ~self.is_lead, ~self.first
        self.letter, self.number, self.white = classes.masks(text)
        self.other = ~(self.letter | self.number | self.white)

    def equal(self, character: str) -> tf.Tensor:
        return tf.equal(self.data, ord(character))

    def before(self, mask: tf.Tensor) -> tf.Tensor:
        """Whether `mask` holds for the byte before each one, with no cut between them."""
        return previous(mask, False) & self._is_joined

    def after(self, mask: tf.Tensor) -> tf.Tensor:
        return following(mask & self._is_joined, False)

    def whole(self, mask: tf.Tensor) -> tf.Tensor:
        """A mask of first bytes, spread over their characters."""
        for _ in range(3):
            mask |= previous(mask, False) & self._continues
        return mask

    def to_lead(self, mask: tf.Tensor) -> tf.Tensor:
        """A mask of white space's last bytes, moved to the first. None has more than three."""
        for _ in range(2):
            mask |= following(mask & self._continues, False)
        return mask & self.is_lead
