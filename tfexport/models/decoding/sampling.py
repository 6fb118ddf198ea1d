"""Chooses each row's next token: repetition penalty, temperature, top-k, top-p, in that order."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.tuned.layers import loop
from tfexport.ops.ragged import assign, positions


class Sampling(NamedTuple):
    """One value a row. `seed` is not negative."""

    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    repetition_penalty: tf.Tensor
    seed: tf.Tensor


def draw_seeds(seed: tf.Tensor) -> tf.Tensor:
    """Replace each negative seed with a random one."""
    # The raw op, because `tf.random` would bake in the exporting process's global seed.
    fresh = tf.raw_ops.RandomUniformInt(shape=tf.shape(seed), minval=0, maxval=2**31 - 1)
    return tf.where(seed < 0, fresh, seed)


def choose(
    logits: tf.Tensor, sampling: Sampling, history: tf.Tensor, length: tf.Tensor
) -> tf.Tensor:
    """The next ids. `history[row, :length[row]]` is the row's prompt and completion so far."""

    def next_row(waiting: tf.Tensor, chosen: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        row = waiting[0]
        own = Sampling(*(option[row] for option in sampling))
        scores = _penalize(logits[row], history[row, : length[row]], own.repetition_penalty)
        token = tf.cond(
            own.temperature > 0,
            lambda: _sample(scores, own, length[row]),
            lambda: tf.argmax(scores, output_type=tf.int32),
        )
        return waiting[1:], assign(chosen, waiting[:1], token)

    greedy = tf.argmax(logits, 1, output_type=tf.int32)
    others = positions((sampling.temperature > 0) | tf.not_equal(sampling.repetition_penalty, 1))
    return loop(lambda waiting, _: tf.size(waiting) > 0, next_row, others, greedy)[1]


def _penalize(scores: tf.Tensor, seen: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    old = tf.gather(scores, seen)
    new = tf.where(old > 0, old / penalty, old * penalty)
    return assign(scores, seen, tf.clip_by_value(new, -1e37, 1e37))


def _sample(scores: tf.Tensor, own: Sampling, position: tf.Tensor) -> tf.Tensor:
    scores = (scores - tf.reduce_max(scores)) / own.temperature
    size = tf.size(scores)
    floor = tf.cond(
        (own.top_k > 0) & (own.top_k < size),
        lambda: tf.math.top_k(scores, own.top_k).values[-1],
        lambda: tf.constant(-float("inf")),
    )
    scores = tf.where(scores >= floor, scores, -float("inf"))
    scores = tf.cond(own.top_p < 1, lambda: _nucleus(scores, own.top_p), lambda: scores)
    # The best score plus Gumbel noise is an exact sample. Unlike a walk along the cumulative
    # distribution, it changes under rounding only where the top two nearly tie.
    uniform = tf.random.stateless_uniform([size], [own.seed, position], alg="philox")
    # The half step centres each of the 2**23 values in its interval, and so avoids 0.
    noise = -tf.math.log(-tf.math.log(uniform + 2.0**-24))
    return tf.argmax(scores + noise, output_type=tf.int32)


def _nucleus(scores: tf.Tensor, top_p: tf.Tensor) -> tf.Tensor:
    """Keep the fewest best tokens whose probabilities reach `top_p`."""
    chances = tf.nn.softmax(scores)
    # Tokens this rare sum to less than what is cut, so only the others need sorting.
    rare = (1 - top_p) / tf.cast(2 * tf.size(scores), tf.float32)
    ranked = tf.sort(tf.gather(chances, positions(chances >= rare)), direction="DESCENDING")
    before = tf.cumsum(tf.cast(ranked, tf.float64), exclusive=True)
    last = tf.reduce_sum(tf.cast(before < tf.cast(top_p, tf.float64), tf.int32)) - 1
    return tf.where(chances >= ranked[last], scores, -float("inf"))
