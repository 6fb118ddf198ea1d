"""Turns hidden states into one vector a row: pooling, and the layers after it."""

from collections.abc import Sequence

import tensorflow as tf

from tfexport.models.tuned.layers import ACTIVATIONS, MASKED, linear, normalize
from tfexport.models.tuned.weights import Dense, Norm, Pooling, SentenceHead
from tfexport.ops.ragged import row_of

# PyTorch's `normalize` divides by a norm of at least 1e-12, and TensorFlow bounds its square.
_MIN_SQUARED_NORM = 1e-24


def pool(
    kind: Pooling,
    hidden: tf.Tensor,
    splits: tf.Tensor,
    visible: tf.Tensor,
    first: tf.Tensor | int = 0,
) -> tf.Tensor:
    """Returns one vector a row, `[rows, width]`, from `hidden` `[tokens, width]`.

    `splits` `[rows + 1]` divides the tokens into rows. The maximum and the means count only the
    tokens for which `visible` `[tokens]` holds. "cls" takes each row's token at the offset `first`.
    """
    if kind == "cls":
        return tf.gather(hidden, splits[:-1] + first)
    if kind == "lasttoken":
        return tf.gather(hidden, splits[1:] - 1)
    row = row_of(splits)
    if kind == "max":
        return tf.math.segment_max(tf.where(visible[:, None], hidden, MASKED), row)
    weight = tf.cast(visible, tf.int32)
    if kind == "weightedmean":
        weight *= tf.range(tf.size(row)) - tf.gather(splits, row) + 1
    weight = tf.cast(weight, tf.float32)[:, None]
    total = tf.math.segment_sum(weight, row)
    if kind == "mean_sqrt_len_tokens":
        total = tf.sqrt(total)
    return tf.math.segment_sum(hidden * weight, row) / total


def apply_dense(layers: Sequence[Dense], features: tf.Tensor) -> tf.Tensor:
    """Runs `features` `[rows, inputs]` through the layers, and returns `[rows, outputs]`."""
    for layer in layers:
        activation = ACTIVATIONS[layer.activation]
        features = normalize(activation(linear(features, layer.linear)), layer.norm)
    return features


def sentence_embedding(head: SentenceHead, pools: dict[Pooling, tf.Tensor]) -> tf.Tensor:
    """Returns `[rows, dimensions]`, from the pooled states `[rows, width]` of each kind."""
    embedding = tf.concat([pools[kind] for kind in head.poolings], 1)
    for layer in head.layers:
        if isinstance(layer, Dense):
            embedding = apply_dense([layer], embedding)
        elif isinstance(layer, Norm):
            embedding = normalize(embedding, layer)
        else:
            embedding = _l2_normalize(embedding)
    return _l2_normalize(embedding) if head.normalize else embedding


def _l2_normalize(vectors: tf.Tensor) -> tf.Tensor:
    """Scales each of `vectors` `[rows, dimensions]` to the length 1."""
    return tf.math.l2_normalize(vectors, 1, epsilon=_MIN_SQUARED_NORM)
