"""Finds places in a word that no BPE merge can cross, so that its parts encode on their own.

The first merge to cross a place has its left part end there, and its right part start there. So
a place is safe if no merge has such parts. Short parts repeat, and are mostly tokens themselves.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfexport.tokenizer.flat import four_bytes, positions, rolled, scatter, select
from tfexport.tokenizer.models.merges import Merge
from tfexport.tokenizer.resources import Stored

_FILTER_BITS = 19
_THREE_BYTES = 1 << 24


class SafeCuts:
    def __init__(self, merges: Sequence[Merge]) -> None:
        pairs = np.ones((256, 256), bool)
        # Two bytes tell little between wide characters, so there a filter goes by three a side.
        # A collision only loses a cut.
        keys = []
        for left, right in merges:
            pairs[left[-1], right[0]] = False
            if right[0] >= 0xC0:
                before = _key(left[-3:]) if len(left) >= 3 else left[-1]
                keys.append((before, _key(right[:3]) if len(right) >= 3 else right[0]))
        slots = _slots(*map(tf.constant, np.array(keys, np.int32).reshape(-1, 2).T))
        self._is_safe_pair = Stored(pairs.ravel())
        self._is_crossed = Stored(scatter(slots, True, 1 << _FILTER_BITS))

    def __call__(self, data: tf.Tensor) -> tf.Tensor:
        """For each byte, whether the word may be cut before it."""
        codes, size = tf.cast(data, tf.int32), tf.size(data)
        safe = tf.gather(self._is_safe_pair, rolled(codes) * 256 + codes)
        at = positions(~safe & (data >= 0xC0))
        padded = tf.concat([tf.zeros([3], tf.uint8), data], 0)
        around = four_bytes(padded, tf.stack([at, at + 3]))
        left, right = tf.unstack(tf.bitwise.bitwise_and(around, _THREE_BYTES - 1))
        lefts = tf.stack([left + _THREE_BYTES, tf.bitwise.right_shift(left, 16)])
        rights = tf.stack([right + _THREE_BYTES, tf.bitwise.bitwise_and(right, 0xFF)])
        crossed = tf.gather(self._is_crossed, _slots(lefts[:, None], rights[None]))
        return safe | scatter(select(at, ~tf.reduce_any(crossed, [0, 1])), True, size)


def _key(three: bytes) -> int:
    return int.from_bytes(three, "little") + _THREE_BYTES


def _slots(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """A multiplicative hash. Unsigned products wrap."""
    left, right = (tf.bitcast(keys, tf.uint32) for keys in (left, right))
    mixed = tf.bitwise.bitwise_xor(left * 0x9E3779B1, right * 0x85EBCA77)
    return tf.bitcast(tf.bitwise.right_shift(mixed, 32 - _FILTER_BITS), tf.int32)
