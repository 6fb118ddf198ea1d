"""The log-probability of each token, with logits for only a few positions at a time."""

import tensorflow as tf

from tfexport.generation.prefill import in_groups, prefill
from tfexport.modeling.decoder import Decoder, cache_bytes_per_token

_CHUNK = 256
_GROUP_CACHE_BYTES = 2**29


def log_probabilities(decoder: Decoder, ids: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """`[rows, width]`, 0 for the first token and in padding. Ids past `length` must be valid."""

    def group(which: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        own = tf.gather(ids, which)

        def score(
            hidden: tf.Tensor, start: tf.Tensor, end: tf.Tensor, scores: tf.Tensor
        ) -> tf.Tensor:
            rows = tf.shape(hidden)[0]
            logits = decoder.logits(tf.reshape(hidden, [-1, decoder.width]))
            targets = tf.reshape(own[:rows, start + 1 : end + 1], [-1])
            values = tf.gather(tf.nn.log_softmax(logits), targets, batch_dims=1)
            grid = tf.meshgrid(which[:rows], tf.range(start + 1, end + 1), indexing="ij")
            at = tf.reshape(tf.stack(grid, -1), [-1, 2])
            return tf.tensor_scatter_nd_update(scores, at, values)

        return prefill(decoder, own, tf.gather(length, which), _CHUNK, score, scores, unfed=1)[1]

    scores = tf.zeros_like(ids, tf.float32)
    budget = _GROUP_CACHE_BYTES // cache_bytes_per_token(decoder.spec)
    scores = in_groups(budget, length - 1, length, group, scores)
    return tf.where(tf.sequence_mask(length, tf.shape(ids)[1]), scores, 0.0)
