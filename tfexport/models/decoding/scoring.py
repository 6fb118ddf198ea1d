"""Scores each token and its top-k rivals, holding the logits of only a few positions at a time."""

import tensorflow as tf

from tfexport.models.decoding.prefill import in_groups, prefill
from tfexport.models.tuned.cache import cache_bytes_per_token
from tfexport.models.tuned.decoder import Decoder
from tfexport.ops.ragged import lengths_of, positions, to_dense
from tfexport.tokenizer.framing import TokenRows

# Logits are held for this many tokens at once.
SCORED_CHUNK = 256
# The KV cache of the rows that are scored together stays within this.
_GROUP_CACHE_BYTES = 512 * 2**20


class ScoreTable:
    """Makes and fills a table of log-probabilities for `rows`, `[tokens, 1 + 2k]`.

    Each token has its log-probability, and then an id and a log-probability for each of the `k`
    likeliest tokens in its place. A row's first token has zeros. Every id is exact as a float.
    """

    def __init__(self, rows: TokenRows, k: tf.Tensor) -> None:
        # The padded rows `[rows, longest]`, and their lengths `[rows]`.
        self.ids = to_dense(rows.ids, rows.splits)
        self.length = lengths_of(rows.splits)
        self._rows = rows
        self._k = k

    def empty(self) -> tf.Tensor:
        """Returns a table of zeros, `[tokens, 1 + 2k]`."""
        # Not `tf.zeros`, which may be a constant: this is written in place.
        shape = [tf.size(self._rows.ids), 1 + 2 * self._k]
        return tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)

    def write(
        self, table: tf.Tensor, row_indices: tf.Tensor, columns: tf.Tensor, logits: tf.Tensor
    ) -> tf.Tensor:
        """Returns `table` with the tokens at `columns` of the rows `row_indices` filled in.

        `logits` `[len(row_indices) * len(columns), vocab_size]` predict those tokens. Columns past
        a row's end are ignored.
        """
        rows = self._rows
        is_inside = columns < tf.gather(self.length, row_indices)[:, None]
        inside = positions(tf.reshape(is_inside, [-1]))
        token_index = tf.reshape(tf.gather(rows.splits, row_indices)[:, None] + columns, [-1])
        targets = tf.gather(rows.ids, tf.minimum(token_index, tf.size(rows.ids) - 1))

        logprobs = tf.nn.log_softmax(logits)
        target_logprobs = tf.gather(logprobs, targets[:, None], batch_dims=1)
        top = tf.math.top_k(logprobs, self._k)
        top_pairs = tf.stack([tf.cast(top.indices, tf.float32), top.values], 2)
        top_pairs = tf.reshape(top_pairs, [tf.size(token_index), 2 * self._k])
        updates = tf.concat([target_logprobs, top_pairs], 1)
        return tf.raw_ops.InplaceUpdate(
            x=table, i=tf.gather(token_index, inside), v=tf.gather(updates, inside)
        )


def log_probabilities(decoder: Decoder, scores: ScoreTable) -> tf.Tensor:
    """Returns each token's log-probability and top-k, `[tokens, 1 + 2k]`."""

    def score_group(row_indices: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        def score_chunk(
            hidden: tf.Tensor, start: tf.Tensor, end: tf.Tensor, table: tf.Tensor
        ) -> tf.Tensor:
            logits = decoder.logits(tf.reshape(hidden, [-1, decoder.width]))
            unfinished = row_indices[: tf.shape(hidden)[0]]
            return scores.write(table, unfinished, tf.range(start, end) + 1, logits)

        ids = tf.gather(scores.ids, row_indices)
        length = tf.gather(scores.length, row_indices)
        # A row's last token predicts nothing that is scored.
        _, table = prefill(decoder, ids, length, SCORED_CHUNK, score_chunk, table, skip_last=1)
        return table

    budget = _GROUP_CACHE_BYTES // cache_bytes_per_token(decoder.spec)
    return in_groups(budget, scores.length - 1, scores.length, score_group, scores.empty())
