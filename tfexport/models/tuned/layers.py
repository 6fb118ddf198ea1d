"""The small pieces that every model is made of, in stock ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfexport.models.tuned.weights import Linear, Norm

# Added to the attention score of a token that must not be seen.
MASKED = -1e30


def loop(condition: Callable[..., tf.Tensor], body: Callable[..., Any], *state: Any) -> Any:
    """`tf.while_loop` whose tensors may change size. One turn at a time keeps updates in place."""
    state = tf.nest.map_structure(tf.convert_to_tensor, state)
    shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state)
    return tf.while_loop(condition, body, state, shapes, parallel_iterations=1)


def row_padding(rows: tf.Tensor) -> tf.Tensor:
    """Matmul works on 8 rows at a time, and takes longer over 2 to 7 rows than over 8."""
    return tf.convert_to_tensor([[0, tf.where(rows > 1, -rows % 8, 0)], [0, 0]])


def pad_rows_to_multiple(x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.pad(x, row_padding(rows))


def product(kernel: tf.Tensor, x: tf.Tensor, transpose: bool = True) -> tf.Tensor:
    """`[outputs, rows]`, worked out in the kernel's type. All else stays in float32."""
    # With the weights on the right, TensorFlow's kernel is up to ten times slower.
    return tf.cast(tf.matmul(kernel, tf.cast(x, kernel.dtype), transpose_b=transpose), tf.float32)


def transposed(x: tf.Tensor, order: Sequence[int] = (1, 0)) -> tf.Tensor:
    """As integers, since oneDNN takes over floats and wakes other threads for the fewest."""
    return tf.bitcast(tf.transpose(tf.bitcast(x, tf.uint32), order), tf.float32)


def linear(x: tf.Tensor, layer: Linear) -> tf.Tensor:
    y = transposed(product(layer.kernel, x))
    return y if layer.bias is None else y + layer.bias


def slicer(start: tf.Tensor, end: tf.Tensor | None = None) -> Callable[[tf.Tensor], tf.Tensor]:
    """Takes `x[start]` or `x[start:end]` of many tensors in one op each, and not four."""
    bounds = {"begin": [start], "end": [start + 1 if end is None else end], "strides": [1]}
    shared = {name: tf.convert_to_tensor(bound) for name, bound in bounds.items()}
    return lambda x: tf.raw_ops.StridedSlice(input=x, shrink_axis_mask=int(end is None), **shared)


def normalize(x: tf.Tensor, norm: Norm | None) -> tf.Tensor:
    if norm is None:
        return x
    if norm.kind == "layer":
        x -= tf.reduce_mean(x, x.shape.rank - 1, keepdims=True)
    x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), x.shape.rank - 1, keepdims=True) + norm.epsilon)
    return x * norm.scale if norm.bias is None else x * norm.scale + norm.bias


def softcap(x: tf.Tensor, cap: float | None) -> tf.Tensor:
    return tf.tanh(x / cap) * cap if cap else x


def scaled(x: tf.Tensor, factor: float) -> tf.Tensor:
    return x if factor == 1 else x * factor


def _gelu_tanh(x: tf.Tensor) -> tf.Tensor:
    # (1 + tanh(z)) / 2 = sigmoid(2z).
    slope = 2 * math.sqrt(2 / math.pi)
    return x * tf.sigmoid(x * (slope + slope * 0.044715 * tf.square(x)))


ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "linear": lambda x: x,
    "tanh": tf.tanh,
    "relu": tf.nn.relu,
    "silu": lambda x: x * tf.sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))),
    "gelu-tanh": _gelu_tanh,
    "quick-gelu": lambda x: x * tf.sigmoid(1.702 * x),
}
