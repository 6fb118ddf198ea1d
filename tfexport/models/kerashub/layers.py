"""KerasHub's layers as lazy weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfexport.errors import UnsupportedError
from tfexport.models.tuned.spec import Activation, LayerSpec, Rope, Spec
from tfexport.models.tuned.weights import (
    Block,
    CrossAttention,
    LazyWeight,
    Linear,
    Norm,
    Stack,
    fused,
    stacked,
)

ACTIVATIONS: dict[Activation, Callable[[Any], Any]] = {
    "linear": keras.activations.linear,
    "tanh": keras.activations.tanh,
    "relu": keras.activations.relu,
    "silu": keras.activations.silu,
    "gelu": keras.activations.gelu,
    "gelu-tanh": lambda x: keras.activations.gelu(x, approximate=True),
    "quick-gelu": lambda x: keras.activations.silu(1.702 * x) / 1.702,
}


def array(value: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(value), np.float32)


def floats(value: Any) -> tuple[float, ...]:
    return tuple(array(value).tolist())


def lazy(owner: Any, name: str | None = None) -> LazyWeight:
    """A variable, or a layer's attribute: a `kernel` adds its LoRA update each time it is read."""

    def value() -> Any:
        return getattr(owner, name) if name else owner

    return LazyWeight(tuple(value().shape), (lambda: array(value()),))


def activation(function: Any) -> Activation:
    """By what it does, since KerasHub gives some as lambdas."""
    probe = np.linspace(-8, 8, 33, dtype=np.float32)
    for name, known in ACTIVATIONS.items():
        if np.allclose(array(function(probe)), array(known(probe)), rtol=0, atol=1e-5):
            return name
    raise UnsupportedError(
        f"The model has the activation {getattr(function, '__name__', function)}, which tfexport "
        "does not cover. Use --tokenizer-only to export the tokenizer alone."
    )


def linear(*dense: Any, input_axes: int = 1) -> Linear:
    """Layers that read the same input, as one."""

    def one(layer: Any) -> Linear:
        kernel = lazy(layer, "kernel")
        inputs = math.prod(kernel.shape[:input_axes])
        bias = None if layer.bias is None else lazy(layer.bias).map(np.ravel)
        return Linear(kernel.map(lambda value: value.reshape(inputs, -1).T), bias)

    return fused(*map(one, dense))


def norm(layer: Any) -> Norm:
    if isinstance(layer, keras.layers.LayerNormalization):
        return Norm("layer", layer.epsilon, lazy(layer.gamma), lazy(layer.beta))
    (scale,) = layer.weights
    return Norm("rms", layer.epsilon, lazy(scale))


def embedding_and_head(table: Any) -> tuple[LazyWeight, Linear]:
    """The two directions of a `ReversibleEmbedding`."""
    tokens = lazy(table, "embeddings")
    head = tokens if table.tie_weights else lazy(table.reverse_embeddings).map(np.transpose)
    return tokens, Linear(head)


def rope(layer: Any, head_dim: int) -> Rope:
    return Rope(floats(layer._get_inverse_freq(head_dim)))


def attention(layer: Any) -> tuple[list[Linear], Linear]:
    """The query, key and value projections, and the output's."""
    *qkv, output = (
        getattr(layer, f"_{name}_dense", None) or getattr(layer, f"{name}_dense")
        for name in ("query", "key", "value", "output")
    )
    return [linear(dense) for dense in qkv], linear(output, input_axes=2)


def stock_stack(layers: Sequence[Any], tokens: LazyWeight, causal: bool) -> Stack:
    """A stack of KerasHub's `TransformerEncoder` or `TransformerDecoder` layers."""
    first, heads = layers[0], layers[0].num_heads
    function = activation(first._feedforward_intermediate_dense.activation)
    sizes = heads, heads, tokens.shape[1] // heads
    spec = Spec((LayerSpec(),) * len(layers), *sizes, function, causal, first.normalize_first)
    return Stack(spec, tokens, stacked([_stock_block(layer) for layer in layers]))


def _stock_block(layer: Any) -> Block:
    (qkv, output), cross = attention(layer._self_attention_layer), None
    if getattr(layer, "_cross_attention_layer", None):
        (query, *pair), mixer = attention(layer._cross_attention_layer)
        cross = CrossAttention(norm(layer._cross_attention_layer_norm), query, fused(*pair), mixer)
    return Block(
        attention_norm=norm(layer._self_attention_layer_norm),
        qkv=fused(*qkv),
        output=output,
        mlp_norm=norm(layer._feedforward_layer_norm),
        up=linear(layer._feedforward_intermediate_dense),
        down=linear(layer._feedforward_output_dense),
        cross=cross,
    )
