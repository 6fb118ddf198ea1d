"""Finds places in a word that no BPE merge can cross, so that its parts encode on their own.

The first merge to cross a place has its left part end there, and its right part start there. So
a place is safe if no merge has such parts. Short parts repeat, and are mostly tokens themselves.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.tokenizer.flat import positions, previous, scatter, select
from tfexport.tokenizer.models.merges import Merge
from tfexport.tokenizer.resources import Stored

_FILTER_BITS = 21
_THREE_BYTES = 1 << 24


class SafeCuts:
    def __init__(self, merges: Sequence[Merge]) -> None:
        pairs = np.ones((256, 256), bool)
        # Two bytes tell little between wide characters, so there a filter goes by three a side.
        # A collision only loses a cut.
        crossed = np.zeros(1 << _FILTER_BITS, bool)
        for left, right in merges:
            pairs[left[-1], right[0]] = False
            if right[0] >= 0xC0:
                before = _key(left[-3:]) if len(left) >= 3 else left[-1]
                crossed[_slot(before, _key(right[:3]) if len(right) >= 3 else right[0])] = True
        self._is_safe_pair = Stored(pairs.ravel())
        self._is_crossed = Stored(crossed)

    def __call__(self, data: tf.Tensor) -> tf.Tensor:
        """For each byte, whether the word may be cut before it."""
        codes, size = tf.cast(data, tf.int32), tf.size(data)
        safe = tf.gather(self._is_safe_pair, previous(codes, 0) * 256 + codes)
        at = positions(~safe & (data >= 0xC0))
        padded = tf.pad(codes, [[3, 2]])
        windows = padded[:-2] * 65536 + padded[1:-1] * 256 + padded[2:]
        left, right = (tf.cast(tf.gather(windows, at + i), tf.int64) for i in (0, 3))
        lefts = tf.stack([left + _THREE_BYTES, tf.bitwise.bitwise_and(left, 0xFF)])
        rights = tf.stack([right + _THREE_BYTES, tf.bitwise.right_shift(right, 16)])
        slots = _slot(lefts[:, None], rights[None], tf.bitwise.bitwise_and)
        crossed = tf.reduce_any(tf.gather(self._is_crossed, slots), [0, 1])
        return safe | scatter(select(at, ~crossed), True, size)


def _key(three: bytes) -> int:
    return int.from_bytes(three) + _THREE_BYTES


def _slot(left: Any, right: Any, bitwise_and: Any = int.__and__) -> Any:
    mixed = (left * 0x9E3779B1 + right * 0x85EBCA77) // (1 << 20)
    return bitwise_and(mixed, (1 << _FILTER_BITS) - 1)
