"""Hidden states and heads, by KerasHub's layers and NumPy, one unpadded row at a time."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf

from tfexport.models.encoder_weights import Dense, EncoderConfig, EncoderWeights, SentenceHead
from tfexport.models.weights import Blocks, Norm

# A row's `token_ids`, `segment_ids` and `padding_mask`.
Features = dict[str, np.ndarray]

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "linear": keras.activations.linear,
    "tanh": keras.activations.tanh,
    "relu": keras.activations.relu,
    "gelu": keras.activations.gelu,
    "gelu-tanh": lambda x: keras.activations.gelu(x, approximate=True),
    "quick-gelu": lambda x: keras.activations.silu(1.702 * x) / 1.702,
}


def run_keras(model: Any, row: Features) -> np.ndarray:
    """A backbone's last hidden state, or a task's output."""
    inputs = {name: row[name][None].astype("int32") for name in model.input}
    # Keras warns of a softmax over one value, which is what a text of one token gives.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = model(inputs, training=False)
    return np.asarray(result["sequence_output"] if isinstance(result, dict) else result)[0]


def run_weights(
    config: EncoderConfig, weights: EncoderWeights, rows: Sequence[Features]
) -> list[np.ndarray]:
    """For a checkpoint that no KerasHub backbone follows: each layer in KerasHub's block."""
    blocks, width = weights.blocks, weights.tokens.shape[1]
    block = keras_hub.layers.TransformerEncoder(
        blocks.up.kernel.shape[1],
        config.heads,
        activation=_ACTIVATIONS[config.activation],
        layer_norm_epsilon=blocks.mlp_norm.epsilon,
        normalize_first=config.causal,
        dtype="float32",
    )
    block.build((None, None, width))
    states = [_embedded(config, weights, row) for row in rows]
    states = [(x if config.causal else _normalized(x, weights.norm))[None] for x in states]
    for index in range(blocks.up.kernel.shape[0]):
        for target, value in zip(block.weights, _in_keras_order(blocks.layer(index)), strict=True):
            target.assign(np.reshape(value, target.shape))
        for i, x in enumerate(states):
            mask = np.tri(x.shape[1], dtype="int32")[None] if config.causal else None
            states[i] = np.asarray(block(x, attention_mask=mask))
    return [_normalized(x[0], weights.norm) if config.causal else x[0] for x in states]


def _embedded(config: EncoderConfig, weights: EncoderWeights, row: Features) -> np.ndarray:
    ids = row["token_ids"]
    positions = np.arange(len(ids))
    if (padding := config.uncounted_id) is not None:
        positions = np.where(ids == padding, 0, np.cumsum(ids != padding)) + padding
    x = rows_of(weights.tokens, ids) + rows_of(weights.positions, positions)
    if weights.segments is not None:
        x += rows_of(weights.segments, row["segment_ids"] * (weights.segments.shape[0] > 1))
    return x


def rows_of(table: tf.Variable, ids: np.ndarray) -> np.ndarray:
    return tf.gather(table.read_value(), ids).numpy()


def _normalized(x: np.ndarray, norm: Norm) -> np.ndarray:
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + norm.epsilon)
    return standard * np.asarray(norm.scale) + np.asarray(norm.bias)


def _in_keras_order(block: Blocks) -> list[np.ndarray]:
    kernels, biases = (np.split(np.asarray(part), 3) for part in block.qkv)
    pairs = [*zip(kernels, biases, strict=True), block.output]
    pairs += [block.attention_norm[:2], block.mlp_norm[:2], block.up, block.down]
    return [np.asarray(value).T for pair in pairs for value in pair]


def through(layers: Sequence[Dense], x: np.ndarray) -> np.ndarray:
    for (kernel, bias), activation in layers:
        x = np.asarray(kernel) @ x + (0 if bias is None else np.asarray(bias))
        x = np.asarray(_ACTIVATIONS[activation](x))
    return x


def sentence_embedding(head: SentenceHead, hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    seen = hidden[mask]
    pools = {
        "cls": hidden[0],
        "max": seen.max(0),
        "mean": seen.mean(0),
        "mean_sqrt_len_tokens": seen.sum(0) / len(seen) ** 0.5,
        "weightedmean": np.average(seen, 0, np.flatnonzero(mask) + 1),
        "lasttoken": hidden[-1],
    }
    x = through(head.layers, np.concatenate([pools[k] for k in head.poolings], dtype="float32"))
    return x / max(float(np.linalg.norm(x)), 1e-12) if head.normalize else x
