"""Reads a batch's bytes as characters, and looks characters up in tables by code point."""

from functools import cached_property
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import assign, choose, four_bytes, positions, take, to_bytes
from tfexport.ops.resources import StoredArray

# Unicode has this many code points.
CODE_POINTS = 0x110000
# This byte replaces each added token. No valid UTF-8 holds it, so no text can forge it.
ADDED_TOKEN_BYTE = b"\xf8"

# A continuation byte of UTF-8 carries six bits of its code point.
_PAYLOAD_MASK = 0x3F
_PAYLOAD_VALUES = 64
# The low six bits of a first byte start with these marks of a three-byte or four-byte character.
_THREE_BYTE_MARK = 0x20
_FOUR_BYTE_MARK = 0x30

# The value of a cached property of `Content`.
View: TypeAlias = tf.Tensor | tuple[tf.Tensor, ...]


class Content:
    """Holds a whole batch as one scalar string, `joined`. Each view is built on first use."""

    def __init__(self, joined: tf.Tensor, **views: View) -> None:
        self.joined = joined
        vars(self).update(views)

    @property
    def views(self) -> dict[str, View]:
        """Returns the cached properties that have been built so far, by name."""
        return {name: view for name, view in vars(self).items() if name != "joined"}

    def copy(self) -> "Content":
        """Returns a copy for a branch of `tf.cond`, so that views built there stay there."""
        return Content(self.joined, **self.views)

    @cached_property
    def size(self) -> tf.Tensor:
        """Returns the number of bytes, a scalar."""
        return tf.strings.length(self.joined)

    @cached_property
    def data(self) -> tf.Tensor:
        """Returns the bytes as uint8, `[bytes]`."""
        return to_bytes(self.joined)

    @cached_property
    def starts(self) -> tf.Tensor:
        """Returns each character's byte offset and then the text's end, `[characters + 1]`."""
        return positions(tf.concat([utf8.is_lead(self.data), [True]], 0))

    @cached_property
    def lead(self) -> tf.Tensor:
        """Returns each character's first byte, `[characters]`."""
        return take(self.data, self.starts[:-1])

    @cached_property
    def non_ascii(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the start and the code point of each non-ASCII character, both `[non_ascii]`."""
        starts = positions(_starts_non_ascii(self.data))
        packed = four_bytes(self.data, starts)

        def payload(byte: int) -> tf.Tensor:
            shifted = tf.bitwise.right_shift(packed, 8 * byte) if byte else packed
            return tf.bitwise.bitwise_and(shifted, _PAYLOAD_MASK)

        # Decode every character as each length. A longer one drops what is left of its mark.
        first = payload(0)
        as_two = first * _PAYLOAD_VALUES + payload(1)
        as_three = (as_two - _THREE_BYTE_MARK * _PAYLOAD_VALUES) * _PAYLOAD_VALUES + payload(2)
        points = choose(first < _THREE_BYTE_MARK, as_two, as_three)

        def with_four_bytes() -> tf.Tensor:
            rest_of_mark = (_FOUR_BYTE_MARK - _THREE_BYTE_MARK) * _PAYLOAD_VALUES**2
            as_four = (as_three - rest_of_mark) * _PAYLOAD_VALUES + payload(3)
            return choose(first < _FOUR_BYTE_MARK, points, as_four)

        has_four_bytes = tf.reduce_max(first) >= _FOUR_BYTE_MARK
        return starts, tf.cond(has_four_bytes, with_four_bytes, lambda: points)


def _starts_non_ascii(data: tf.Tensor) -> tf.Tensor:
    """Tells whether each byte of `data`, `[bytes]`, starts a character of two or more bytes."""
    return (data >= utf8.FIRST_MULTIBYTE_LEAD) & (data < ADDED_TOKEN_BYTE[0])


class CodePointTable:
    """Looks characters up in `values`, `[CODE_POINTS]`, which has one for every code point."""

    def __init__(self, values: np.ndarray) -> None:
        # The last run of equal values is stored once.
        self._last = int(np.flatnonzero(values != values[-1]).max(initial=0)) + 1
        self._values = StoredArray(values[: self._last + 1])
        # This is indexed by a character's first byte, and is 0 for those past ASCII.
        self._ascii = StoredArray(np.pad(values[: utf8.ASCII_END], (0, 256 - utf8.ASCII_END)))

    def of_points(self, points: tf.Tensor) -> tf.Tensor:
        """Returns the value of each code point, in the shape of `points`."""
        return take(self._values, tf.minimum(points, self._last))

    def __call__(self, content: Content) -> tf.Tensor:
        """Returns the value of each character, `[characters]`, and 0 for an added token."""
        values = take(self._ascii, tf.cast(content.lead, tf.int32))
        non_ascii = positions(_starts_non_ascii(content.lead))
        return assign(values, non_ascii, self.of_points(content.non_ascii[1]))
