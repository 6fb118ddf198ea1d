"""Lowers the ops that make up a layer: products, norms, attention and convolutions."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfexport.models.pytorch.aten.registry import (
    Call,
    as_dtype,
    lowers,
    permuted,
    sizes_of,
    swapped,
    vector,
)
from tfexport.models.tuned import layers
from tfexport.models.tuned.attention import queries_at_once
from tfexport.models.tuned.weights import Linear

# In a long row, attention holds the scores of at most this many queries.
QUERY_CHUNK = 1024


def _leading_sizes(call: Call, tensor: tf.Tensor) -> tf.Tensor:
    """Returns the sizes of all axes but the last, `[rank - 1]`."""
    return call.once(("leading", tensor.ref()), lambda: tf.shape(tensor)[:-1])


@lowers("linear")
def linear(call: Call, inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    """Applies `kernel` `[outputs, features]` to `inputs` `[..., features]`."""
    if inputs.dtype != tf.float32:
        product = tf.tensordot(inputs, kernel, [[-1], [1]])
        return product if bias is None else product + bias
    matrix = call.once(("matrix", inputs.ref()), lambda: tf.reshape(inputs, [-1, inputs.shape[-1]]))
    outputs = layers.linear(matrix, Linear(kernel))
    if inputs.shape.rank != 2:
        outputs = tf.reshape(
            outputs, tf.concat([_leading_sizes(call, inputs), kernel.shape[:1]], 0)
        )
    return outputs if bias is None else outputs + bias


@lowers("grouped_linear")
def grouped_linear(call: Call, inputs: tf.Tensor, kernels: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Applies each expert's kernel, `[experts, outputs, features]`, to its own run of rows.

    `inputs` is `[rows, features]`, and `ends` `[experts]` says where each expert's rows end. Only
    the experts that have rows are read.
    """
    starts = tf.concat([[0], ends[:-1]], 0)
    experts = tf.cast(tf.where(ends > starts)[:, 0], tf.int32)

    def next_expert(index: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        expert = experts[index]
        rows = inputs[starts[expert] : ends[expert]]
        return index + 1, parts.write(index, layers.linear(rows, Linear(kernels[expert])))

    shape = [None, kernels.shape[1]]
    parts = tf.TensorArray(tf.float32, tf.size(experts), infer_shape=False, element_shape=shape)
    _, parts = tf.while_loop(lambda index, _: index < tf.size(experts), next_expert, (0, parts))
    outputs = parts.concat()
    return tf.pad(outputs, [[0, tf.shape(inputs)[0] - tf.shape(outputs)[0]], [0, 0]])


@lowers("matmul", "mm", "bmm", "mv", "dot")
def matmul(call: Call, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    if second.shape.rank == 1:
        return tf.reduce_sum(first * second, -1)
    if first.shape.rank == 1:
        return tf.matmul(first[None], second)[..., 0, :]
    return tf.matmul(first, second)


@lowers("addmm", "baddbmm")
def add_product(
    call: Call, bias: tf.Tensor, first: tf.Tensor, second: tf.Tensor, beta: float, alpha: float
) -> tf.Tensor:
    product = layers.scaled(tf.matmul(first, second), alpha)
    return product + layers.scaled(bias, beta) if beta else product


@lowers("einsum")
def einsum(call: Call, equation: str, operands: Sequence[tf.Tensor], **_: Any) -> tf.Tensor:
    return tf.einsum(equation.replace(" ", ""), *operands)


@lowers("linalg_solve_triangular")
def solve_triangular(
    call: Call, matrix: tf.Tensor, right: tf.Tensor, upper: bool, left: bool, unitriangular: bool
) -> tf.Tensor:
    if unitriangular:
        matrix = tf.linalg.set_diag(matrix, tf.ones_like(matrix[..., 0]))
    if left:
        return tf.linalg.triangular_solve(matrix, right, lower=not upper)
    solution = tf.linalg.triangular_solve(matrix, swapped(right, -1, -2), not upper, adjoint=True)
    return swapped(solution, -1, -2)


@lowers("_fft_c2c")
def fourier_transform(call: Call, tensor: tf.Tensor, axes: Any, scaling: int, forward: bool) -> Any:
    if scaling or not forward:
        raise ValueError("it has an inverse or a scaled Fourier transform")
    for axis in axes:
        tensor = swapped(tf.signal.fft(swapped(tensor, axis, -1)), axis, -1)
    return tensor


@lowers("softmax.int", "_softmax")
def softmax(call: Call, tensor: tf.Tensor, axis: int, *_: Any) -> tf.Tensor:
    return swapped(tf.nn.softmax(swapped(as_dtype(tensor, call.dtype), axis, -1)), axis, -1)


@lowers("log_softmax.int", "_log_softmax")
def log_softmax(call: Call, tensor: tf.Tensor, axis: int, *_: Any) -> tf.Tensor:
    return swapped(tf.nn.log_softmax(swapped(as_dtype(tensor, call.dtype), axis, -1)), axis, -1)


@lowers("rms_norm")
def rms_norm(call: Call, tensor: tf.Tensor, sizes: Any, scale: Any, epsilon: float | None) -> Any:
    if epsilon is None:
        epsilon = tf.experimental.numpy.finfo(tensor.dtype).eps
    mean_square = tf.reduce_mean(tf.square(tensor), list(range(-len(sizes), 0)), keepdims=True)
    tensor *= tf.math.rsqrt(mean_square + epsilon)
    return tensor if scale is None else tensor * scale


@lowers("layer_norm")
def layer_norm(
    call: Call, tensor: tf.Tensor, sizes: Any, scale: Any, bias: Any, epsilon: float, *_: Any
) -> tf.Tensor:
    tensor -= tf.reduce_mean(tensor, list(range(-len(sizes), 0)), keepdims=True)
    tensor = rms_norm(call, tensor, sizes, scale, epsilon)
    return tensor if bias is None else tensor + bias


@lowers("scaled_dot_product_attention")
def attention(
    call: Call,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    mask: tf.Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tf.Tensor:
    """Attends with `query` `[..., heads, queries, head_dim]` to `key` and `value`.

    Those may have fewer heads. `mask` broadcasts to `[..., heads, queries, keys]`.
    """
    if dropout:
        raise ValueError("it draws random numbers in inference")
    query *= query.shape[-1] ** -0.5 if scale is None else scale
    bias = None if mask is None else call.once(("bias", mask.ref()), lambda: _as_bias(mask))
    if is_causal:
        is_earlier = tf.range(tf.shape(key)[-2]) <= tf.range(tf.shape(query)[-2])[:, None]
        bias = _as_bias(is_earlier)
    if not call.has_long_rows:
        return _attend(query, key, value, bias)

    def next_chunk(output: tf.Tensor) -> tuple[tf.Tensor]:
        start = tf.shape(output)[-2]
        end = start + queries_at_once(QUERY_CHUNK, tf.shape(key)[-2])
        is_shared = bias is None or bias.shape[-2] == 1
        chunk_bias = bias if is_shared else bias[..., start:end, :]  # type: ignore[index]
        chunk = _attend(query[..., start:end, :], key, value, chunk_bias)
        return (tf.concat([output, chunk], -2),)

    empty = tf.zeros(vector([*sizes_of(query)[:-2], 0, value.shape[-1]]))
    return layers.loop(lambda x: tf.shape(x)[-2] < tf.shape(query)[-2], next_chunk, empty)[0]


def _as_bias(mask: tf.Tensor) -> tf.Tensor:
    """Returns what to add to the scores. It is finite, so that a row of padding gives no NaN."""
    if mask.dtype == tf.bool:
        return tf.where(mask, 0.0, layers.MASKED)
    return tf.maximum(mask, layers.MASKED)


def _attend(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, bias: Any) -> tf.Tensor:
    """Returns `[..., heads, queries, value_dim]`, for a `query` that has been scaled."""
    if query.shape[:-2][-1:].is_compatible_with(key.shape[:-2][-1:]):
        scores = tf.matmul(query, key, transpose_b=True)
        return tf.matmul(tf.nn.softmax(scores if bias is None else scores + bias), value)
    # The heads that share a key are taken as further queries of one head, so no key is copied.
    query_sizes = tf.shape(query)[:-1]
    grouped_sizes = tf.concat([tf.shape(key)[:-2], [-1]], 0)

    def reshaped(tensor: tf.Tensor, leading: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, tf.concat([leading, tf.shape(tensor)[-1:]], 0))

    scores = tf.matmul(reshaped(query, grouped_sizes), key, transpose_b=True)
    if bias is not None:
        scores = reshaped(reshaped(scores, query_sizes) + bias, grouped_sizes)
    return reshaped(tf.matmul(tf.nn.softmax(scores), value), query_sizes)


@lowers("conv1d", "conv2d")
def convolution(
    call: Call,
    inputs: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    groups: int,
) -> tf.Tensor:
    """Convolves `inputs` `[rows, channels, ...]` with `[outputs, channels / groups, ...]`."""
    if inputs.shape.rank == 3:
        settings = [1, *strides], [0, *padding], [1, *dilations], groups
        return convolution(call, inputs[:, :, None], kernel[:, :, None], bias, *settings)[:, :, 0]
    # One number stands for both axes.
    strides, padding, dilations = ((x * 2)[:2] for x in (strides, padding, dilations))
    inputs = tf.pad(permuted(inputs, [0, 2, 3, 1]), [[0, 0], *([x, x] for x in padding), [0, 0]])
    kernel = permuted(kernel, [2, 3, 1, 0])
    if groups == inputs.shape[3] == kernel.shape[3] and strides == [1, 1]:
        outputs = _depthwise(inputs, kernel, dilations)
    else:
        parts = zip(tf.split(inputs, groups, 3), tf.split(kernel, groups, 3), strict=True)
        outputs = tf.concat(
            [tf.nn.conv2d(*part, strides, "VALID", dilations=dilations) for part in parts], 3
        )
    return permuted(outputs if bias is None else outputs + bias, [0, 3, 1, 2])


def _depthwise(inputs: tf.Tensor, kernel: tf.Tensor, dilations: list[int]) -> tf.Tensor:
    """Convolves each channel of `[rows, height, width, channels]` with its own filter."""
    dilated = None if dilations == [1, 1] else dilations
    return tf.nn.depthwise_conv2d(
        inputs, swapped(kernel, 2, 3), [1] * 4, "VALID", dilations=dilated
    )
