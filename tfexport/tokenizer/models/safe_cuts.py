"""Finds places in a word that no BPE merge can cross, so that its parts encode on their own.

The first merge to cross a place has its left part end there, and its right part start there. So
a place is safe if no merge has such parts. Short parts repeat, and are mostly tokens themselves.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfexport.ops.ragged import four_bytes, positions, previous, scatter, take
from tfexport.ops.resources import Stored
from tfexport.tokenizer.models.merges import Merge

_FILTER_BITS = 19
_THREE_BYTES = 1 << 24
# What two bytes tell of the place between them.
_CROSSED, _UNSURE, _SAFE = range(3)


class SafeCuts:
    def __init__(self, merges: Sequence[Merge]) -> None:
        pairs = np.full((256, 256), _SAFE, np.uint8)
        # Two bytes tell little between wide characters, so there a filter goes by three a side.
        # A collision only loses a cut.
        keys = []
        for left, right in merges:
            if right[0] >= 0xC0 and len(left) >= 3:
                pairs[left[-1], right[0]] = min(pairs[left[-1], right[0]], _UNSURE)
                after = _number(right[:3]) + _THREE_BYTES if len(right) >= 3 else right[0]
                keys.append((_number(left[-3:]), after))
            else:
                pairs[left[-1], right[0]] = _CROSSED
        slots = _slots(*map(tf.constant, np.array(keys, np.int32).reshape(-1, 2).T))
        self._of_pair = Stored(pairs.ravel())
        self._is_crossed = Stored(scatter(slots, True, 1 << _FILTER_BITS))

    def __call__(self, data: tf.Tensor) -> tf.Tensor:
        """For each byte, whether the word may be cut before it."""
        verdicts = self._verdicts(data)
        is_safe, is_unsure = (tf.equal(verdicts, verdict) for verdict in (_SAFE, _UNSURE))
        return tf.cond(
            tf.reduce_any(is_unsure),
            lambda: is_safe | self._by_filter(data, positions(is_unsure)),
            lambda: is_safe,
        )

    def _by_filter(self, data: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        padded = tf.concat([tf.zeros([3], tf.uint8), data], 0)
        around = four_bytes(padded, tf.stack([at, at + 3]))
        left, right = tf.unstack(tf.bitwise.bitwise_and(around, _THREE_BYTES - 1))
        whole, lead = (
            take(self._is_crossed, _slots(left, key))
            for key in (right + _THREE_BYTES, tf.bitwise.bitwise_and(right, 0xFF))
        )
        return scatter(at, ~(whole | lead), tf.size(data))

    def by_pairs(self, data: tf.Tensor) -> tf.Tensor:
        """Those of the places that two bytes show to be safe."""
        return tf.equal(self._verdicts(data), _SAFE)

    def _verdicts(self, data: tf.Tensor) -> tf.Tensor:
        codes = tf.cast(data, tf.int32)
        return take(self._of_pair, previous(codes, 0) * 256 + codes)


def _number(three: bytes) -> int:
    return int.from_bytes(three, "little")


def _slots(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """A multiplicative hash. Unsigned products wrap."""
    left, right = (tf.bitcast(keys, tf.uint32) for keys in (left, right))
    mixed = tf.bitwise.bitwise_xor(left * 0x9E3779B1, right * 0x85EBCA77)
    return tf.bitcast(tf.bitwise.right_shift(mixed, 32 - _FILTER_BITS), tf.int32)
