"""A batch's bytes with the class of each one's character, for comparing them with neighbours.

Working on bytes spares the gathers that a list of characters would cost. A mask of a class holds
at every byte of a character. `before` answers at a character's first byte, and `after` at its last.
"""

import tensorflow as tf

from tfexport.tokenizer import utf8
from tfexport.tokenizer.characters import CodePointTable
from tfexport.tokenizer.flat import rolled, scatter
from tfexport.tokenizer.text import Text

OTHER, LETTER, NUMBER, WHITE = range(4)


class Neighbours:
    def __init__(self, text: Text, kinds: CodePointTable) -> None:
        self.text, self.data, self.size = text, text.content.data, text.content.size
        # Where the segments so far start.
        self.first = scatter(text.bounds[:-1], True, self.size)
        self.is_lead = utf8.is_lead(self.data)
        self._continues, self._is_joined = ~self.is_lead, ~self.first
        starts, _, points = text.content.wide
        wide = scatter(starts, kinds.of_points(points), self.size)
        spreads = tf.cast(self._continues, tf.uint8) * 0xFF
        for _ in range(3):
            wide = tf.bitwise.bitwise_or(wide, tf.bitwise.bitwise_and(rolled(wide), spreads))
        self.kind = tf.bitwise.bitwise_or(wide, kinds.of_ascii(self.data))

    def equal(self, character: str) -> tf.Tensor:
        return tf.equal(self.data, ord(character))

    def before(self, mask: tf.Tensor) -> tf.Tensor:
        """Whether `mask` holds for the byte before each one, with no cut between them."""
        return rolled(mask) & self._is_joined

    def after(self, mask: tf.Tensor) -> tf.Tensor:
        return rolled(mask & self._is_joined, -1)

    def whole(self, mask: tf.Tensor) -> tf.Tensor:
        """A mask of first bytes, spread over their characters."""
        for _ in range(3):
            mask |= rolled(mask) & self._continues
        return mask

    def to_lead(self, mask: tf.Tensor) -> tf.Tensor:
        """A mask of white space's last bytes, moved to the first. None has more than three."""
        for _ in range(2):
            mask |= rolled(mask & self._continues, -1)
        return mask & self.is_lead
