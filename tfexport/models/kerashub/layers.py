"""Reads KerasHub's layers as lazy weights for the tuned graph."""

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

# Quick GELU is `x * sigmoid(slope * x)`.
_QUICK_GELU_SLOPE = 1.702
# This has each activation of the tuned graph as a Keras function.
ACTIVATIONS: dict[Activation, Callable[[Any], Any]] = {
    "linear": keras.activations.linear,
    "tanh": keras.activations.tanh,
    "relu": keras.activations.relu,
    "silu": keras.activations.silu,
    "gelu": keras.activations.gelu,
    "gelu-tanh": lambda x: keras.activations.gelu(x, approximate=True),
    "quick-gelu": lambda x: keras.activations.silu(_QUICK_GELU_SLOPE * x) / _QUICK_GELU_SLOPE,
}
# Two activations count as the same if they agree this closely, which the two GELUs do not.
_ACTIVATION_TOLERANCE = 1e-5


def to_float32(value: Any) -> np.ndarray:
    """Returns a Keras tensor or variable as a float32 array of the same shape."""
    return np.asarray(keras.ops.convert_to_numpy(value), np.float32)


def floats(vector: Any) -> tuple[float, ...]:
    """Returns a tensor or an array `[values]`, rounded to float32, as a tuple."""
    return tuple(to_float32(vector).tolist())


def lazy(owner: Any, name: str | None = None) -> LazyWeight:
    """Returns the variable `owner`, or the layer `owner`'s attribute `name`, in its own shape.

    An attribute is looked up at each read, since a `kernel` adds its LoRA update then.
    """

    def value() -> Any:
        return getattr(owner, name) if name else owner

    return LazyWeight(tuple(value().shape), (lambda: to_float32(value()),))


def activation(function: Any) -> Activation:
    """Returns the name of the activation that gives the same values as `function`.

    Its own name would not do, since KerasHub gives some activations as lambdas.
    """
    probe = np.linspace(-8, 8, 33, dtype=np.float32)
    values = to_float32(function(probe))
    for name, candidate in ACTIVATIONS.items():
        if np.allclose(values, to_float32(candidate(probe)), rtol=0, atol=_ACTIVATION_TOLERANCE):
            return name
    raise UnsupportedError(
        f"The model has the activation {getattr(function, '__name__', function)}, which tfexport "
        "does not cover.",
        "Use --tokenizer-only to export the tokenizer alone.",
    )


def linear(*dense_layers: Any, input_axes: int = 1) -> Linear:
    """Returns dense layers that read the same input as one, with a kernel `[outputs, inputs]`.

    The first `input_axes` axes of each Keras kernel are its inputs, and the rest its outputs.
    """
    return fused(*(_single_linear(layer, input_axes) for layer in dense_layers))


def _single_linear(layer: Any, input_axes: int) -> Linear:
    kernel = lazy(layer, "kernel")
    inputs = math.prod(kernel.shape[:input_axes])
    bias = None if layer.bias is None else lazy(layer.bias).map(np.ravel)
    return Linear(kernel.map(lambda value: value.reshape(inputs, -1).T), bias)


def norm(layer: Any) -> Norm:
    """Returns a `LayerNormalization`, or an RMS norm for any other layer, which has one weight."""
    if isinstance(layer, keras.layers.LayerNormalization):
        return Norm("layer", layer.epsilon, lazy(layer.gamma), lazy(layer.beta))
    (scale,) = layer.weights
    return Norm("rms", layer.epsilon, lazy(scale))


def embedding_and_head(embedding: Any) -> tuple[LazyWeight, Linear]:
    """Returns a `ReversibleEmbedding`'s embeddings and its LM head, each `[vocabulary, width]`."""
    tokens = lazy(embedding, "embeddings")
    if embedding.tie_weights:
        return tokens, Linear(tokens)
    return tokens, Linear(lazy(embedding.reverse_embeddings).map(np.transpose))


def rope(layer: Any, head_dim: int) -> Rope:
    """Returns the `head_dim // 2` frequencies of a `RotaryEmbedding`."""
    return Rope(floats(layer._get_inverse_freq(head_dim)))


def attention(layer: Any) -> tuple[list[Linear], Linear]:
    """Returns an attention layer's query, key and value projections, and its output projection."""
    *qkv, output = (
        getattr(layer, f"_{name}_dense", None) or getattr(layer, f"{name}_dense")
        for name in ("query", "key", "value", "output")
    )
    return [linear(dense) for dense in qkv], linear(output, input_axes=2)


def transformer_stack(layers: Sequence[Any], tokens: LazyWeight, causal: bool) -> Stack:
    """Returns a stack of KerasHub's `TransformerEncoder` or `TransformerDecoder` layers.

    `tokens` are the embeddings `[vocabulary, width]`. The caller adds positions and outer norms.
    """
    first = layers[0]
    spec = Spec(
        layers=(LayerSpec(),) * len(layers),
        heads=first.num_heads,
        key_value_heads=first.num_heads,
        head_dim=tokens.shape[1] // first.num_heads,
        activation=activation(first._feedforward_intermediate_dense.activation),
        causal=causal,
        pre_norm=first.normalize_first,
    )
    return Stack(spec, tokens, stacked([_transformer_block(layer) for layer in layers]))


def _transformer_block(layer: Any) -> Block:
    qkv, output = attention(layer._self_attention_layer)
    has_cross_attention = getattr(layer, "_cross_attention_layer", None)
    return Block(
        attention_norm=norm(layer._self_attention_layer_norm),
        qkv=fused(*qkv),
        output=output,
        mlp_norm=norm(layer._feedforward_layer_norm),
        up=linear(layer._feedforward_intermediate_dense),
        down=linear(layer._feedforward_output_dense),
        cross=_cross_attention(layer) if has_cross_attention else None,
    )


def _cross_attention(layer: Any) -> CrossAttention:
    (query, key, value), output = attention(layer._cross_attention_layer)
    return CrossAttention(norm(layer._cross_attention_layer_norm), query, fused(key, value), output)
