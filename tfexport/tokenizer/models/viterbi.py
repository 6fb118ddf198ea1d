"""Runs Unigram's search: a step for each character of the longest word, with all words at once.

How a sum rounds depends on the score so far, so a word's parts cannot be searched apart.

In the shapes here, `width` is the length of the longest piece, in characters. A word is *active*
at a step if it still has a character there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.ops.ragged import (
    choose,
    lengths_of,
    scatter,
    select,
    splits_of,
    take,
    with_known_rank,
)
from tfexport.tokenizer.description import Unigram

NO_PIECE = 0
# While few words are active, the time goes to starting ops. So steps then run in unrolled blocks,
# which need only three ops for each step.
_BLOCK_STEPS = 48
_MAX_WORDS_IN_BLOCK = 128


class _State(NamedTuple):
    # How many characters of each word have been searched, a scalar.
    step: tf.Tensor
    # The best score so far of a path to each place from `step` on, `[active words, width]`.
    best_scores: tf.Tensor
    # The length of the last piece on each of those paths, `[active words, width]`.
    best_lengths: tf.Tensor
    # A tensor list of what `last_lengths` gives, in the order of the steps.
    final_lengths: tf.Tensor


class Viterbi:
    """This is the forward pass of the Viterbi algorithm over one batch of words."""

    def __init__(
        self,
        model: Unigram,
        scores: tf.Tensor,
        score_rows: tf.Tensor,
        splits: tf.Tensor,
        word_of_character: tf.Tensor,
    ) -> None:
        """Lays the characters out by step.

        A row of `scores`, `[pieces, width]`, holds the scores of one piece's prefixes by length,
        and row `NO_PIECE` holds only minus infinity. `score_rows`, `[characters]`, is the row of
        the longest piece that starts at each character. `splits`, `[words + 1]`, and
        `word_of_character`, `[characters]`, both divide the characters into words.
        """
        self._model = model
        self._scores = scores
        self._width = max(len(text) for text, _, _ in model.pieces)
        self._no_score = tf.constant(-np.inf, model.dtype)
        # With the longest word first, the active words are always the first few.
        lengths = lengths_of(splits)
        order = tf.argsort(lengths, direction="DESCENDING")
        self._num_words = tf.size(order)
        self._num_steps = tf.maximum(tf.reduce_max(lengths), 0)
        self._num_active = tf.searchsorted(-tf.gather(lengths, order), -tf.range(self._num_steps))
        self._step_splits = splits_of(self._num_active)
        step_of_character = tf.range(tf.size(word_of_character)) - take(splits, word_of_character)
        word_rank = take(tf.math.invert_permutation(order), word_of_character)
        # This is each character's index once the characters are sorted by step, and then by word.
        self._index_by_step = take(self._step_splits, step_of_character) + word_rank
        self._score_rows = tf.reshape(
            scatter(self._index_by_step, score_rows, tf.size(word_of_character)), [-1]
        )
        self._piece_lengths = tf.tile([tf.range(1, self._width + 1)], [self._num_words, 1])
        self._first_block_step = tf.reduce_sum(
            tf.cast(self._num_active > _MAX_WORDS_IN_BLOCK, tf.int32)
        )

    def last_lengths(self) -> tf.Tensor:
        """Returns the last piece's length on the best path to each character, `[characters]`."""
        zeros = tf.zeros([self._num_words, self._width], tf.int32)
        is_ahead = zeros + tf.range(self._width) > 0
        best_scores = tf.where(is_ahead, self._no_score, tf.zeros_like(self._no_score))
        list_type = {"element_dtype": tf.int32, "element_shape": [-1]}
        empty_list = tf.raw_ops.EmptyTensorList(max_num_elements=-1, **list_type)
        final_lengths = _push(empty_list, tf.zeros([0], tf.int32))
        state = _State(tf.constant(0), best_scores, zeros, final_lengths)

        def has_steps_left(state: _State) -> tf.Tensor:
            return state.step < self._num_steps

        def needs_single_step(state: _State) -> tf.Tensor:
            return has_steps_left(state) & ~self._may_run_block(state)

        # These are loops in turn, since an untaken branch of a `cond` would cost time at each step.
        def run_blocks_then_steps(state: _State) -> _State:
            state = self._loop(self._may_run_block, self._run_block, state)
            return self._loop(needs_single_step, self._run_step, state)

        has_block = self._num_steps - self._first_block_step >= _BLOCK_STEPS
        num_single_steps = tf.where(has_block, self._first_block_step, self._num_steps)
        state = self._loop(lambda state: state.step < num_single_steps, self._run_step, state)
        state = self._loop(has_steps_left, run_blocks_then_steps, state)
        lengths_by_step, _ = tf.raw_ops.TensorListConcatV2(
            input_handle=state.final_lengths, leading_dims=tf.zeros([0], tf.int64), **list_type
        )
        return take(with_known_rank(lengths_by_step), self._index_by_step)

    def _loop(
        self,
        condition: Callable[[_State], tf.Tensor],
        body: Callable[[_State], _State],
        state: _State,
    ) -> _State:
        """Runs a `tf.while_loop` over a state whose number of active words may shrink."""
        matrix = tf.TensorShape([None, self._width])
        scalar = tf.TensorShape([])
        fields = tf.while_loop(
            lambda *fields: condition(_State(*fields)),
            lambda *fields: tuple(body(_State(*fields))),
            tuple(state),
            shape_invariants=(scalar, matrix, matrix, scalar),
            parallel_iterations=1,
        )
        return _State(*fields)

    def _run_step(self, state: _State) -> _State:
        """Returns the state after trying every piece that starts at one more character."""
        step, best_scores, best_lengths, final_lengths = state
        active = self._num_active[step]
        here = best_scores[:active, :1]
        ahead = best_scores[:active, 1:]
        if reset_at := self._model.reset_at:
            shift = tf.where(tf.abs(here) > reset_at, here, 0.0)
            here, ahead = here - shift, ahead - shift
        score_rows = tf.slice(self._score_rows, [self._step_splits[step]], [active])
        scores = here + tf.gather(self._scores, score_rows)
        # These ops copy rows whole. `tf.pad`, and `tf.where` on unequal shapes, go value by value.
        ahead = tf.concat([ahead, tf.fill([active, 1], self._no_score)], 1)
        best_lengths = tf.concat([best_lengths[:active, 1:], tf.zeros([active, 1], tf.int32)], 1)
        best_lengths = choose(scores > ahead, self._piece_lengths[:active], best_lengths)
        final_lengths = _push(final_lengths, best_lengths[:, 0])
        return _State(step + 1, tf.maximum(scores, ahead), best_lengths, final_lengths)

    def _may_run_block(self, state: _State) -> tf.Tensor:
        """Tells whether the next `_BLOCK_STEPS` steps may run as one block, as a scalar."""
        fits = state.step + _BLOCK_STEPS <= self._num_steps
        reset_at = self._model.reset_at
        if not reset_at:
            return fits
        # No score may come near its reset, which only `_run_step` does.
        scores = (self._model.unknown_score, *(score for _, _, score in self._model.pieces))
        margin = (_BLOCK_STEPS + 2 * self._width) * max(map(abs, scores))
        # A slice, unlike an index, also works after the last step.
        active = tf.reduce_sum(self._num_active[state.step : state.step + 1])
        return fits & tf.reduce_all(tf.abs(state.best_scores[:active, 0]) < reset_at - margin)

    def _run_block(self, state: _State) -> _State:
        """Returns the state after `_BLOCK_STEPS` steps, with the same sums as `_run_step` makes.

        It works on a fixed window of places with the words as columns, `[steps + width, words]`.
        """
        steps = _BLOCK_STEPS
        width = self._width
        num_active = tf.slice(self._num_active, [state.step], [steps])[:, None]
        step_starts = tf.slice(self._step_splits, [state.step], [steps])[:, None]
        num_words = num_active[0, 0]
        words = tf.range(num_words)
        is_active = words < num_active
        score_rows = tf.gather(self._score_rows, step_starts + tf.minimum(words, num_active - 1))
        score_rows = tf.where(is_active, score_rows, NO_PIECE)
        scores = tf.transpose(tf.gather(self._scores, score_rows), [0, 2, 1])

        def by_end_place(values: tf.Tensor, fill: tf.Tensor | int) -> tf.Tensor:
            """Moves each step's values from the pieces' lengths to the places where they end.

            It turns `[steps, width, words]` into `[steps, steps + width, words]`.
            """
            padded = tf.pad(values, [[0, 0], [1, steps], [0, 0]], constant_values=fill)
            kept = tf.reshape(padded, [-1, num_words])[: steps * (steps + width)]
            return tf.reshape(kept, [steps, steps + width, num_words])

        initial = tf.transpose(state.best_scores[:num_words])
        initial = tf.pad(initial, [[0, steps], [0, 0]], constant_values=self._no_score)
        best = initial
        for place, row in enumerate(tf.unstack(by_end_place(scores, self._no_score), steps)):
            best = tf.maximum(best, tf.nn.bias_add(row, tf.gather(best, place)))

        # Of pieces that tie, the one that starts first, and so the longest, wins.
        piece_lengths = np.arange(1, width + 1, dtype=np.int32)
        best_at_ends = tf.gather(best, np.arange(steps)[:, None] + piece_lengths)
        is_best = tf.equal(best[:steps, None] + scores, best_at_ends)
        new_lengths = tf.cast(is_best, tf.int32) * piece_lengths[:, None]
        old_lengths = tf.pad(tf.transpose(state.best_lengths[:num_words]), [[0, steps], [0, 0]])
        old_lengths *= tf.cast(tf.equal(initial, best), tf.int32)
        lengths = tf.maximum(old_lengths, tf.reduce_max(by_end_place(new_lengths, 0), 0))
        final_lengths = _push(state.final_lengths, select(lengths[1 : steps + 1], is_active))

        def after_block(window: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.transpose(window[steps:]), [None, width])

        return _State(state.step + steps, after_block(best), after_block(lengths), final_lengths)


def _push(tensor_list: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns the scalar handle of `tensor_list` with the vector `values` appended."""
    return tf.raw_ops.TensorListPushBack(input_handle=tensor_list, tensor=values)
