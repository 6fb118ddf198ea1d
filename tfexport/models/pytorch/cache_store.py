"""Keeps the caches of a traced decoder's rows between scheduler rounds, with no padding.

A model's cache is many tensors with a batch axis. The store has just three matrices, in which any
rows can be found and batched again: an entry for each past token, one for each source token, and
one for each row, which holds the states of recurrent layers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.models.pytorch.aten.registry import permuted
from tfexport.models.pytorch.lowered_model import Cache
from tfexport.models.pytorch.program import CacheTensor
from tfexport.ops.ragged import spans

_KINDS = ("past", "source", "rows")


class Extents(NamedTuple):
    """Holds a number for each row and each of the store's matrices. Each is `[rows]`."""

    past: tf.Tensor
    source: tf.Tensor
    rows: tf.Tensor


class Store(NamedTuple):
    """Holds the entries of some rows, one row after another. Each is `[entries, features]`."""

    past: tf.Tensor
    source: tf.Tensor
    rows: tf.Tensor


def entry_size(layout: Sequence[CacheTensor], kind: str) -> int:
    """Returns how many values the cache has for one entry of this kind."""
    return sum(math.prod(_features(tensor)) for tensor in layout if tensor.grows_with == kind)


def empty_store(layout: Sequence[CacheTensor]) -> Store:
    """Returns a store with no row. Its first entries are zeros, which padding is read from."""
    return Store(*(tf.zeros([1, entry_size(layout, kind)]) for kind in _KINDS))


def joined(first: Store, second: Store) -> Store:
    return Store(*(tf.concat(pair, 0) for pair in zip(first, second, strict=True)))


def starts_of(sizes: Extents) -> Extents:
    """Returns where the entries of each row start, from how many each row has."""
    return Extents(*(tf.cumsum(size, exclusive=True) + 1 for size in sizes))


def taken(store: Store, starts: Extents, sizes: Extents) -> Store:
    """Returns just the entries of some rows, to be joined to another store."""
    parts = zip(store, starts, sizes, strict=True)
    return Store(*(tf.gather(matrix, spans(start, start + size)) for matrix, start, size in parts))


def past_mask(lengths: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """Returns the mask `[rows, width]` of rows with these `lengths`, padded on the left."""
    return tf.range(width) >= width - lengths[:, None]


def read_cache(
    layout: Sequence[CacheTensor], store: Store, starts: Extents, masks: Extents
) -> Cache:
    """Returns the cache of a batch. Each of `masks` is `[rows, entries]`, and false for zeros."""
    tensors: dict[int, tf.Tensor] = {}
    for kind, matrix, start, mask in zip(_KINDS, store, starts, masks, strict=True):
        members = {i: tensor for i, tensor in enumerate(layout) if tensor.grows_with == kind}
        if not members:
            continue
        offsets = tf.cumsum(tf.cast(mask, tf.int32), 1, exclusive=True)
        entries = tf.gather(matrix, tf.where(mask, start[:, None] + offsets, 0))
        leading = tf.shape(mask)[: 1 if kind == "rows" else 2]
        parts = tf.split(entries, [math.prod(_features(x)) for x in members.values()], 2)
        for (index, tensor), part in zip(members.items(), parts, strict=True):
            part = tf.reshape(
                part, tf.concat([leading, tf.constant(_features(tensor), tf.int32)], 0)
            )
            part = tf.ensure_shape(part, [None] * len(tensor.axes))
            part = permuted(part, np.argsort(_stored_order(tensor)).tolist())
            tensors[index] = tf.cast(part, tensor.dtype)
    return tuple(tensors[index] for index in range(len(layout)))


def stored(layout: Sequence[CacheTensor], cache: Cache, masks: Extents) -> Store:
    """Reverses `read_cache`. An id is exact as a float32."""
    matrices = []
    for kind, mask in zip(_KINDS, masks, strict=True):
        parts = [tf.zeros([tf.size(mask), 0])]
        for tensor, values in zip(layout, cache, strict=True):
            if tensor.grows_with == kind:
                values = permuted(tf.cast(values, tf.float32), _stored_order(tensor))
                parts.append(tf.reshape(values, [tf.size(mask), math.prod(_features(tensor))]))
        matrices.append(tf.gather(tf.concat(parts, 1), tf.where(tf.reshape(mask, [-1]))[:, 0]))
    return Store(*matrices)


def _features(tensor: CacheTensor) -> list[int]:
    return [axis for axis in tensor.axes if isinstance(axis, int)]


def _stored_order(tensor: CacheTensor) -> list[int]:
    """Returns the order of axes that has the rows first, and then any tokens."""
    axes = tensor.axes
    return sorted(range(len(axes)), key=lambda i: (axes[i] != "rows", isinstance(axes[i], int)))
