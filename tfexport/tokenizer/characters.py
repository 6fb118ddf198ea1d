"""A batch's bytes seen as characters, and tables that are looked up by code point."""

from functools import cached_property

import numpy as np
import tensorflow as tf

from tfexport.tokenizer import utf8
from tfexport.tokenizer.flat import assign, positions, to_bytes

CODE_POINTS = 0x110000
# Stands where an added token stood. No valid UTF-8 holds this byte, so no text can forge it.
ADDED = b"\xf8"
_BLOCK_BITS = 7


class Content:
    """One string that holds a whole batch. Each view of it is built on first use."""

    def __init__(self, joined: tf.Tensor) -> None:
        self.joined = joined
        self.size = tf.strings.length(joined)

    @cached_property
    def data(self) -> tf.Tensor:
        return to_bytes(self.joined)

    @cached_property
    def starts(self) -> tf.Tensor:
        """Where each character starts, and then where the last one ends."""
        return positions(tf.concat([utf8.is_lead(self.data), [True]], 0))

    @cached_property
    def lead(self) -> tf.Tensor:
        """Each character's first byte."""
        return tf.gather(self.data, self.starts[:-1])

    @cached_property
    def wide(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The characters past ASCII: where they start and end, and their code points."""
        starts = positions(_leads_wide(self.data))
        padded = tf.concat([self.data, tf.zeros([3], tf.uint8)], 0)
        # Four bytes in one gather.
        shifted = tf.stack([padded[i : i + self.size] for i in range(4)], 1)
        packed = tf.gather(tf.bitcast(shifted, tf.int32), starts)
        lead, b, c, d = (
            tf.bitwise.bitwise_and(tf.bitwise.right_shift(packed, 8 * i), 0x3F) for i in range(4)
        )
        two = lead * 64 + b
        three = (two - 0x800) * 64 + c
        four = (three - 0x10000) * 64 + d
        is_two, is_three = lead < 0x20, lead < 0x30
        ends = starts + tf.where(is_two, 2, tf.where(is_three, 3, 4))
        return starts, ends, tf.where(is_two, two, tf.where(is_three, three, four))


def _leads_wide(data: tf.Tensor) -> tf.Tensor:
    return (data >= 0xC0) & (data < ADDED[0])


class CodePointTable:
    """A value for every code point, in two levels so that equal blocks are stored once."""

    def __init__(self, values: np.ndarray) -> None:
        blocks: dict[bytes, int] = {}
        rows = values.reshape(-1, 1 << _BLOCK_BITS)
        index = np.array([blocks.setdefault(row.tobytes(), len(blocks)) for row in rows], np.int32)
        self._values = tf.constant(np.frombuffer(b"".join(blocks), values.dtype))
        self._block_start = tf.constant(index << _BLOCK_BITS)
        self._ascii = tf.constant(np.pad(values[:128], (0, 128)))

    def of_points(self, points: tf.Tensor) -> tf.Tensor:
        block = tf.gather(self._block_start, tf.bitwise.right_shift(points, _BLOCK_BITS))
        within = tf.bitwise.bitwise_and(points, (1 << _BLOCK_BITS) - 1)
        return tf.gather(self._values, block + within)

    def __call__(self, content: Content) -> tf.Tensor:
        """The value of each character; 0 for an added token."""
        narrow = tf.gather(self._ascii, tf.cast(content.lead, tf.int32))
        wide = positions(_leads_wide(content.lead))
        return assign(narrow, wide, self.of_points(content.wide[2]))
