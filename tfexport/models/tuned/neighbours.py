"""Finds the tokens whose input embeddings have the highest cosine similarity to a token's."""

import tensorflow as tf

from tfexport.models.tuned.layers import loop

# Each token gets this many neighbours.
NUM_NEIGHBOURS = 5
# The similarities of this many tokens to the whole vocabulary are held at once.
_CHUNK = 128
# This is below any cosine.
_EXCLUDED = -2.0


def inverse_norms(table: tf.Tensor) -> tf.Tensor:
    """Returns 1 over the norm of each row of `table` `[vocab_size, width]`, as `[vocab_size]`.

    A row of zeros gets 0, and then resembles nothing.
    """
    return tf.math.divide_no_nan(1.0, tf.sqrt(tf.einsum("vd,vd->v", table, table)))


def nearest(
    table: tf.Tensor, scales: tf.Tensor, is_token: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the neighbours of `ids` `[tokens]` and their cosines, each `[tokens, k]`.

    There, k is `NUM_NEIGHBOURS`. `table` is `[vocab_size, width]`, and `scales` is its
    `inverse_norms`. Only rows for which `is_token` `[vocab_size]` holds can be neighbours, and no
    token is its own.
    """
    all_ids = tf.range(tf.size(scales))

    def next_chunk(
        remaining: tf.Tensor, neighbours: tf.Tensor, similarities: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        chunk = remaining[:_CHUNK]
        unit_vectors = tf.gather(table, chunk) * tf.gather(scales, chunk)[:, None]
        cosines = tf.transpose(tf.matmul(table, unit_vectors, transpose_b=True)) * scales
        allowed = is_token & tf.not_equal(all_ids, chunk[:, None])
        top = tf.math.top_k(tf.where(allowed, cosines, _EXCLUDED), NUM_NEIGHBOURS)
        neighbours = tf.concat([neighbours, top.indices], 0)
        similarities = tf.concat([similarities, top.values], 0)
        return remaining[_CHUNK:], neighbours, similarities

    start = ids, tf.zeros([0, NUM_NEIGHBOURS], tf.int32), tf.zeros([0, NUM_NEIGHBOURS])
    _, neighbours, similarities = loop(
        lambda remaining, *_: tf.size(remaining) > 0, next_chunk, *start
    )
    return neighbours, similarities
