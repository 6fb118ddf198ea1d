"""From hidden states to one vector a row: pooling, and the layers after it."""

from collections.abc import Sequence

import tensorflow as tf

from tfexport.models.tuned.layers import ACTIVATIONS, MASKED, linear, normalize
from tfexport.models.tuned.weights import Dense, Norm, Pooling, SentenceHead
from tfexport.ops.ragged import row_of


def pool(
    kind: Pooling,
    hidden: tf.Tensor,
    splits: tf.Tensor,
    visible: tf.Tensor,
    first: tf.Tensor | int = 0,
) -> tf.Tensor:
    """`[rows, width]` from `hidden` `[tokens, width]`. "cls" takes each row's token `first`."""
    if kind in ("cls", "lasttoken"):
        return tf.gather(hidden, splits[:-1] + first if kind == "cls" else splits[1:] - 1)
    row = row_of(splits)
    if kind == "max":
        return tf.math.segment_max(tf.where(visible[:, None], hidden, MASKED), row)
    weight = tf.cast(visible, tf.int32)
    if kind == "weightedmean":
        weight *= tf.range(tf.size(row)) - tf.gather(splits, row) + 1
    weight = tf.cast(weight, tf.float32)[:, None]
    total = tf.math.segment_sum(weight, row)
    total = tf.sqrt(total) if kind == "mean_sqrt_len_tokens" else total
    return tf.math.segment_sum(hidden * weight, row) / total


def through(layers: Sequence[Dense], x: tf.Tensor) -> tf.Tensor:
    for layer in layers:
        x = normalize(ACTIVATIONS[layer.activation](linear(x, layer.linear)), layer.norm)
    return x


def sentence_embedding(head: SentenceHead, pools: dict[Pooling, tf.Tensor]) -> tf.Tensor:
    """Returns `[rows, dimensions]`, from the pooled states `[rows, width]` of each kind."""
    x = tf.concat([pools[kind] for kind in head.poolings], 1)
    for layer in head.layers:
        if isinstance(layer, Dense):
            x = through([layer], x)
        else:
            x = normalize(x, layer) if isinstance(layer, Norm) else _unit(x)
    return _unit(x) if head.normalize else x


def _unit(x: tf.Tensor) -> tf.Tensor:
    return tf.math.l2_normalize(x, 1, epsilon=1e-24)
