"""Each token's log-probability and likeliest rivals, with logits for a few positions at a time."""

import tensorflow as tf

from tfexport.models.decoding.prefill import in_groups, prefill
from tfexport.models.tuned.decoder import Decoder, cache_bytes_per_token
from tfexport.ops.ragged import lengths_of, positions, to_dense
from tfexport.tokenizer.framing import TokenRows

SCORED_CHUNK = 256
_GROUP_CACHE_BYTES = 2**29


class ScoreTable:
    """`[tokens, 1 + 2k]`: a token's log-probability, then an id and its own for each of the `k`
    likeliest. A row's first token has zeros. Every id is exact as a float.
    """

    def __init__(self, rows: TokenRows, k: tf.Tensor) -> None:
        self.ids, self.length = to_dense(rows.ids, rows.splits), lengths_of(rows.splits)
        self._rows, self._k = rows, k

    def empty(self) -> tf.Tensor:
        # Not `tf.zeros`, which may be a constant: this is written in place.
        shape = [tf.size(self._rows.ids), 1 + 2 * self._k]
        return tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)

    def write(
        self, table: tf.Tensor, which: tf.Tensor, columns: tf.Tensor, logits: tf.Tensor
    ) -> tf.Tensor:
        """`logits` `[rows * columns, vocabulary]` predict those `columns` of the rows `which`."""
        inside = positions(tf.reshape(columns < tf.gather(self.length, which)[:, None], [-1]))
        at = tf.reshape(tf.gather(self._rows.splits, which)[:, None] + columns, [-1])
        targets = tf.gather(self._rows.ids, tf.minimum(at, tf.size(self._rows.ids) - 1))
        logprobs = tf.nn.log_softmax(logits)
        best = tf.math.top_k(logprobs, self._k)
        pairs = tf.stack([tf.cast(best.indices, tf.float32), best.values], 2)
        own = tf.gather(logprobs, targets[:, None], batch_dims=1)
        found = tf.concat([own, tf.reshape(pairs, [tf.size(at), 2 * self._k])], 1)
        return tf.raw_ops.InplaceUpdate(
            x=table, i=tf.gather(at, inside), v=tf.gather(found, inside)
        )


def log_probabilities(decoder: Decoder, scores: ScoreTable) -> tf.Tensor:
    def group(which: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        def score(
            hidden: tf.Tensor, start: tf.Tensor, end: tf.Tensor, table: tf.Tensor
        ) -> tf.Tensor:
            logits = decoder.logits(tf.reshape(hidden, [-1, decoder.width]))
            return scores.write(
                table, which[: tf.shape(hidden)[0]], tf.range(start, end) + 1, logits
            )

        ids, length = tf.gather(scores.ids, which), tf.gather(scores.length, which)
        return prefill(decoder, ids, length, SCORED_CHUNK, score, table, unfed=1)[1]

    budget = _GROUP_CACHE_BYTES // cache_bytes_per_token(decoder.spec)
    return in_groups(budget, scores.length - 1, scores.length, group, scores.empty())
