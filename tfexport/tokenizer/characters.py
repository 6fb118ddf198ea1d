"""A batch's bytes seen as characters, and tables that are looked up by code point."""

from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import assign, choose, four_bytes, positions, take, to_bytes
from tfexport.ops.resources import Stored

CODE_POINTS = 0x110000
# Stands where an added token stood. No valid UTF-8 holds this byte, so no text can forge it.
ADDED = b"\xf8"


class Content:
    """One string that holds a whole batch. Each view of it is built on first use."""

    def __init__(self, joined: tf.Tensor, **views: Any) -> None:
        self.joined = joined
        vars(self).update(views)

    @property
    def views(self) -> dict[str, Any]:
        """Those built so far."""
        return {name: view for name, view in vars(self).items() if name != "joined"}

    def copy(self) -> "Content":
        """For a branch of the graph, so that the views that it builds stay in it."""
        return Content(self.joined, **self.views)

    @cached_property
    def size(self) -> tf.Tensor:
        return tf.strings.length(self.joined)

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
        return take(self.data, self.starts[:-1])

    @cached_property
    def wide(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The characters past ASCII: where they start and end, and their code points."""
        starts = positions(_leads_wide(self.data))
        packed = four_bytes(self.data, starts)
        lead, b, c, d = (
            tf.bitwise.bitwise_and(tf.bitwise.right_shift(packed, 8 * i), 0x3F) for i in range(4)
        )
        two = lead * 64 + b
        three = (two - 0x800) * 64 + c
        four = (three - 0x10000) * 64 + d
        is_two, is_three = lead < 0x20, lead < 0x30
        ends = starts + 4 - tf.cast(is_two, tf.int32) - tf.cast(is_three, tf.int32)
        return starts, ends, choose(is_two, two, choose(is_three, three, four))


def _leads_wide(data: tf.Tensor) -> tf.Tensor:
    return (data >= 0xC0) & (data < ADDED[0])


class CodePointTable:
    """A value for every code point."""

    def __init__(self, values: np.ndarray) -> None:
        # The last run of equal values is stored once.
        self._last = int(np.flatnonzero(values != values[-1]).max(initial=0)) + 1
        self._values = Stored(values[: self._last + 1])
        self._ascii = Stored(np.pad(values[:128], (0, 128)))

    def of_points(self, points: tf.Tensor) -> tf.Tensor:
        return take(self._values, tf.minimum(points, self._last))

    def __call__(self, content: Content) -> tf.Tensor:
        """The value of each character; 0 for an added token."""
        narrow = take(self._ascii, tf.cast(content.lead, tf.int32))
        wide = positions(_leads_wide(content.lead))
        return assign(narrow, wide, self.of_points(content.wide[2]))
