"""Implements the small pieces that every model is made of, in stock ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfexport.models.tuned.weights import Linear, Norm

# This is added to the attention score of a token that must not be seen.
MASKED = -1e30
# Matmul works on this many rows at a time, and takes longer over 2 to 7 rows than over 8.
_MATMUL_ROWS = 8
# A kernel is cut into the first of these numbers of parts that divides it. Eight threads are about
# as many as memory can feed.
_KERNEL_PARTS = (*range(8, 33), 4, 2, 1)
# These are the published constants of GELU's two approximations.
_GELU_TANH_CUBIC = 0.044715
_QUICK_GELU_SLOPE = 1.702


def loop(condition: Callable[..., tf.Tensor], body: Callable[..., Any], *state: Any) -> Any:
    """Runs a `tf.while_loop` whose tensors may change size, and returns its last state.

    It runs one iteration at a time, which keeps updates in place.
    """
    state = tf.nest.map_structure(tf.convert_to_tensor, state)
    shapes = tf.nest.map_structure(lambda tensor: tf.TensorShape([None] * tensor.shape.rank), state)
    return tf.while_loop(condition, body, state, shapes, parallel_iterations=1)


def pad_rows_to_multiple(matrix: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Adds rows of zeros to `matrix` `[rows, columns]`, up to a number that matmul is fast at.

    A single row is not padded.
    """
    return tf.pad(matrix, [[0, tf.where(rows > 1, -rows % _MATMUL_ROWS, 0)], [0, 0]])


def in_parts(kernel: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Reshapes `kernel` `[..., outputs, inputs]` to `[..., parts, outputs / parts, inputs]`.

    A single row is multiplied a quarter faster by a batch of parts, which the threads share. For
    more `rows`, there is one part.
    """
    *layers, outputs, inputs = kernel.shape
    parts = next(n for n in _KERNEL_PARTS if outputs % n == 0)
    return tf.reshape(kernel, [*layers, tf.where(rows > 1, 1, parts), -1, inputs])


def kernel_matmul(kernel: tf.Tensor, inputs: tf.Tensor, transpose: bool = True) -> tf.Tensor:
    """Multiplies `kernel` `[..., outputs, features]` by `inputs` `[rows, features]`.

    Returns `[..., outputs, rows]`. Without `transpose`, `inputs` is `[features, rows]`. The product
    is worked out in the kernel's type. All else stays in float32.
    """
    # With the weights on the right, TensorFlow's op is up to ten times slower.
    product = tf.matmul(kernel, tf.cast(inputs, kernel.dtype), transpose_b=transpose)
    return tf.cast(product, tf.float32)


def transposed(tensor: tf.Tensor, order: Sequence[int] = (1, 0)) -> tf.Tensor:
    """Returns a float32 tensor with its axes in `order`, as `tf.transpose` does.

    It moves the values as integers, since oneDNN takes over floats, and wakes other threads for
    even the fewest.
    """
    return tf.bitcast(tf.transpose(tf.bitcast(tensor, tf.uint32), order), tf.float32)


def linear(inputs: tf.Tensor, layer: Linear) -> tf.Tensor:
    """Applies `layer` to `inputs` `[rows, features]`, and returns `[rows, outputs]`."""
    kernel = tf.convert_to_tensor(layer.kernel)
    rows = tf.shape(inputs)[0]
    product = kernel_matmul(in_parts(kernel, rows), inputs)
    outputs = transposed(tf.reshape(product, [kernel.shape[0], rows]))
    return outputs if layer.bias is None else outputs + layer.bias


def slicer(start: tf.Tensor, end: tf.Tensor | None = None) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function that takes `tensor[start]`, or `tensor[start:end]` if there is an `end`.

    All its calls share the bounds, so each takes one op and not four.
    """
    drops_axis = end is None
    begin = tf.convert_to_tensor([start])
    stop = tf.convert_to_tensor([start + 1 if drops_axis else end])
    strides = tf.convert_to_tensor([1])
    return lambda tensor: tf.raw_ops.StridedSlice(
        input=tensor, begin=begin, end=stop, strides=strides, shrink_axis_mask=int(drops_axis)
    )


def normalize(hidden: tf.Tensor, norm: Norm | None, axis: int | None = None) -> tf.Tensor:
    """Applies LayerNorm or RMSNorm to `hidden` `[..., features]`, if there is a `norm`.

    If the features are on another `axis`, the norm's weights must broadcast along that.
    """
    if norm is None:
        return hidden
    axis = hidden.shape.rank - 1 if axis is None else axis
    if norm.kind == "layer":
        hidden -= tf.reduce_mean(hidden, axis, keepdims=True)
    hidden *= tf.math.rsqrt(tf.reduce_mean(tf.square(hidden), axis, keepdims=True) + norm.epsilon)
    hidden *= norm.scale
    return hidden if norm.bias is None else hidden + norm.bias


def softcap(values: tf.Tensor, cap: float | None) -> tf.Tensor:
    """Squeezes `values` of any shape smoothly to within `cap` of 0, if there is a `cap`."""
    return tf.tanh(values / cap) * cap if cap else values


def scaled(values: tf.Tensor, factor: float) -> tf.Tensor:
    """Multiplies `values` of any shape by `factor`, with no op if that is 1."""
    return values if factor == 1 else values * factor


def _gelu_tanh(x: tf.Tensor) -> tf.Tensor:
    """Applies GELU's tanh approximation to each value, by (1 + tanh(z)) / 2 = sigmoid(2z)."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * tf.sigmoid(x * (slope + slope * _GELU_TANH_CUBIC * tf.square(x)))


ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "linear": lambda x: x,
    "tanh": tf.tanh,
    "relu": tf.nn.relu,
    "silu": lambda x: x * tf.sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))),
    "gelu-tanh": _gelu_tanh,
    "quick-gelu": lambda x: x * tf.sigmoid(_QUICK_GELU_SLOPE * x),
}
