"""Lowers the ops that read or write a tensor's entries by their indices."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.models.pytorch.aten.registry import (
    Call,
    Size,
    as_dtype,
    lowers,
    permuted,
    size_of,
    swapped,
    vector,
)
from tfexport.models.pytorch.aten.shapes import slice_axis

_Indices = Sequence[tf.Tensor | None]


def _from_start(index: tf.Tensor, size: Size) -> tf.Tensor:
    """Returns `index`, of any shape, with its negative values counted from the end."""
    index = tf.cast(index, tf.int64)
    return tf.where(index < 0, index + size, index)


def _range(size: Size) -> tf.Tensor:
    return tf.range(as_dtype(size, tf.int64))


@lowers("embedding")
def embedding(call: Call, table: tf.Tensor, ids: tf.Tensor, *_: Any) -> tf.Tensor:
    return tf.gather(table, ids)


@lowers("index_select")
def index_select(call: Call, tensor: tf.Tensor, axis: int, index: tf.Tensor) -> tf.Tensor:
    return tf.gather(tensor, tf.reshape(index, [-1]), axis=axis)


@lowers("nonzero")
def nonzero(call: Call, tensor: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.cast(tensor, tf.bool))


def _cut_to(tensor: tf.Tensor, like: tf.Tensor, whole_last_axis: bool = False) -> tf.Tensor:
    """Returns the corner of `tensor` that has the shape of `like`."""
    sizes = tf.shape(like)
    if whole_last_axis:
        sizes = tf.concat([sizes[:-1], [-1]], 0)
    rank = like.shape.rank
    return tf.ensure_shape(tf.slice(tensor, [0] * rank, sizes), [None] * rank)


@lowers("gather")
def gather(call: Call, tensor: tf.Tensor, axis: int, index: tf.Tensor, **_: Any) -> tf.Tensor:
    index = swapped(index, axis, -1)
    tensor = _cut_to(swapped(tensor, axis, -1), index, whole_last_axis=True)
    last = index.shape.rank - 1
    return swapped(tf.gather(tensor, index, axis=last, batch_dims=last), axis, -1)


def _scattered(
    tensor: tf.Tensor, axis: int, index: tf.Tensor, values: Any, write: Any
) -> tf.Tensor:
    """Writes each of `values` to its own place, but with `index` as its place along `axis`."""
    values = as_dtype(values, tensor.dtype)
    values = _cut_to(values, index) if values.shape.rank else tf.fill(tf.shape(index), values)
    axes = range(index.shape.rank)
    places = tf.meshgrid(*(_range(size_of(index, x)) for x in axes), indexing="ij")
    places[axis] = tf.cast(index, tf.int64)
    return write(tensor, tf.stack(places, -1), values)


@lowers("scatter.src", "scatter.value")
def scatter(call: Call, tensor: tf.Tensor, axis: int, index: tf.Tensor, values: Any) -> tf.Tensor:
    return _scattered(tensor, axis, index, values, tf.tensor_scatter_nd_update)


@lowers("scatter_add")
def scatter_add(call: Call, tensor: tf.Tensor, axis: int, index: tf.Tensor, values: Any) -> Any:
    return _scattered(tensor, axis, index, values, tf.tensor_scatter_nd_add)


class _Selection(NamedTuple):
    """Holds NumPy's advanced indexing in the form that `gather_nd` takes."""

    # The order that moves the indexed axes of the tensor to the front.
    order: list[int]
    # The places along those axes, `[..., indexed axes]`.
    places: tf.Tensor
    # The order that moves the axes of what `gather_nd` gives to where NumPy has them.
    result_order: list[int]


def _selection(tensor: tf.Tensor, indices: _Indices) -> _Selection:
    by_axis: dict[int, tf.Tensor] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype == tf.bool:
            by_axis.update(enumerate(tf.unstack(tf.where(index), index.shape.rank, 1), axis))
            axis += index.shape.rank
            continue
        if index is not None:
            by_axis[axis] = _from_start(index, size_of(tensor, axis))
        axis += 1
    indexed = list(by_axis)
    others = [axis for axis in range(tensor.shape.rank) if axis not in by_axis]
    columns = list(by_axis.values())
    if len(columns) > 1:
        zeros = reduce(tf.add, map(tf.zeros_like, columns))
        columns = [column + zeros for column in columns]
    index_rank = columns[0].shape.rank
    result_order = list(range(index_rank + len(others)))
    if indexed[-1] - indexed[0] < len(indexed):
        # Where the indexed axes are neighbours, the result has the indices' axes in their place.
        end = index_rank + indexed[0]
        result_order[:end] = [*range(index_rank, end), *range(index_rank)]
    return _Selection(indexed + others, tf.stack(columns, -1), result_order)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, tensor: tf.Tensor, indices: _Indices) -> tf.Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype != tf.bool:
        ((axis, only),) = given
        return tf.gather(tensor, _from_start(only, size_of(tensor, axis)), axis=axis)
    order, places, result_order = _selection(tensor, indices)
    return permuted(tf.gather_nd(permuted(tensor, order), places), result_order)


@lowers("index_put")
def index_put(
    call: Call, tensor: tf.Tensor, indices: _Indices, values: Any, accumulates: bool = False
) -> tf.Tensor:
    order, places, result_order = _selection(tensor, indices)
    tensor = permuted(tensor, order)
    sizes = tf.concat([tf.shape(places)[:-1], tf.shape(tensor)[places.shape[-1] :]], 0)
    values = as_dtype(values, tensor.dtype)
    # PyTorch lets the values have more leading axes of size 1 than their target has.
    while values.shape.rank > len(result_order):
        values = values[0]
    values = tf.broadcast_to(values, tf.gather(sizes, tf.constant(result_order, tf.int32)))
    values = permuted(values, np.argsort(result_order).tolist())
    write = tf.tensor_scatter_nd_add if accumulates else tf.tensor_scatter_nd_update
    # With an axis of their own, even scalar indices are a list of places.
    return permuted(write(tensor, places[None], values[None]), np.argsort(order).tolist())


@lowers("slice_scatter")
def slice_scatter(call: Call, tensor: tf.Tensor, values: tf.Tensor, axis: int, *bounds: Any) -> Any:
    places = slice_axis(call, _range(size_of(tensor, axis)), 0, *bounds)
    return index_put(call, tensor, [None] * (axis % tensor.shape.rank) + [places], values)


@lowers("select_scatter")
def select_scatter(call: Call, tensor: tf.Tensor, values: tf.Tensor, axis: int, at: Size) -> Any:
    axis %= tensor.shape.rank
    return index_put(call, tensor, [None] * axis + [vector([at])], tf.expand_dims(values, axis))


@lowers("unfold")
def unfold(call: Call, tensor: tf.Tensor, axis: int, size: Size, step: Size) -> tf.Tensor:
    """Returns sliding windows along `axis`, with each window's entries on a new last axis."""
    axis %= tensor.shape.rank
    starts = tf.range(*tf.unstack(vector([0, size_of(tensor, axis) - size + 1, step])))
    windows = tf.gather(tensor, starts[:, None] + _range(size), axis=axis)
    return permuted(windows, [x for x in range(len(call.shape)) if x != axis + 1] + [axis + 1])


@lowers("repeat_interleave.self_int")
def repeat_each(call: Call, tensor: tf.Tensor, times: Size, axis: int | None, **_: Any) -> Any:
    if axis is None:
        tensor, axis = tf.reshape(tensor, [-1]), 0
    return tf.gather(tensor, _range(size_of(tensor, axis) * times) // times, axis=axis)
