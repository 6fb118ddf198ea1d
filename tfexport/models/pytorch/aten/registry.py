"""Holds the table of lowerings, and the helpers that they share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tfexport.models.tuned.layers import transposed

Function = TypeVar("Function", bound=Callable[..., Any])
# A size is an int if it is known at export, and else an int64 scalar.
Size = Any

LOWERINGS: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    """Holds what a lowering knows besides the op's arguments."""

    # The type of the result. An op with several results has float32 and no axes here.
    dtype: tf.DType
    shape: tuple[int | None, ...]
    # Whether a pass may have so many tokens that attention must take its queries in chunks.
    has_long_rows: bool
    # Values that several nodes of one run work out alike, such as a mask as a bias.
    shared: dict[object, Any]

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Returns `make()`, which runs only for the first node that has this key."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]


def lowers(*ops: str) -> Callable[[Function], Function]:
    """Registers a function as the lowering of these ops."""

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def as_dtype(value: Any, dtype: tf.DType) -> tf.Tensor:
    """Returns a tensor of any shape, or a Python number, as a tensor of `dtype`."""
    if tf.is_tensor(value):
        return tf.cast(value, dtype)
    return tf.constant(np.array(value).astype(dtype.as_numpy_dtype))


def vector(sizes: Sequence[Size]) -> tf.Tensor:
    """Returns sizes as an int64 tensor, `[len(sizes)]`."""
    if any(map(tf.is_tensor, sizes)):
        return tf.stack([as_dtype(size, tf.int64) for size in sizes])
    return tf.constant(sizes, tf.int64)


def size_of(tensor: tf.Tensor, axis: int) -> Size:
    """Returns the size of one axis."""
    known = tensor.shape[axis]
    return tf.shape(tensor, tf.int64)[axis] if known is None else known


def sizes_of(tensor: tf.Tensor) -> list[Size]:
    """Returns the size of each axis."""
    return [size_of(tensor, axis) for axis in range(tensor.shape.rank)]


def permuted(tensor: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    """Returns `tensor` with its axes in `order`."""
    order = [axis % len(order) for axis in order]
    if order == sorted(order):
        return tensor
    return transposed(tensor, order) if tensor.dtype == tf.float32 else tf.transpose(tensor, order)


def swapped(tensor: tf.Tensor, axis: int, other_axis: int) -> tf.Tensor:
    """Returns `tensor` with two of its axes exchanged."""
    order = list(range(tensor.shape.rank))
    if order:
        order[axis], order[other_axis] = order[other_axis], order[axis]
    return permuted(tensor, order)
