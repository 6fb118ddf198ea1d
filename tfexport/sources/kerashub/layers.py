"""Reads the weights of KerasHub's layers, for decoders and encoders alike."""

from typing import Any

import keras
import numpy as np

from tfexport.models.weights import Blocks, Linear, Norm


def array_of(value: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(value), np.float32)


def linear_of(*layers: Any, input_axes: int = 1) -> Linear:
    """Layers that read the same input, as one. `kernel` includes a LoRA update."""
    inputs = int(np.prod(layers[0].kernel.shape[:input_axes]))

    def kernel() -> np.ndarray:
        return np.concatenate([array_of(layer.kernel).reshape(inputs, -1).T for layer in layers])

    def bias() -> np.ndarray:
        return np.concatenate([array_of(layer.bias).ravel() for layer in layers])

    return Linear(kernel, None if layers[0].bias is None else bias)


def norm_of(layer: Any) -> Norm:
    if isinstance(layer, keras.layers.LayerNormalization):
        return Norm(lambda: array_of(layer.gamma), lambda: array_of(layer.beta), layer.epsilon)
    return Norm(lambda: array_of(layer.scale), None, layer.epsilon)


def block_of(layer: Any, attention_norm: Any, up: Linear, mlp_norm: Any) -> Blocks:
    attention = layer._self_attention_layer
    norms = [getattr(attention, f"_{name}_dense_layer_norm", None) for name in ("query", "key")]
    query_norm, key_norm = (None if norm is None else norm_of(norm) for norm in norms)
    return Blocks(
        attention_norm=norm_of(attention_norm),
        qkv=linear_of(attention._query_dense, attention._key_dense, attention._value_dense),
        query_norm=query_norm,
        key_norm=key_norm,
        output=linear_of(attention._output_dense, input_axes=2),
        mlp_norm=norm_of(mlp_norm),
        up=up,
        down=linear_of(layer._feedforward_output_dense),
    )


def stock_block(layer: Any) -> Blocks:
    """Of KerasHub's `TransformerEncoder` or `TransformerDecoder`."""
    up = linear_of(layer._feedforward_intermediate_dense)
    return block_of(layer, layer._self_attention_layer_norm, up, layer._feedforward_layer_norm)
