"""Generates with a KerasHub task's `generate_step`, with our decoding loop as its sampler."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from tfexport.models.decoding.output_processor import GenerationState, OutputProcessor
from tfexport.models.decoding.prefill import in_groups, rows_that_fit
from tfexport.models.decoding.sampling import sample
from tfexport.models.decoding.scheduler import SequenceIds
from tfexport.models.kerashub.copies import shallow_copy
from tfexport.models.traced.stock_ops import ignoring_keras_warnings
from tfexport.ops.ragged import lengths_of, positions, to_dense
from tfexport.tokenizer.framing import TokenRows

# KerasHub's cache cannot grow. So it has room for this many new tokens, or for as many as a row
# has already, and a row that needs more is prefilled again in the next round.
_MIN_NEW_TOKENS = 128
# This bounds the rows that run together, times the longest of them.
_GROUP_TOKENS = 4096
# A group shares one position, so what its prompts have beyond the shortest is run one token at a
# time. Their lengths therefore differ by at most this.
_MAX_LENGTH_SPREAD = 32

_NoCache = tuple[tf.Tensor]


class TracedStepper:
    """Implements `Stepper` for a traced task. It keeps nothing between rounds, so they are long."""

    max_batch_tokens = _GROUP_TOKENS
    max_request_tokens = _GROUP_TOKENS
    runs_ahead = False
    rows_that_fit = staticmethod(rows_that_fit)

    def __init__(
        self,
        task: Any,
        output_processor: OutputProcessor,
        dummies: Mapping[str, Any],
        tracing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Takes `dummies`, one row of each input that is not text, and a context to trace in."""
        self._task = task
        self._output_processor = output_processor
        self._dummies = dummies
        self._tracing = tracing

    def empty_cache(self) -> _NoCache:
        """Returns one tensor `[0]`, since a branch of a graph must give something."""
        return (tf.zeros([0]),)

    def is_worth_keeping(self, cache: _NoCache) -> tf.Tensor:
        """Returns false, since there is nothing to keep."""
        return tf.constant(False)

    def __call__(
        self, rows: GenerationState, encoder_rows: TokenRows, seq_ids: SequenceIds, cache: _NoCache
    ) -> tuple[GenerationState, _NoCache]:
        """Runs one round, in groups of like length. See `Stepper`."""
        if self._output_processor.is_seq2seq:
            run_group = partial(self._run_group, encoder_rows)
            spread = None
        else:
            run_group = partial(self._run_group, None)
            spread = _MAX_LENGTH_SPREAD
        room = tf.maximum(rows.length, _MIN_NEW_TOKENS)
        round_end = tf.minimum(rows.max_length, rows.length + room)
        encoder_lengths = lengths_of(encoder_rows.splits)
        lengths = rows.length + encoder_lengths
        peaks = round_end + encoder_lengths
        capped = rows._replace(max_length=round_end)
        with self._tracing():
            capped = in_groups(_GROUP_TOKENS, lengths, peaks, run_group, capped, spread)
        return capped._replace(max_length=rows.max_length), cache

    def _run_group(
        self, encoder_rows: TokenRows | None, indices: tf.Tensor, batch: GenerationState
    ) -> GenerationState:
        """Returns `batch` with the rows at `indices` `[group]` run to their end."""
        rows = batch.take(indices)._replace(index=tf.range(tf.size(indices)))
        width = tf.reduce_max(rows.max_length)
        first = tf.reduce_min(rows.length)
        # The first step feeds the token before `first`, and a recurrent state must not have it yet.
        mask = tf.sequence_mask(tf.zeros_like(indices) + first - 1, width)
        results = []

        # KerasHub passes these arguments by name, and expects only ids back.
        def sampler(next: Callable[..., Any], prompt: tf.Tensor, cache: Any, **_: Any) -> tf.Tensor:
            results.append(self._decode(next, rows, cache, first, width))
            return prompt

        if encoder_rows is None:
            inputs = step_inputs(rows.ids[:, :width], mask, None)
        else:
            inputs = step_inputs(rows.ids[:, :width], mask, encoder_rows.take(indices))
            # T5Gemma 2 runs its vision encoder even with no image.
            count = tf.size(indices)
            inputs |= {name: tf.repeat(x[None], count, 0) for name, x in self._dummies.items()}
        run_step(self._task, inputs, sampler)
        return batch.put(results[0]._replace(index=indices))

    def _decode(
        self,
        forward: Callable[..., Any],
        rows: GenerationState,
        cache: Any,
        first: tf.Tensor,
        width: tf.Tensor,
    ) -> GenerationState:
        """Runs one position at a time, from `first` on, until all rows have finished.

        `forward` is KerasHub's `next`. It takes ids `[rows, width]`, its `cache` and a position,
        and gives that position's logits `[rows, vocab_size]`, hidden states and the new cache.
        """
        output_processor = self._output_processor

        def step(
            position: tf.Tensor, rows: GenerationState, cache: Any
        ) -> tuple[tf.Tensor, GenerationState, Any]:
            logits, _, new_cache = forward(rows.ids[:, :width], cache, position)
            # A row with a longer prompt already has its token for this position.
            ready = positions(rows.is_unfinished & tf.equal(rows.length, position))
            part = rows.take(ready)
            logits = tf.cast(tf.gather(logits, ready), tf.float32)
            token = sample(logits, part.sampling, part.ids, part.length, output_processor.end_ids)
            rows = rows.put(output_processor.append(part, token))
            return position + 1, rows, tf.nest.map_structure(_shaped_like, new_cache, cache)

        # The model's code reads static sizes from the cache, so only the rows' shapes are let go.
        row_shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), rows)
        cache_shapes = tf.nest.map_structure(lambda x: x.shape, cache)
        _, rows, _ = tf.while_loop(
            lambda _, rows, __: tf.reduce_any(rows.is_unfinished),
            step,
            (first, rows, cache),
            shape_invariants=(tf.TensorShape([]), row_shapes, cache_shapes),
            parallel_iterations=1,
        )
        return rows


def step_inputs(
    ids: tf.Tensor, mask: tf.Tensor, encoder_rows: TokenRows | None
) -> dict[str, tf.Tensor]:
    """Returns the inputs of `generate_step`, for a decoder's `ids` and `mask` `[rows, tokens]`."""
    if encoder_rows is None:
        return {"token_ids": ids, "padding_mask": mask}
    return {
        "encoder_token_ids": to_dense(encoder_rows.ids, encoder_rows.splits),
        "encoder_padding_mask": tf.sequence_mask(lengths_of(encoder_rows.splits)),
        "decoder_token_ids": ids,
        "decoder_padding_mask": mask,
    }


def run_step(task: Any, inputs: dict[str, tf.Tensor], sampler: Callable[..., tf.Tensor]) -> None:
    """Runs the task's `generate_step` on `step_inputs` with `sampler`. The task is not changed."""
    with ignoring_keras_warnings():
        shallow_copy(task, sampler=sampler).generate_step(inputs, stop_token_ids=None)


def _shaped_like(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Returns `tensor` with the static shape of `like`."""
    return tf.ensure_shape(tensor, like.shape)
