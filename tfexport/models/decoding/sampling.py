"""Chooses each row's next token. The tuned and the traced graphs share this one step.

The logits processors run first. Then a row that samples has its scores warped, in Transformers'
order. Each warper takes one row's `scores` `[vocab_size]` and `params` of scalars.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from tfexport.models.decoding.logits_processors import MAX_SCORE, process
from tfexport.models.decoding.rules import Rules, has_rules
from tfexport.models.tuned.layers import loop
from tfexport.ops.ragged import assign, positions

# A uniform float32 is one of 2**23 values from 0 up. Half a step centres each of them in its
# interval, and so avoids 0.
_HALF_UNIFORM_STEP = 2.0**-24


class SamplingParams(NamedTuple):
    """Holds the sampling options, each `[rows]`, or each a scalar for a single row."""

    # A row whose temperature is 0 is greedy.
    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    min_p: tf.Tensor
    # A seed is never negative here; see `draw_seeds`.
    seed: tf.Tensor
    # All other options, as `rules.pack` gives them. This one has a second axis.
    rules: tf.Tensor


def temperature_warper(scores: tf.Tensor, params: SamplingParams) -> tf.Tensor:
    """Divides the scores by the temperature."""
    # With the best score at 0, a tiny temperature cannot make it overflow.
    return (scores - tf.reduce_max(scores)) / params.temperature


def top_k_warper(scores: tf.Tensor, params: SamplingParams) -> tf.Tensor:
    """Keeps the `top_k` best tokens and those that tie with them. A `top_k` of 0 keeps all."""
    threshold = tf.cond(
        (params.top_k > 0) & (params.top_k < tf.size(scores)),
        lambda: tf.math.top_k(scores, params.top_k).values[-1],
        lambda: tf.constant(-math.inf),
    )
    return tf.where(scores >= threshold, scores, -math.inf)


def top_p_warper(scores: tf.Tensor, params: SamplingParams) -> tf.Tensor:
    """Keeps the fewest best tokens whose probabilities reach `top_p`."""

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


def min_p_warper(scores: tf.Tensor, params: SamplingParams) -> tf.Tensor:
    """Keeps the tokens that are at least `min_p` times as likely as the best, whose score is 0."""
    return tf.where(scores >= tf.math.log(params.min_p), scores, -math.inf)


LOGITS_WARPERS = (temperature_warper, top_k_warper, top_p_warper, min_p_warper)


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
    end_ids: tuple[int, ...],
) -> tf.Tensor:
    """Returns each row's next token `[rows]`, from `logits` `[rows, vocab_size]`.

    `input_ids[row, :length[row]]` is a row's prompt and completion so far. Plain greedy rows share
    one argmax. The others are worked out one row at a time.
    """
    is_processed = has_rules(params.rules)

    def next_row(remaining: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        row = remaining[0]
        row_params = SamplingParams(*(option[row] for option in params))
        row_length = length[row]
        row_logits = logits[row]

        def processed() -> tf.Tensor:
            rules = Rules.unpack(row_params.rules, end_ids)
            scores = process(input_ids[row, :row_length][None], row_logits[None], rules)[0]
            # A row that bans every token must not fail the rows that share its batch.
            return tf.where(tf.reduce_max(scores) > -math.inf, scores, -MAX_SCORE)

        scores = tf.cond(is_processed[row], processed, lambda: row_logits)

        def sampled() -> tf.Tensor:
            warped = scores
            for warper in LOGITS_WARPERS:
                warped = warper(warped, row_params)
            return _gumbel_max(warped, row_params.seed, row_length)

        token = tf.cond(
            row_params.temperature > 0, sampled, lambda: tf.argmax(scores, output_type=tf.int32)
        )
        return remaining[1:], assign(tokens, remaining[:1], token)

    greedy = tf.argmax(logits, 1, output_type=tf.int32)
    one_by_one = positions(is_processed | (params.temperature > 0))
    _, tokens = loop(lambda remaining, _: tf.size(remaining) > 0, next_row, one_by_one, greedy)
    return tokens


def _gumbel_max(scores: tf.Tensor, seed: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    """Draws one token from the softmax of `scores` `[vocab_size]`, by its seed and position.

    The best score plus Gumbel noise is an exact sample. Unlike a walk along the cumulative
    distribution, it changes under rounding only where the top two nearly tie.
    """
    uniform = tf.random.stateless_uniform([tf.size(scores)], [seed, position], alg="philox")
    noise = -tf.math.log(-tf.math.log(uniform + _HALF_UNIFORM_STEP))
    return tf.argmax(scores + noise, output_type=tf.int32)
