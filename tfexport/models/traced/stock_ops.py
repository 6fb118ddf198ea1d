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
import tensorflow as tf
from keras.src import backend

from tfexport.errors import TfexportError, UnsupportedError, brief
from tfexport.models.kerashub.copies import shallow_copy

_DELTA_NET = "keras_hub.src.models.qwen3_5.qwen3_5_gated_delta_net"
_NEOX = "keras_hub.src.models.gpt_neo_x.gpt_neo_x_attention"
# Where KerasHub's `generate` departs from the model's forward pass, which an export follows.
GENERATE_FAULTS = {
    "GPTNeoXCausalLM": "rotates each new token as if it were the first",
    **dict.fromkeys(
        ("Qwen3_5CausalLM", "Qwen3_5MoeCausalLM"), "lets padding decay the recurrent state"
    ),
}
_FAILED_CALL = re.compile(r"when calling (\w+)\.call\(\)\.\s*(?:\x1b\[1m)?(.*)")


@contextmanager
def stock_ops() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(backend.core, "slice_update", _slice_update))
        stack.enter_context(patch.object(backend.numpy, "squeeze", _squeeze))
        # An RNN draws its dropout masks even in inference. A cell that needs one draws its own.
        stack.enter_context(
            patch.object(keras.layers.RNN, "_maybe_config_dropout_masks", _no_masks)
        )
        if module := sys.modules.get(_DELTA_NET):
            for way in ("chunk", "recurrent"):
                stack.enter_context(patch.object(module, f"_{way}_gated_delta_rule", _delta_rule))
            layer = module.Qwen3_5GatedDeltaNet
            stack.enter_context(patch.object(layer, "call", _with_graph_branches(layer.call)))
        if module := sys.modules.get(_NEOX):
            layer = module.GPTNeoXAttention
            stack.enter_context(patch.object(layer, "call", _with_query_position(layer.call)))
        yield


def quietly() -> AbstractContextManager[None]:
    """Keras warns of a softmax over one value, and of each mask that a layer drops."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    """A model's own code can fail in any way. Keras names the innermost layer in its message."""
    try:
        with quietly():
            yield
    except TfexportError:
        raise
    except Exception as error:
        layer, cause = (_FAILED_CALL.findall(str(error)) or [("", brief(error))])[-1]
        cause = cause.removesuffix("\x1b[0m")[:300].rstrip(". ")
        where = f" in {layer}.call()" if layer else ""
        raise UnsupportedError(f"{what}{where}: {cause}. {fix}") from error


def _slice_update(inputs: Any, start_indices: Any, updates: Any) -> tf.Tensor:
    inputs, updates = tf.convert_to_tensor(inputs), tf.convert_to_tensor(updates)
    size = tf.shape(updates)
    start = tf.stack([tf.cast(index, tf.int32) for index in _listed(start_indices)])
    # XLA moves an update that would reach past the end.
    start = tf.clip_by_value(start, 0, tf.shape(inputs) - size)
    updated = tf.raw_ops.TensorStridedSliceUpdate(
        input=inputs, begin=start, end=start + size, strides=tf.ones_like(size), value=updates
    )
    return tf.ensure_shape(updated, inputs.shape)


def _no_masks(*_: Any) -> None:
    pass


def _listed(values: Any) -> list[Any]:
    return tf.unstack(values) if tf.is_tensor(values) else list(values)


def _squeeze(x: Any, axis: Any = None) -> tf.Tensor:
    """Keras refuses an axis whose size is not known until the graph runs."""
    return tf.squeeze(x, axis)


@cache
def _with_graph_branches(call: Callable[..., Any]) -> Callable[..., Any]:
    """Qwen 3.5 branches in Python on the length."""
    converted = tf.autograph.to_graph(call, recursive=False)

    def method(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        return converted(self, hidden_states, *args, **kwargs)

    return method


def _with_query_position(call: Callable[..., Any]) -> Callable[..., Any]:
    """GPT-NeoX rotates its query and then all its keys, and each from position 0."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        index = kwargs.get("cache_update_index")
        starts = iter([0 if index is None else index, 0])

        def rotate(x: tf.Tensor) -> tf.Tensor:
            return self.rotary_embedding_layer(x, start_index=next(starts))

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
    """The gated delta rule as a graph loop over `[rows, tokens, heads, …]`.

    Padding leaves the state as it is.
    """
    if padding_mask is not None:
        inside = tf.cast(padding_mask, g.dtype)[:, :, None]
        g, beta = g * inside, beta * inside
    query, key = (x * tf.math.rsqrt(tf.reduce_sum(x * x, -1, True) + 1e-6) for x in (query, key))
    query *= query.shape[-1] ** -0.5
    if initial_state is None:
        initial_state = tf.zeros([tf.shape(key)[0], *key.shape[2:], value.shape[-1]])
    shape = [None, *key.shape[2:], value.shape[-1]]

    def step(at: tf.Tensor, state: tf.Tensor, read: tf.TensorArray) -> tuple[Any, ...]:
        state *= tf.exp(g[:, at])[..., None, None]
        recalled = tf.linalg.matvec(state, key[:, at], transpose_a=True)
        change = (value[:, at] - recalled) * beta[:, at][..., None]
        state += key[:, at][..., None] * change[..., None, :]
        found = tf.linalg.matvec(state, query[:, at], transpose_a=True)
        return at + 1, tf.ensure_shape(state, shape), read.write(at, found)

    tokens = tf.shape(key)[1]
    _, state, read = tf.while_loop(
        lambda at, *_: at < tokens,
        step,
        (0, initial_state, tf.TensorArray(tf.float32, tokens)),
        (tf.TensorShape([]), tf.TensorShape(shape), tf.TensorShape(None)),
    )
    return tf.ensure_shape(tf.transpose(read.stack(), [1, 0, 2, 3]), value.shape), state
