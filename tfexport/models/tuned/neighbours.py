"""The vocabulary entries whose input embeddings point most nearly the same way as a token's."""

import tensorflow as tf

from tfexport.models.tuned.layers import loop

COUNT = 5
# Similarities held at once: this many for each entry of the vocabulary.
_CHUNK = 128


def inverse_norms(table: tf.Tensor) -> tf.Tensor:
    """0 for a row of zeros, which then resembles nothing."""
    return tf.math.divide_no_nan(1.0, tf.sqrt(tf.einsum("vd,vd->v", table, table)))


def nearest(
    table: tf.Tensor, scales: tf.Tensor, is_entry: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Ids and cosine similarities, each `[len(ids), COUNT]`. `scales` is `inverse_norms(table)`."""
    entries = tf.range(tf.size(scales))

    def next_chunk(
        waiting: tf.Tensor, found: tf.Tensor, similarity: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        own = waiting[:_CHUNK]
        unit = tf.gather(table, own) * tf.gather(scales, own)[:, None]
        cosines = tf.transpose(tf.matmul(table, unit, transpose_b=True)) * scales
        allowed = is_entry & tf.not_equal(entries, own[:, None])
        best = tf.math.top_k(tf.where(allowed, cosines, -2.0), COUNT)
        found = tf.concat([found, best.indices], 0)
        return waiting[_CHUNK:], found, tf.concat([similarity, best.values], 0)

    nothing = tf.zeros([0, COUNT], tf.int32), tf.zeros([0, COUNT])
    _, found, similarity = loop(lambda waiting, *_: tf.size(waiting) > 0, next_chunk, ids, *nothing)
    return found, similarity
