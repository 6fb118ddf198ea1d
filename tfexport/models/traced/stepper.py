"""Generation in a KerasHub task's own `generate_step`, with our per-row options as its sampler."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from tfexport.models.decoding.prefill import in_groups
from tfexport.models.decoding.rows import GenerationState, Transcriber
from tfexport.models.decoding.sampling import choose
from tfexport.models.decoding.scheduler import Tickets
from tfexport.models.kerashub.copies import shallow_copy
from tfexport.models.traced.stock_ops import quietly
from tfexport.ops.ragged import lengths_of, positions, to_dense
from tfexport.tokenizer.framing import TokenRows

# KerasHub's cache cannot grow. So it has room for this many new tokens, or for as many as a row
# has already, and a row that needs more is prefilled again.
_ROOM = 128
_GROUP_TOKENS = 4096
# A group shares one position, so its longer prompts are fed this many tokens one at a time.
_SPREAD = 32


class TracedGenerator:
    """A `Stepper` that keeps nothing between turns, and so takes long ones."""

    tokens = request_tokens = _GROUP_TOKENS
    runs_ahead = False

    def __init__(
        self,
        task: Any,
        transcriber: Transcriber,
        dummies: Mapping[str, Any],
        tracing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._task, self._transcriber = task, transcriber
        self._dummies, self._tracing = dummies, tracing

    def empty_cache(self) -> tuple[tf.Tensor]:
        # A branch of a graph must give something.
        return (tf.zeros([0]),)

    def is_worth_keeping(self, cache: Any) -> tf.Tensor:
        return tf.constant(False)

    def __call__(
        self, rows: GenerationState, source: TokenRows, tickets: Tickets, cache: Any
    ) -> tuple[GenerationState, Any]:
        source_length, encoded = lengths_of(source.splits), self._transcriber.is_seq2seq
        pause = tf.minimum(rows.limit, rows.length + tf.maximum(rows.length, _ROOM))
        sizes, peaks = rows.length + source_length, pause + source_length
        group, spread = (
            partial(self._group, source if encoded else None),
            None if encoded else _SPREAD,
        )
        with self._tracing():
            done = in_groups(_GROUP_TOKENS, sizes, peaks, group, rows._replace(limit=pause), spread)
        return done._replace(limit=rows.limit), cache

    def _group(
        self, source: TokenRows | None, which: tf.Tensor, everyone: GenerationState
    ) -> GenerationState:
        rows = everyone.take(which)._replace(index=tf.range(tf.size(which)))
        width, first = tf.reduce_max(rows.limit), tf.reduce_min(rows.length)
        # The first step feeds the token before `first`, and a recurrent state must not have it yet.
        mask = tf.sequence_mask(tf.zeros_like(which) + first - 1, width)
        done = []

        def sampler(next: Callable[..., Any], prompt: tf.Tensor, cache: Any, **_: Any) -> tf.Tensor:
            done.append(self._steps(next, rows, cache, first, width))
            return prompt

        inputs = step_inputs(rows.ids[:, :width], mask, source and source.take(which))
        if source:
            # T5Gemma 2 runs its vision encoder even with no image.
            count = tf.size(which)
            inputs |= {name: tf.repeat(x[None], count, 0) for name, x in self._dummies.items()}
        run_step(self._task, inputs, sampler)
        return everyone.put(done[0]._replace(index=which))

    def _steps(
        self,
        forward: Callable[..., Any],
        rows: GenerationState,
        cache: Any,
        first: tf.Tensor,
        width: tf.Tensor,
    ) -> GenerationState:
        def step(at: tf.Tensor, rows: GenerationState, cache: Any) -> tuple[Any, ...]:
            logits, _, after = forward(rows.ids[:, :width], cache, at)
            due = positions(rows.running & tf.equal(rows.length, at))
            own, logits = rows.take(due), tf.cast(tf.gather(logits, due), tf.float32)
            token = choose(logits, own.sampling, own.ids, own.length)
            if (forced := self._transcriber.forced_id) is not None:
                token = tf.where(tf.equal(at, 1), forced, token)
            rows = rows.put(self._transcriber.advance(own, token))
            return at + 1, rows, tf.nest.map_structure(_shaped_like, after, cache)

        # The model's code reads static sizes from the cache, so only the rows' shapes are let go.
        loose = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), rows)
        shapes = tf.TensorShape([]), loose, tf.nest.map_structure(lambda x: x.shape, cache)
        return tf.while_loop(
            lambda _, rows, __: tf.reduce_any(rows.running),
            step,
            (first, rows, cache),
            shapes,
            parallel_iterations=1,
        )[1]


def step_inputs(ids: tf.Tensor, mask: tf.Tensor, source: TokenRows | None) -> dict[str, tf.Tensor]:
    """`ids` and `mask` are the decoder's."""
    if not source:
        return {"token_ids": ids, "padding_mask": mask}
    return {
        "encoder_token_ids": to_dense(source.ids, source.splits),
        "encoder_padding_mask": tf.sequence_mask(lengths_of(source.splits)),
        "decoder_token_ids": ids,
        "decoder_padding_mask": mask,
    }


def run_step(task: Any, inputs: dict[str, tf.Tensor], sampler: Callable[..., tf.Tensor]) -> None:
    with quietly():
        shallow_copy(task, sampler=sampler).generate_step(inputs, stop_token_ids=None)


def _shaped_like(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tensor, like.shape)
