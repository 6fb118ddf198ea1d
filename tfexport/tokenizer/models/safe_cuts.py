"""Finds places in a word that no BPE merge can cross, so that its parts encode on their own.

The first merge to cross a place has its left part end there, and its right part start there. So
a place is safe if no merge has such parts. Short parts repeat, and are mostly tokens themselves.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfexport.ops.ragged import four_bytes, positions, previous, scatter, take
from tfexport.ops.resources import StoredArray
from tfexport.tokenizer.models.merges import Merge

# The hash filter has 2 to the power of this many slots.
_FILTER_BITS = 19
# Three bytes, read as a number, are below this. A key adds it to differ from a key of one byte.
_THREE_BYTES = 1 << 24
# In UTF-8, a byte from this one up starts a character of several bytes.
_FIRST_LEAD_BYTE = 0xC0
# These are the verdicts that two bytes can give on the place between them.
_CROSSED, _UNSURE, _SAFE = range(3)


class SafeCuts:
    """This judges each place by its two bytes, and the unsure ones by a hash filter."""

    def __init__(self, merges: Sequence[Merge]) -> None:
        verdicts = np.full((256, 256), _SAFE, np.uint8)
        # Two bytes tell little between wide characters, so there a filter goes by three a side.
        # A collision only loses a cut.
        keys = []
        for left, right in merges:
            pair = left[-1], right[0]
            if right[0] >= _FIRST_LEAD_BYTE and len(left) >= 3:
                verdicts[pair] = min(verdicts[pair], _UNSURE)
                right_key = _as_number(right[:3]) + _THREE_BYTES if len(right) >= 3 else right[0]
                keys.append((_as_number(left[-3:]), right_key))
            else:
                verdicts[pair] = _CROSSED
        left_keys, right_keys = np.array(keys, np.int32).reshape(-1, 2).T
        slots = _slots(tf.constant(left_keys), tf.constant(right_keys))
        self._verdict_of_pair = StoredArray(verdicts.ravel())
        self._is_crossed = StoredArray(scatter(slots, True, 1 << _FILTER_BITS))

    def __call__(self, data: tf.Tensor) -> tf.Tensor:
        """Tells whether a word may be cut before each byte of `data`. Both are `[bytes]`."""
        verdicts = self._verdicts(data)
        is_safe = tf.equal(verdicts, _SAFE)
        is_unsure = tf.equal(verdicts, _UNSURE)
        return tf.cond(
            tf.reduce_any(is_unsure),
            lambda: is_safe | self._by_filter(data, positions(is_unsure)),
            lambda: is_safe,
        )

    def _by_filter(self, data: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """Returns a mask, `[bytes]`, of the `places`, `[places]`, that the filter shows safe."""
        padded = tf.concat([tf.zeros([3], tf.uint8), data], 0)
        around = four_bytes(padded, tf.stack([places, places + 3]))
        left, right = tf.unstack(tf.bitwise.bitwise_and(around, _THREE_BYTES - 1))
        crossed_by_three = take(self._is_crossed, _slots(left, right + _THREE_BYTES))
        crossed_by_lead = take(self._is_crossed, _slots(left, tf.bitwise.bitwise_and(right, 0xFF)))
        return scatter(places, ~(crossed_by_three | crossed_by_lead), tf.size(data))

    def by_pairs(self, data: tf.Tensor) -> tf.Tensor:
        """Tells whether two bytes alone show a cut before each byte to be safe, `[bytes]`."""
        return tf.equal(self._verdicts(data), _SAFE)

    def _verdicts(self, data: tf.Tensor) -> tf.Tensor:
        """Returns the verdict on the place before each byte of `data`. Both are `[bytes]`."""
        codes = tf.cast(data, tf.int32)
        return take(self._verdict_of_pair, previous(codes, 0) * 256 + codes)


def _as_number(three_bytes: bytes) -> int:
    return int.from_bytes(three_bytes, "little")


def _slots(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Returns the filter's slot for each pair of keys. All are `[keys]`."""
    # This is a multiplicative hash, for which products must wrap, as unsigned ones do.
    left, right = (tf.bitcast(keys, tf.uint32) for keys in (left, right))
    mixed = tf.bitwise.bitwise_xor(left * 0x9E3779B1, right * 0x85EBCA77)
    return tf.bitcast(tf.bitwise.right_shift(mixed, 32 - _FILTER_BITS), tf.int32)
