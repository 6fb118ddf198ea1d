"""Proposes draft tokens before a step of the tuned decoder, and verifies them after it."""

import tensorflow as tf

from tfexport.models.decoding import prompt_lookup
from tfexport.models.decoding.output_processor import GenerationState, OutputProcessor
from tfexport.models.decoding.sampling import sample
from tfexport.models.tuned.layers import loop
from tfexport.ops.ragged import scatter, select


def propose_drafts(
    rows: GenerationState, may_draft: tf.Tensor | None, min_ngram_match: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns draft tokens `[rows, drafts]`, and the length of the match behind them, `[rows]`.

    Where drafts are not worth a pass, there are none, and the lengths are 0. `may_draft` is
    a scalar, or None for a graph that never speculates.
    """
    batch_size = tf.size(min_ngram_match)
    no_drafts = tf.zeros([batch_size, 0], tf.int32), tf.zeros_like(min_ngram_match)
    if may_draft is None:
        return no_drafts

    def look_up() -> tuple[tf.Tensor, tf.Tensor]:
        ids = rows.ids[:, : tf.reduce_max(rows.length)]
        drafts, match_length = prompt_lookup.propose(ids, rows.length)
        is_promising = prompt_lookup.is_promising(match_length, min_ngram_match)
        num_drafts = tf.where(is_promising, tf.reduce_max(rows.max_length - rows.length) - 1, 0)
        return drafts[:, :num_drafts], tf.where(num_drafts > 0, match_length, 0)

    is_small_batch = batch_size <= prompt_lookup.MAX_ROWS
    return tf.cond(may_draft & is_small_batch, look_up, lambda: no_drafts)


def sample_and_verify(
    output_processor: OutputProcessor,
    rows: GenerationState,
    ready: tf.Tensor,
    logits: tf.Tensor,
    drafts: tf.Tensor,
) -> tuple[GenerationState, tf.Tensor]:
    """Samples a token for each `ready` row, and one more for as long as its drafts were right.

    `ready` holds row indices, `drafts` is `[rows, drafts]`, and `logits` is
    `[len(ready) * (1 + drafts), vocab_size]`. Also returns each row's accepted drafts `[rows]`.
    """
    batch_size = tf.size(rows.length)
    columns = tf.shape(drafts)[1] + 1
    # No token matches this last column, so the loop ends there.
    drafts = tf.pad(drafts, [[0, 0], [0, 1]], constant_values=-1)

    def next_column(
        column: tf.Tensor, active: tf.Tensor, rows: GenerationState, num_accepted: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, GenerationState, tf.Tensor]:
        # `active` points into `ready`, at the rows whose drafts have all been right so far.
        indices = tf.gather(ready, active)
        part = rows.take(indices)
        part_logits = tf.gather(logits, active * columns + column)
        token = sample(part_logits, part.sampling, part.ids, part.length, output_processor.end_ids)
        part = output_processor.append(part, token)
        accepted = part.is_unfinished & tf.equal(token, tf.gather(drafts[:, column], indices))
        num_accepted += scatter(indices, tf.cast(accepted, tf.int32), batch_size)
        return column + 1, select(active, accepted), rows.put(part, indices), num_accepted

    start = 0, tf.range(tf.size(ready)), rows, tf.zeros_like(rows.length)
    _, _, rows, num_accepted = loop(lambda _, active, *__: tf.size(active) > 0, next_column, *start)
    return rows, num_accepted
