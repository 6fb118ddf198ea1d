"""Chooses each row's next token. The tuned and the traced graph share this one step.

The logits processors are named as in Transformers, and run in the same order. To add one, give
`SamplingParams` its option and add an entry to `LOGITS_PROCESSORS`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfexport.models.tuned.layers import loop
from tfexport.ops.ragged import assign, positions

# Penalized scores are clipped to this, so that the difference of two is still a finite float32.
_MAX_SCORE = 1e37
# A uniform float32 is one of 2**23 values from 0 up. Half a step centres each of them in its
# interval, and so avoids 0.
_HALF_UNIFORM_STEP = 2.0**-24


class SamplingParams(NamedTuple):
    """Holds the sampling options, each `[rows]`, or each a scalar for a single row."""

    # A row whose temperature is 0 is greedy.
    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    repetition_penalty: tf.Tensor
    # A seed is never negative here; see `draw_seeds`.
    seed: tf.Tensor


class LogitsProcessor(ABC):
    """Changes one row's scores before its next token is chosen."""

    @abstractmethod
    def __call__(
        self, input_ids: tf.Tensor, scores: tf.Tensor, params: SamplingParams
    ) -> tf.Tensor:
        """Returns the new `scores` `[vocab_size]`.

        `input_ids` `[tokens]` is the row's prompt and completion so far. `params` holds scalars.
        """

    def changes_argmax(self, params: SamplingParams) -> tf.Tensor | None:
        """Tells for which rows of a batch this may change the best token, `[rows]`.

        None means that it never does, so greedy rows skip it.
        """
        return None


class RepetitionPenaltyLogitsProcessor(LogitsProcessor):
    """Penalizes the tokens that the prompt or the completion already has."""

    def __call__(
        self, input_ids: tf.Tensor, scores: tf.Tensor, params: SamplingParams
    ) -> tf.Tensor:
        penalty = params.repetition_penalty
        repeated = tf.gather(scores, input_ids)
        penalized = tf.where(repeated > 0, repeated / penalty, repeated * penalty)
        return assign(scores, input_ids, tf.clip_by_value(penalized, -_MAX_SCORE, _MAX_SCORE))

    def changes_argmax(self, params: SamplingParams) -> tf.Tensor:
        return tf.not_equal(params.repetition_penalty, 1)


class TemperatureLogitsWarper(LogitsProcessor):
    """Divides the scores by the temperature."""

    def __call__(
        self, input_ids: tf.Tensor, scores: tf.Tensor, params: SamplingParams
    ) -> tf.Tensor:
        # With the best score at 0, a tiny temperature cannot make it overflow.
        return (scores - tf.reduce_max(scores)) / params.temperature


class TopKLogitsWarper(LogitsProcessor):
    """Keeps the `top_k` best tokens and those that tie with them. A `top_k` of 0 keeps all."""

    def __call__(
        self, input_ids: tf.Tensor, scores: tf.Tensor, params: SamplingParams
    ) -> tf.Tensor:
        threshold = tf.cond(
            (params.top_k > 0) & (params.top_k < tf.size(scores)),
            lambda: tf.math.top_k(scores, params.top_k).values[-1],
            lambda: tf.constant(-math.inf),
        )
        return tf.where(scores >= threshold, scores, -math.inf)


class TopPLogitsWarper(LogitsProcessor):
    """Keeps the fewest best tokens whose probabilities reach `top_p`."""

    def __call__(
        self, input_ids: tf.Tensor, scores: tf.Tensor, params: SamplingParams
    ) -> tf.Tensor:
        def nucleus() -> tf.Tensor:
            probs = tf.nn.softmax(scores)
            # Tokens this rare sum to less than what is cut, so only the others need sorting.
            rare = (1 - params.top_p) / tf.cast(2 * tf.size(scores), tf.float32)
            ranked = tf.sort(tf.gather(probs, positions(probs >= rare)), direction="DESCENDING")
            mass_before = tf.cumsum(tf.cast(ranked, tf.float64), exclusive=True)
            is_kept = mass_before < tf.cast(params.top_p, tf.float64)
            last_kept = tf.reduce_sum(tf.cast(is_kept, tf.int32)) - 1
            return tf.where(probs >= ranked[last_kept], scores, -math.inf)

        return tf.cond(params.top_p < 1, nucleus, lambda: scores)


# Those that may change the best token run first, and then the others, each in this order.
LOGITS_PROCESSORS: tuple[LogitsProcessor, ...] = (
    RepetitionPenaltyLogitsProcessor(),
    TemperatureLogitsWarper(),
    TopKLogitsWarper(),
    TopPLogitsWarper(),
)


def draw_seeds(seed: tf.Tensor) -> tf.Tensor:
    """Returns `seed` `[rows]` with a random seed in the place of each negative one."""
    # The raw op, because `tf.random` would bake in the exporting process's global seed.
    fresh = tf.raw_ops.RandomUniformInt(shape=tf.shape(seed), minval=0, maxval=2**31 - 1)
    return tf.where(seed < 0, fresh, seed)


def sample(
    logits: tf.Tensor,
    params: SamplingParams,
    input_ids: tf.Tensor,
    length: tf.Tensor,
    forced_first_id: int | None = None,
) -> tf.Tensor:
    """Returns each row's next token `[rows]`, from `logits` `[rows, vocab_size]`.

    `input_ids[row, :length[row]]` is a row's prompt and completion so far. A row that has only its
    decoder's start token gets `forced_first_id`, if there is one.

    Plain greedy rows share one argmax. The others go through the processors one row at a time.
    """
    needs_processing = params.temperature > 0
    for_all_rows, for_sampled_rows = [], []
    for processor in LOGITS_PROCESSORS:
        changes_argmax = processor.changes_argmax(params)
        if changes_argmax is None:
            for_sampled_rows.append(processor)
        else:
            for_all_rows.append(processor)
            needs_processing |= changes_argmax

    def next_row(remaining: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        row = remaining[0]
        row_params = SamplingParams(*(option[row] for option in params))
        row_length = length[row]
        row_ids = input_ids[row, :row_length]
        scores = _process(for_all_rows, row_ids, logits[row], row_params)

        def sampled() -> tf.Tensor:
            warped = _process(for_sampled_rows, row_ids, scores, row_params)
            return _gumbel_max(warped, row_params.seed, row_length)

        token = tf.cond(
            row_params.temperature > 0, sampled, lambda: tf.argmax(scores, output_type=tf.int32)
        )
        return remaining[1:], assign(tokens, remaining[:1], token)

    greedy = tf.argmax(logits, 1, output_type=tf.int32)
    _, tokens = loop(
        lambda remaining, _: tf.size(remaining) > 0, next_row, positions(needs_processing), greedy
    )
    if forced_first_id is None:
        return tokens
    # As a logits processor, this would take every row's first step off the shared argmax.
    return tf.where(tf.equal(length, 1), forced_first_id, tokens)


def _process(
    processors: Sequence[LogitsProcessor],
    input_ids: tf.Tensor,
    scores: tf.Tensor,
    params: SamplingParams,
) -> tf.Tensor:
    """Returns one row's `scores` `[vocab_size]` after each of the `processors`."""
    for processor in processors:
        scores = processor(input_ids, scores, params)
    return scores


def _gumbel_max(scores: tf.Tensor, seed: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    """Draws one token from the softmax of `scores` `[vocab_size]`, by its seed and position.

    The best score plus Gumbel noise is an exact sample. Unlike a walk along the cumulative
    distribution, it changes under rounding only where the top two nearly tie.
    """
    uniform = tf.random.stateless_uniform([tf.size(scores)], [seed, position], alg="philox")
    noise = -tf.math.log(-tf.math.log(uniform + _HALF_UNIFORM_STEP))
    return tf.argmax(scores + noise, output_type=tf.int32)
