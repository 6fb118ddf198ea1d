"""Unigram's search: a step for each character of the longest word, with all words side by side.

How a sum rounds depends on the score so far, so a word's parts cannot be searched apart.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.ops.ragged import choose, declared, lengths_of, scatter, select, splits_of, take
from tfexport.tokenizer.description import Unigram

NO_PIECE = 0
# While few words are going, the time goes to starting ops. A leap needs three for each step.
_LEAP_STEPS, _LEAP_WORDS = 48, 128


class _State(NamedTuple):
    step: tf.Tensor
    # For each word, the best scores from here on, and the last length of those past here.
    best: tf.Tensor
    came: tf.Tensor
    # A list of what `last_lengths` gives, in the order of the steps.
    chosen: tf.Tensor


class Search:
    """A row of `scores` has those of a piece's starts by length, and row `NO_PIECE` has none.

    `longest` is the row of the longest piece at each character, and `word` that character's word.
    """

    def __init__(
        self,
        model: Unigram,
        scores: tf.Tensor,
        longest: tf.Tensor,
        splits: tf.Tensor,
        word: tf.Tensor,
    ) -> None:
        self._model, self._scores = model, scores
        self._width = max(len(text) for text, _, _ in model.pieces)
        self._nothing = tf.constant(-np.inf, model.dtype)
        # With the longest word first, those still going are always the first few.
        lengths = lengths_of(splits)
        order = tf.argsort(lengths, direction="DESCENDING")
        self._words, self._steps = tf.size(order), tf.maximum(tf.reduce_max(lengths), 0)
        self._going = tf.searchsorted(-tf.gather(lengths, order), -tf.range(self._steps))
        self._turns = splits_of(self._going)
        step_of = tf.range(tf.size(word)) - take(splits, word)
        rank = take(tf.math.invert_permutation(order), word)
        self._slot = take(self._turns, step_of) + rank
        self._longest = tf.reshape(scatter(self._slot, longest, tf.size(word)), [-1])
        self._reach = tf.tile([tf.range(1, self._width + 1)], [self._words, 1])
        self._first_leap = tf.reduce_sum(tf.cast(self._going > _LEAP_WORDS, tf.int32))

    def last_lengths(self) -> tf.Tensor:
        """For each character, the length of the last piece on the best path that ends with it."""
        came = tf.zeros([self._words, self._width], tf.int32)
        best = tf.where(
            came + tf.range(self._width) > 0, self._nothing, tf.zeros_like(self._nothing)
        )
        typed = {"element_dtype": tf.int32, "element_shape": [-1]}
        chosen = tf.raw_ops.EmptyTensorList(max_num_elements=-1, **typed)
        state = _State(tf.constant(0), best, came, _push(chosen, tf.zeros([0], tf.int32)))

        def is_going(state: _State) -> tf.Tensor:
            return state.step < self._steps

        # Loops in turn, since an untaken branch of a `cond` would cost time at every step.
        def leaps_and_steps(state: _State) -> _State:
            state = self._loop(self._may_leap, self._leap, state)
            return self._loop(lambda x: is_going(x) & ~self._may_leap(x), self._advance, state)

        is_long = self._steps - self._first_leap >= _LEAP_STEPS
        crowded = tf.where(is_long, self._first_leap, self._steps)
        state = self._loop(lambda x: x.step < crowded, self._advance, state)
        state = self._loop(is_going, leaps_and_steps, state)
        found, _ = tf.raw_ops.TensorListConcatV2(
            input_handle=state.chosen, leading_dims=tf.zeros([0], tf.int64), **typed
        )
        return take(declared(found), self._slot)

    def _loop(self, condition: Any, body: Any, state: _State) -> _State:
        matrix, scalar = tf.TensorShape([None, self._width]), tf.TensorShape([])
        return _State(
            *tf.while_loop(
                lambda *parts: condition(_State(*parts)),
                lambda *parts: tuple(body(_State(*parts))),
                tuple(state),
                shape_invariants=(scalar, matrix, matrix, scalar),
                parallel_iterations=1,
            )
        )

    def _advance(self, state: _State) -> _State:
        step, best, came, chosen = state
        count = self._going[step]
        here, ahead = best[:count, :1], best[:count, 1:]
        if reset_at := self._model.reset_at:
            shift = tf.where(tf.abs(here) > reset_at, here, 0.0)
            here, ahead = here - shift, ahead - shift
        scores = here + tf.gather(
            self._scores, tf.slice(self._longest, [self._turns[step]], [count])
        )
        # These ops copy rows whole. `tf.pad`, and `tf.where` on unequal shapes, go value by value.
        ahead = tf.concat([ahead, tf.fill([count, 1], self._nothing)], 1)
        came = tf.concat([came[:count, 1:], tf.zeros([count, 1], tf.int32)], 1)
        came = choose(scores > ahead, self._reach[:count], came)
        return _State(step + 1, tf.maximum(scores, ahead), came, _push(chosen, came[:, 0]))

    def _may_leap(self, state: _State) -> tf.Tensor:
        fits = state.step + _LEAP_STEPS <= self._steps
        if not (reset_at := self._model.reset_at):
            return fits
        # No score may come near its reset, which only `_advance` does.
        scores = (self._model.unknown_score, *(score for _, _, score in self._model.pieces))
        margin = (_LEAP_STEPS + 2 * self._width) * max(map(abs, scores))
        count = tf.reduce_sum(self._going[state.step : state.step + 1])
        return fits & tf.reduce_all(tf.abs(state.best[:count, 0]) < reset_at - margin)

    def _leap(self, state: _State) -> _State:
        """The same sums as `_advance`, in a frame of fixed places with the words as its columns."""
        step, size, width = state.step, _LEAP_STEPS, self._width
        going, turns = (tf.slice(x, [step], [size])[:, None] for x in (self._going, self._turns))
        count = going[0, 0]
        is_going = (words := tf.range(count)) < going
        own = tf.gather(self._longest, turns + tf.minimum(words, going - 1))
        scores = tf.transpose(tf.gather(self._scores, tf.where(is_going, own, NO_PIECE)), [0, 2, 1])

        def framed(values: tf.Tensor, fill: Any) -> tf.Tensor:
            """Each step's values by length, moved to the places where those pieces end."""
            wide = tf.pad(values, [[0, 0], [1, size], [0, 0]], constant_values=fill)
            kept = tf.reshape(wide, [-1, count])[: size * (size + width)]
            return tf.reshape(kept, [size, size + width, count])

        start = tf.transpose(state.best[:count])
        best = start = tf.pad(start, [[0, size], [0, 0]], constant_values=self._nothing)
        for place, row in enumerate(tf.unstack(framed(scores, self._nothing), size)):
            best = tf.maximum(best, tf.nn.bias_add(row, tf.gather(best, place)))

        # Of pieces that tie, the one that starts first, and so the longest, wins.
        reach = np.arange(1, width + 1, dtype=np.int32)
        ends = tf.gather(best, np.arange(size)[:, None] + reach)
        wins = tf.cast(tf.equal(best[:size, None] + scores, ends), tf.int32) * reach[:, None]
        earlier = tf.pad(tf.transpose(state.came[:count]), [[0, size], [0, 0]])
        earlier *= tf.cast(tf.equal(start, best), tf.int32)
        came = tf.maximum(earlier, tf.reduce_max(framed(wins, 0), 0))
        chosen = _push(state.chosen, select(came[1 : size + 1], is_going))
        rest = (tf.ensure_shape(tf.transpose(x[size:]), [None, width]) for x in (best, came))
        return _State(step + size, next(rest), next(rest), chosen)


def _push(items: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.TensorListPushBack(input_handle=items, tensor=values)
