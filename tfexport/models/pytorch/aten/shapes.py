"""Lowers the ops that make tensors, or that reshape, cut and join them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfexport.models.pytorch.aten.registry import (
    Call,
    Size,
    as_dtype,
    lowers,
    permuted,
    size_of,
    sizes_of,
    swapped,
    vector,
)

# PyTorch writes this for the open end of a slice.
_OPEN_END = 2**63 - 1


@lowers("sym_size.int")
def size(call: Call, tensor: tf.Tensor, axis: int) -> Size:
    return size_of(tensor, axis)


@lowers("sym_numel", "numel")
def count(call: Call, tensor: tf.Tensor) -> tf.Tensor:
    return tf.size(tensor, tf.int64)


@lowers("operator.getitem")
def item_of(call: Call, results: Sequence[tf.Tensor], index: int) -> tf.Tensor:
    return results[index]


def _shared_vector(call: Call, sizes: Sequence[Size]) -> tf.Tensor:
    """Returns `vector(sizes)`, which every layer would otherwise build again."""
    key = tuple(x.ref() if tf.is_tensor(x) else x for x in sizes)
    return call.once(key, lambda: vector(sizes))


@lowers("view", "reshape", "_unsafe_view")
def reshape(call: Call, tensor: tf.Tensor, sizes: Sequence[Size]) -> tf.Tensor:
    """Takes the sizes that are known from the result, since an empty tensor cannot tell a -1."""
    sizes = [
        given if known is None else known for given, known in zip(sizes, call.shape, strict=True)
    ]
    if call.shape.count(None) == 1 and 0 not in call.shape:
        sizes = [-1 if known is None else known for known in call.shape]
    return tf.reshape(tensor, _shared_vector(call, sizes))


@lowers("view_as", "reshape_as")
def reshape_as(call: Call, tensor: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, tf.shape(other))


@lowers("flatten.using_ints")
def flatten(call: Call, tensor: tf.Tensor, first: int, last: int) -> tf.Tensor:
    sizes = sizes_of(tensor) or [1]
    return reshape(
        call, tensor, [*sizes[: first % len(sizes)], -1, *sizes[last % len(sizes) + 1 :]]
    )


@lowers("unflatten.int")
def unflatten(call: Call, tensor: tf.Tensor, axis: int, parts: Sequence[Size]) -> tf.Tensor:
    sizes = sizes_of(tensor)
    axis %= len(sizes)
    return reshape(call, tensor, [*sizes[:axis], *parts, *sizes[axis + 1 :]])


@lowers("unsqueeze")
def unsqueeze(call: Call, tensor: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.expand_dims(tensor, axis)


@lowers("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(call: Call, tensor: tf.Tensor, axes: Any = None) -> tf.Tensor:
    """Drops only axes that are always 1. The rank cannot follow a size that varies."""
    if tensor.shape.rank == len(call.shape):
        return tensor
    axes = range(tensor.shape.rank) if axes is None else tf.nest.flatten(axes)
    return tf.squeeze(tensor, [axis for axis in axes if tensor.shape[axis] == 1])


@lowers("permute")
def permute(call: Call, tensor: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    return permuted(tensor, order)


@lowers("transpose.int", "t", "mT")
def transpose(call: Call, tensor: tf.Tensor, axis: int = -2, other_axis: int = -1) -> tf.Tensor:
    return swapped(tensor, axis, other_axis) if tensor.shape.rank > 1 else tensor


@lowers("expand", "broadcast_to")
def expand(call: Call, tensor: tf.Tensor, sizes: Sequence[Size], implicit: bool = False) -> Any:
    own_sizes = [1] * (len(sizes) - tensor.shape.rank) + tensor.shape.as_list()
    if tensor.shape.rank == len(sizes) and all(
        own != 1 or wanted == 1 for own, wanted in zip(own_sizes, call.shape, strict=True)
    ):
        is_varying = [
            own is None and tf.is_tensor(x) for own, x in zip(own_sizes, sizes, strict=True)
        ]
        if not any(is_varying):
            return tensor
    sizes = [
        size_of(tensor, axis - len(sizes)) if isinstance(wanted, int) and wanted < 0 else wanted
        for axis, wanted in enumerate(sizes)
    ]
    return tf.broadcast_to(tensor, _shared_vector(call, sizes))


@lowers("expand_as")
def expand_as(call: Call, tensor: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tensor, tf.shape(other))


@lowers("copy")
def copy(call: Call, target: tf.Tensor, source: Any) -> tf.Tensor:
    return expand_as(call, as_dtype(source, call.dtype), target)


@lowers("repeat")
def repeat(call: Call, tensor: tf.Tensor, times: Sequence[Size]) -> tf.Tensor:
    new_axes = (None,) * (len(times) - tensor.shape.rank)
    return tf.tile(tensor[new_axes] if new_axes else tensor, vector(times))


@lowers("cat", "concat", "concatenate")
def concatenate(call: Call, tensors: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
    # PyTorch lets an empty vector join tensors of any rank, and a new cache is such a vector.
    kept = [tensor for tensor in tensors if tensor.shape.rank == len(call.shape)]
    return tf.concat([as_dtype(tensor, call.dtype) for tensor in kept], axis)


@lowers("stack")
def stack(call: Call, tensors: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
    return tf.stack([as_dtype(tensor, call.dtype) for tensor in tensors], axis)


def _strided_slice(
    call: Call, tensor: tf.Tensor, axis: int, bounds: Sequence[Size], drops_axis: bool = False
) -> tf.Tensor:
    """Cuts one axis by `bounds`, which are a start, an end and a step."""
    axis %= tensor.shape.rank
    begin, end, strides = (
        _shared_vector(call, [filler] * axis + [bound])
        for filler, bound in zip((0, 0, 1), bounds, strict=True)
    )
    whole_axes = 2**axis - 1
    return tf.raw_ops.StridedSlice(
        input=tensor,
        begin=begin,
        end=end,
        strides=strides,
        begin_mask=whole_axes,
        end_mask=whole_axes,
        shrink_axis_mask=2**axis if drops_axis else 0,
    )


@lowers("slice.Tensor")
def slice_axis(
    call: Call, tensor: tf.Tensor, axis: int, start: Size, end: Size, step: Size = 1
) -> tf.Tensor:
    bounds = [0 if start is None else start, _OPEN_END if end is None else end, step]
    if not any(map(tf.is_tensor, bounds)) and bounds == [0, _OPEN_END, 1]:
        return tensor
    return _strided_slice(call, tensor, axis, bounds)


@lowers("select.int")
def select(call: Call, tensor: tf.Tensor, axis: int, index: Size) -> tf.Tensor:
    return _strided_slice(call, tensor, axis, [index, index + 1, 1], drops_axis=True)


@lowers("split_with_sizes")
def split_with_sizes(call: Call, tensor: tf.Tensor, sizes: Sequence[Size], axis: int) -> Any:
    return tf.split(tensor, vector(sizes), axis, num=len(sizes))


@lowers("split.Tensor")
def split(call: Call, tensor: tf.Tensor, part_size: Size, axis: int) -> Any:
    total = tensor.shape[axis]
    if total is None or tf.is_tensor(part_size):
        raise ValueError("it splits a tensor into a number of parts that varies")
    sizes = [min(part_size, total - start) for start in range(0, total, part_size)]
    return split_with_sizes(call, tensor, sizes, axis)


@lowers("chunk")
def chunk(call: Call, tensor: tf.Tensor, parts: int, axis: int) -> Any:
    if tensor.shape[axis] is None:
        return tf.split(tensor, parts, axis)
    return split(call, tensor, -(-tensor.shape[axis] // parts), axis)


@lowers("unbind.int")
def unbind(call: Call, tensor: tf.Tensor, axis: int) -> Any:
    return tf.unstack(tensor, axis=axis)


@lowers("flip")
def flip(call: Call, tensor: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    return tf.reverse(tensor, axes)


@lowers("constant_pad_nd")
def pad(call: Call, tensor: tf.Tensor, amounts: Sequence[Size], value: Any) -> tf.Tensor:
    """Pads by `amounts`, which are pairs from the last axis back. A negative amount cuts."""
    pairs = tf.reshape(vector([*amounts, *[0] * (2 * tensor.shape.rank - len(amounts))]), [-1, 2])
    pairs = pairs[::-1]
    padded = tf.pad(tensor, tf.maximum(pairs, 0), constant_values=as_dtype(value, call.dtype))
    if all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return padded
    cut = tf.maximum(-pairs, 0)
    return tf.slice(padded, cut[:, 0], tf.shape(padded, tf.int64) - tf.reduce_sum(cut, 1))


@lowers("full")
def full(call: Call, sizes: Sequence[Size], value: Any) -> tf.Tensor:
    return tf.fill(_shared_vector(call, sizes), as_dtype(value, call.dtype))


@lowers("full_like", "fill.Scalar", "fill.Tensor")
def full_like(call: Call, like: tf.Tensor, value: Any) -> tf.Tensor:
    return tf.fill(tf.shape(like), as_dtype(value, call.dtype))


lowers("zeros", "empty.memory_format")(lambda call, sizes: full(call, sizes, 0))
lowers("empty_strided", "empty_permuted")(lambda call, sizes, order: full(call, sizes, 0))
lowers("ones")(lambda call, sizes: full(call, sizes, 1))
lowers("new_zeros", "new_empty")(lambda call, like, sizes: full(call, sizes, 0))
lowers("new_ones")(lambda call, like, sizes: full(call, sizes, 1))
lowers("new_full")(lambda call, like, sizes, value: full(call, sizes, value))
lowers("zeros_like", "empty_like")(lambda call, like: full_like(call, like, 0))
lowers("ones_like")(lambda call, like: full_like(call, like, 1))


@lowers("arange", "arange.start", "arange.start_step")
def arange(call: Call, *bounds: Any) -> tf.Tensor:
    # TensorFlow adds a float step up, and rounds each time. PyTorch multiplies in float64.
    dtype = tf.float64 if call.dtype.is_floating else tf.int64
    return tf.range(*(as_dtype(bound, dtype) for bound in bounds))


def _diagonal_offsets(tensor: tf.Tensor) -> tf.Tensor:
    """Returns each entry's column less its row, `[rows, columns]`, for the last two axes."""
    rows, columns = (tf.range(as_dtype(size_of(tensor, axis), tf.int64)) for axis in (-2, -1))
    return columns - rows[:, None]


@lowers("tril")
def lower_triangle(call: Call, tensor: tf.Tensor, diagonal: Size) -> tf.Tensor:
    return tf.where(_diagonal_offsets(tensor) <= diagonal, tensor, as_dtype(0, call.dtype))


@lowers("triu")
def upper_triangle(call: Call, tensor: tf.Tensor, diagonal: Size) -> tf.Tensor:
    return tf.where(_diagonal_offsets(tensor) >= diagonal, tensor, as_dtype(0, call.dtype))
