"""Stands in for the few parts of Keras and KerasHub that cannot be served as they are."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend

from tfexport.errors import TfexportError, UnsupportedError, brief
from tfexport.models.kerashub.copies import shallow_copy

# The modules of KerasHub that are patched, if they have been imported.
_DELTA_NET = "keras_hub.src.models.qwen3_5.qwen3_5_gated_delta_net"
_NEOX = "keras_hub.src.models.gpt_neo_x.gpt_neo_x_attention"
# Where KerasHub's `generate` departs from the model's forward pass, which an export follows.
GENERATE_FAULTS = {
    "GPTNeoXCausalLM": "rotates each new token as if it were the first",
    **dict.fromkeys(
        ("Qwen3_5CausalLM", "Qwen3_5MoeCausalLM"), "lets padding decay the recurrent state"
    ),
}
# Finds a layer's class and the cause in an error of Keras's, which sets the cause in bold.
_FAILED_CALL = re.compile(r"when calling (\w+)\.call\(\)\.\s*(?:\x1b\[1m)?(.*)")
_END_OF_BOLD = "\x1b[0m"
_MAX_CAUSE_CHARACTERS = 300
# What the gated delta rule adds to the squared norm of a query or a key.
_L2_EPSILON = 1e-6


@contextmanager
def stock_ops() -> Iterator[None]:
    """Patches Keras and KerasHub, so that a trace has only ops that a stock TF-Serving runs."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(backend.core, "slice_update", _slice_update))
        stack.enter_context(patch.object(backend.numpy, "squeeze", _squeeze))
        stack.enter_context(
            patch.object(backend.numpy, "matmul", _without_transpose(backend.numpy.matmul))
        )
        # An RNN draws its dropout masks even in inference. A cell that needs one draws its own.
        stack.enter_context(
            patch.object(keras.layers.RNN, "_maybe_config_dropout_masks", _no_masks)
        )
        if module := sys.modules.get(_DELTA_NET):
            for variant in ("chunk", "recurrent"):
                stack.enter_context(
                    patch.object(module, f"_{variant}_gated_delta_rule", _delta_rule)
                )
            layer = module.Qwen3_5GatedDeltaNet
            stack.enter_context(patch.object(layer, "call", _with_graph_branches(layer.call)))
        if module := sys.modules.get(_NEOX):
            layer = module.GPTNeoXAttention
            stack.enter_context(patch.object(layer, "call", _with_query_position(layer.call)))
        yield


def ignoring_keras_warnings() -> AbstractContextManager[None]:
    """Silences Keras, which warns of a softmax over one value and of each mask that is dropped."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@contextmanager
def failures_as_unsupported(what: str, fix: str) -> Iterator[None]:
    """Turns any failure of a model's code into an `UnsupportedError` that starts with `what`."""
    try:
        with ignoring_keras_warnings():
            yield
    except TfexportError:
        raise
    except Exception as error:
        if failed_calls := _FAILED_CALL.findall(str(error)):
            # Keras names the innermost layer last.
            layer, cause = failed_calls[-1]
            where = f" in {layer}.call()"
        else:
            cause = brief(error)
            where = ""
        cause = cause.removesuffix(_END_OF_BOLD)[:_MAX_CAUSE_CHARACTERS].rstrip(". ")
        raise UnsupportedError(f"{what}{where}: {cause}.", fix) from error


def _slice_update(inputs: Any, start_indices: Any, updates: Any) -> tf.Tensor:
    """Does `keras.ops.slice_update` without XLA. The result has the shape of `inputs`."""
    inputs, updates = tf.convert_to_tensor(inputs), tf.convert_to_tensor(updates)
    size = tf.shape(updates)
    start = tf.stack([tf.cast(index, tf.int32) for index in _listed(start_indices)])
    # XLA moves an update that would reach past the end.
    start = tf.clip_by_value(start, 0, tf.shape(inputs) - size)
    updated = tf.raw_ops.TensorStridedSliceUpdate(
        input=inputs, begin=start, end=start + size, strides=tf.ones_like(size), value=updates
    )
    return tf.ensure_shape(updated, inputs.shape)


def _without_transpose(matmul: Callable[[Any, Any], tf.Tensor]) -> Callable[[Any, Any], tf.Tensor]:
    """Wraps `keras.ops.matmul`, so that a product with a transposed matrix does not copy it.

    An export turns the graph optimizer off, so a tied output layer would otherwise transpose all
    the embeddings for every new token.
    """

    def wrapper(left: Any, right: Any) -> tf.Tensor:
        matrix = _untransposed(right)
        if matrix is None or not tf.is_symbolic_tensor(left):
            return matmul(left, right)
        if not (left.shape.rank and left.dtype == matrix.dtype and left.dtype.is_floating):
            return matmul(left, right)
        rows = tf.reshape(left, [-1, tf.shape(left)[-1]])
        # `MatMul` is much faster with the large matrix on the left.
        product = tf.transpose(tf.matmul(matrix, rows, transpose_b=True))
        shape = tf.concat([tf.shape(left)[:-1], tf.shape(matrix)[:1]], 0)
        return tf.ensure_shape(tf.reshape(product, shape), [*left.shape[:-1], matrix.shape[0]])

    return wrapper


def _untransposed(tensor: Any) -> tf.Tensor | None:
    """Returns the matrix `[n, m]` that a graph transposes to get `tensor`, or else None."""
    if not tf.is_symbolic_tensor(tensor) or tensor.op.type != "Transpose":
        return None
    matrix, permutation = tensor.op.inputs
    return matrix if np.array_equal(tf.get_static_value(permutation), [1, 0]) else None


def _no_masks(*_: Any) -> None:
    pass


def _listed(values: Any) -> list[Any]:
    """Returns a sequence, or a tensor `[n]`, as a list of its items."""
    return tf.unstack(values) if tf.is_tensor(values) else list(values)


def _squeeze(x: Any, axis: Any = None) -> tf.Tensor:
    """Does `keras.ops.squeeze`, which refuses an axis whose size is known only at run time."""
    return tf.squeeze(x, axis)


@cache
def _with_graph_branches(call: Callable[..., Any]) -> Callable[..., Any]:
    """Converts the `call` of Qwen 3.5 with AutoGraph, since it branches in Python on the length."""
    converted = tf.autograph.to_graph(call, recursive=False)

    def method(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        return converted(self, hidden_states, *args, **kwargs)

    return method


def _with_query_position(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the attention of GPT-NeoX, so that its query is rotated from its true position.

    KerasHub rotates the query and then all the keys, and each from position 0.
    """

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        index = kwargs.get("cache_update_index")
        starts = iter([0 if index is None else index, 0])

        def rotate(states: tf.Tensor) -> tf.Tensor:
            """Rotates the query at the first call and the keys at the second, in the same shape."""
            return self.rotary_embedding_layer(states, start_index=next(starts))

        return call(shallow_copy(self, rotary_embedding_layer=rotate), *args, **kwargs)

    return method


def _delta_rule(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    g: tf.Tensor,
    beta: tf.Tensor,
    initial_state: tf.Tensor | None = None,
    output_final_state: bool = False,
    padding_mask: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Runs the gated delta rule as a graph loop, in which padding leaves the state as it is.

    `query` and `key` are `[rows, tokens, heads, key_dim]`, and `value` is
    `[rows, tokens, heads, value_dim]`. The log decay `g` and the update rate `beta` are
    `[rows, tokens, heads]`, and `padding_mask` is `[rows, tokens]`. Returns the outputs, in the
    shape of `value`, and the last state, `[rows, heads, key_dim, value_dim]`.
    """
    if padding_mask is not None:
        is_token = tf.cast(padding_mask, g.dtype)[:, :, None]
        g, beta = g * is_token, beta * is_token
    query, key = (
        x * tf.math.rsqrt(tf.reduce_sum(x * x, -1, True) + _L2_EPSILON) for x in (query, key)
    )
    query *= query.shape[-1] ** -0.5
    if initial_state is None:
        initial_state = tf.zeros([tf.shape(key)[0], *key.shape[2:], value.shape[-1]])
    state_shape = [None, *key.shape[2:], value.shape[-1]]

    def step(position: tf.Tensor, state: tf.Tensor, outputs: tf.TensorArray) -> tuple[Any, ...]:
        """Updates the state with one token, and writes its output, `[rows, heads, value_dim]`."""
        state *= tf.exp(g[:, position])[..., None, None]
        recalled = tf.linalg.matvec(state, key[:, position], transpose_a=True)
        change = (value[:, position] - recalled) * beta[:, position][..., None]
        state += key[:, position][..., None] * change[..., None, :]
        output = tf.linalg.matvec(state, query[:, position], transpose_a=True)
        return position + 1, tf.ensure_shape(state, state_shape), outputs.write(position, output)

    tokens = tf.shape(key)[1]
    _, state, outputs = tf.while_loop(
        lambda position, *_: position < tokens,
        step,
        (0, initial_state, tf.TensorArray(tf.float32, tokens)),
        (tf.TensorShape([]), tf.TensorShape(state_shape), tf.TensorShape(None)),
    )
    return tf.ensure_shape(tf.transpose(outputs.stack(), [1, 0, 2, 3]), value.shape), state
