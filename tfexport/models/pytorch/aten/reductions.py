"""Lowers the ops that sum, rank or count along some axes of a tensor of any shape."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfexport.models.pytorch.aten.registry import Call, Size, as_dtype, lowers, size_of, swapped


def _axes(axes: Any) -> list[int] | None:
    """Returns the axes as TensorFlow takes them. To PyTorch, an empty list means all."""
    return None if axes in (None, []) else tf.nest.flatten(axes)


def _reducing(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def reduce(call: Call, tensor: tf.Tensor, axes: Any = None, keepdim: bool = False) -> tf.Tensor:
        return function(as_dtype(tensor, call.dtype), _axes(axes), keepdim)

    return reduce


lowers("sum", "sum.dim_IntList")(_reducing(tf.reduce_sum))
lowers("mean", "mean.dim")(_reducing(tf.reduce_mean))
lowers("prod", "prod.dim_int")(_reducing(tf.reduce_prod))
lowers("max", "amax")(_reducing(tf.reduce_max))
lowers("min", "amin")(_reducing(tf.reduce_min))
lowers("any", "any.dim", "any.dims")(_reducing(tf.reduce_any))
lowers("all", "all.dim", "all.dims")(_reducing(tf.reduce_all))
lowers("logsumexp")(_reducing(tf.reduce_logsumexp))


def _finding(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def find(call: Call, tensor: tf.Tensor, axis: int | None, keepdim: bool) -> tf.Tensor:
        if axis is None:
            return function(tf.reshape(tensor, [-1]))
        index = function(tensor, axis)
        return tf.expand_dims(index, axis) if keepdim else index

    return find


argmax = lowers("argmax")(_finding(tf.argmax))
argmin = lowers("argmin")(_finding(tf.argmin))


@lowers("max.dim")
def max_and_index(call: Call, tensor: tf.Tensor, axis: int, keepdim: bool) -> Any:
    return tf.reduce_max(tensor, axis, keepdim), argmax(call, tensor, axis, keepdim)


@lowers("min.dim")
def min_and_index(call: Call, tensor: tf.Tensor, axis: int, keepdim: bool) -> Any:
    return tf.reduce_min(tensor, axis, keepdim), argmin(call, tensor, axis, keepdim)


@lowers("var.correction")
def variance(call: Call, tensor: tf.Tensor, axes: Any, correction: Any, keepdim: bool) -> Any:
    centred = tensor - tf.reduce_mean(tensor, _axes(axes), keepdims=True)
    count = tf.reduce_sum(tf.ones_like(tensor), _axes(axes), keepdim)
    count -= 1 if correction is None else correction
    return tf.reduce_sum(tf.square(centred), _axes(axes), keepdim) / count


@lowers("linalg_vector_norm")
def vector_norm(call: Call, tensor: tf.Tensor, order: float, axes: Any, keepdim: bool) -> Any:
    if order == 2:
        return tf.sqrt(tf.reduce_sum(tf.square(tensor), _axes(axes), keepdim))
    return tf.reduce_sum(tf.abs(tensor) ** order, _axes(axes), keepdim) ** (1 / order)


@lowers("cumsum")
def cumulative_sum(call: Call, tensor: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.cumsum(as_dtype(tensor, call.dtype), axis)


@lowers("cumprod")
def cumulative_product(call: Call, tensor: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.math.cumprod(as_dtype(tensor, call.dtype), axis)


@lowers("topk")
def top_k(call: Call, tensor: tf.Tensor, k: Size, axis: int, largest: bool, *_: Any) -> Any:
    """Returns the values and their indices. Of equal values, the first comes first."""
    tensor = swapped(tensor, axis, -1)
    if tensor.dtype == tf.bool:
        tensor = tf.cast(tensor, tf.int32)
    values, indices = tf.math.top_k(tensor if largest else -tensor, as_dtype(k, tf.int32))
    return swapped(values if largest else -values, axis, -1), swapped(indices, axis, -1)


@lowers("sort", "sort.stable")
def sort(call: Call, tensor: tf.Tensor, dim: int, descending: bool, stable: bool = True) -> Any:
    return top_k(call, tensor, size_of(tensor, dim), dim, descending)


@lowers("histc")
def histogram(call: Call, tensor: tf.Tensor, bins: int, lowest: float, highest: float) -> Any:
    values = tf.cast(tf.reshape(tensor, [-1]), tf.float64)
    is_inside = (values >= lowest) & (values <= highest)
    bin_index = tf.cast((values - lowest) * bins / ((highest - lowest) or 1), tf.int32)
    bin_index = tf.where(is_inside, tf.minimum(bin_index, bins - 1), -1)
    return tf.math.unsorted_segment_sum(tf.ones_like(values), bin_index, bins)
