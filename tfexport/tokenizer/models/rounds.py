"""Runs BPE in a few rounds, each of which makes many merges in every word at once.

BPE makes one merge at a time, the lowest rank first. While a pair waits, only merges of a lower
rank happen. So a pair can merge now if no such merge could take either of its tokens: neither
with a neighbour, nor with anything that the neighbour can grow into by then. The chunks that
are not done after the last round are merged one pair at a time.

A token's *number* is its byte, or 256 plus the rank of its merge. Ranks count from 256 here, so
the rank of a pair is also the number of the token that it forms. Pair `i` is tokens `i` and
`i + 1`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.ops.ragged import (
    Ragged,
    assign_ragged,
    between,
    choose,
    following,
    gather_ragged,
    positions,
    previous,
    scatter,
    select,
    splits_of,
    take,
    to_bytes,
)
from tfexport.ops.resources import StoredArray, Table
from tfexport.tokenizer.models.merges import Merge

# A number or a rank takes this many bits, so that three fit in an int64 beside its sign.
_BITS = 21
# This number is no token: it ends each word, and is the rank of a pair that never merges.
_NONE = (1 << _BITS) - 1
# These are the fields of a pair's packed ranks: its own rank, the lowest once its left token has
# grown to the left, and the lowest once its right token has grown to the right.
_RANK, _RANK_GROWN_LEFT, _RANK_GROWN_RIGHT = range(3)
# These are the packed ranks of a pair that has `_NONE` in all three fields.
_NO_PAIR = (1 << 3 * _BITS) - 1
_SIGN_BIT = 1 << 63

_NUM_BYTES = 256
# The table of pairs of bytes has one more row and column, for the end of a word.
_END_CODE = _NUM_BYTES
_NUM_CODES = _NUM_BYTES + 1

_MAX_ROUNDS = 10
# With fewer pairs than this left to merge, a round costs more than it saves.
_FEW_PAIRS = 200
# With more tokens than this for each pair left to merge, most words are done, and are set aside.
_MAX_TOKENS_PER_PAIR = 20


class _State(NamedTuple):
    # The words' token numbers end to end, with `_NONE` after each word, `[tokens]`.
    numbers: tf.Tensor
    # The packed ranks of the pair that each token starts, `[tokens]`.
    packed_ranks: tf.Tensor
    # The `_RANK` field of `packed_ranks`, `[tokens]`.
    rank: tf.Tensor
    # How many rounds have run, a scalar.
    num_rounds: tf.Tensor


class MergeRounds:
    """This holds the ranks of all pairs of tokens, and merges words by them."""

    def __init__(self, merges: Sequence[Merge]) -> None:
        ranks_of_pair = _packed_ranks_by_pair(merges)
        self._ranks_of_pair = Table(ranks_of_pair, _NO_PAIR, tf.int64, tf.int64)
        ranks_of_bytes = np.full((_NUM_CODES, _NUM_CODES), _NO_PAIR)
        for key, packed in ranks_of_pair.items():
            left, right = key >> _BITS, key & _NONE
            if left < _NUM_BYTES and right < _NUM_BYTES:
                ranks_of_bytes[left, right] = packed
        self._ranks_of_bytes = StoredArray(ranks_of_bytes.ravel())
        # This holds each token's size in bytes by its number, and then 0 for the end of a word.
        self._sizes = StoredArray(
            [1] * _NUM_BYTES + [len(left + right) for left, right in merges] + [0]
        )
        self._last_size_index = _NUM_BYTES + len(merges)

    def __call__(self, words: tf.Tensor, merge_serially: Callable[[tf.Tensor], Ragged]) -> Ragged:
        """Returns the token numbers, `[tokens]`, and splits, `[words + 1]`, of `words`.

        `merge_serially` must give the same, and may be slower.
        """
        data = to_bytes(tf.strings.reduce_join(tf.concat([words, [""]], 0), separator="\0"))
        is_end = scatter(tf.cumsum(tf.strings.length(words) + 1) - 1, True, tf.size(data))
        codes = tf.where(is_end, _END_CODE, tf.cast(data, tf.int32))
        packed_ranks = take(self._ranks_of_bytes, codes * _NUM_CODES + following(codes, _END_CODE))
        state = _new_state(tf.where(is_end, _NONE, codes), packed_ranks, tf.constant(0))
        state = self._run_rounds(state, _MAX_TOKENS_PER_PAIR)

        # The rounds go on with only the words that still have a pair to merge.
        splits = _word_splits(state.numbers)
        unfinished = _runs_with_pairs(splits, state.rank)
        rest = _new_state(
            gather_ragged(state.numbers, splits, unfinished)[0],
            gather_ragged(state.packed_ranks, splits, unfinished)[0],
            state.num_rounds,
        )
        rest = self._run_rounds(rest, max_tokens_per_pair=tf.int32.max)
        rest_text = tf.strings.reduce_join(tf.gather(words, unfinished))
        finished = self._finish(rest, rest_text, merge_serially)
        numbers, splits = assign_ragged(
            (state.numbers, splits), unfinished, (finished, _word_splits(finished))
        )
        return select(numbers, numbers < _NONE), splits - tf.range(tf.size(splits))

    def _finish(
        self, state: _State, joined: tf.Tensor, merge_serially: Callable[[tf.Tensor], Ragged]
    ) -> tf.Tensor:
        """Returns the numbers, `[tokens]`, once the remaining pairs have merged one at a time.

        `joined` is the scalar text of the state's words. A token that no neighbour can take,
        however that grows, is final. The chunks between final tokens merge on their own.
        """
        numbers, packed_ranks, rank, _ = state
        may_take_right = tf.minimum(rank, _field(packed_ranks, _RANK_GROWN_LEFT)) < _NONE
        may_take_left = tf.minimum(rank, _field(packed_ranks, _RANK_GROWN_RIGHT)) < _NONE
        is_final = ~(previous(may_take_right, False) | may_take_left)
        chunk_splits = positions(tf.concat([is_final | previous(is_final, True), [True]], 0))
        offsets = splits_of(take(self._sizes, tf.minimum(numbers, self._last_size_index)))
        unfinished = _runs_with_pairs(chunk_splits, rank)
        start, end = (take(offsets, take(chunk_splits, unfinished + i)) for i in (0, 1))
        merged = merge_serially(between(joined, start, end))
        numbers, _ = assign_ragged((numbers, chunk_splits), unfinished, merged)
        return numbers

    def _run_rounds(self, state: _State, max_tokens_per_pair: int) -> _State:
        """Returns the state once few pairs are left to merge, or the rounds are used up."""

        def is_worth_a_round(state: _State) -> tf.Tensor:
            num_pairs = tf.reduce_sum(tf.cast(state.rank < _NONE, tf.int32))
            few = tf.maximum(tf.size(state.rank) // max_tokens_per_pair, _FEW_PAIRS)
            return (num_pairs > few) & (state.num_rounds < _MAX_ROUNDS)

        vector = tf.TensorShape([None])
        shapes = _State(vector, vector, vector, tf.TensorShape([]))
        (state,) = tf.while_loop(
            is_worth_a_round, lambda state: [self._round(state)], [state], [shapes]
        )
        return state

    def _round(self, state: _State) -> _State:
        """Returns the state after merging every pair whose tokens no earlier merge could take."""
        numbers, packed_ranks, rank, num_rounds = state

        def lowest_rank(field: int, neighbour: Callable[[tf.Tensor, int], tf.Tensor]) -> tf.Tensor:
            # A token grows outwards no sooner than the neighbouring pair can take it.
            grown = _field(packed_ranks, field)
            return tf.minimum(rank, tf.maximum(grown, neighbour(tf.minimum(rank, grown), _NONE)))

        # For each pair, these are the lowest ranks at which it can take its right token, and its
        # left.
        takes_right_at = lowest_rank(_RANK_GROWN_LEFT, previous)
        takes_left_at = lowest_rank(_RANK_GROWN_RIGHT, following)
        is_left_free = (rank < previous(takes_right_at, _NONE)) & (packed_ranks >= 0)
        is_repeat = tf.equal(rank, previous(rank, _NONE)) & (rank < _NONE)
        is_left_free = _spread_through_repeats(is_left_free, is_repeat)
        merges_now = is_left_free & (rank <= following(takes_left_at, _NONE))
        numbers = select(choose(merges_now, rank, numbers), ~previous(merges_now, False))
        as_int64 = tf.cast(numbers, tf.int64)
        keys = as_int64 * (1 << _BITS) + following(as_int64, _NONE)
        return _new_state(numbers, self._ranks_of_pair.lookup(keys), num_rounds + 1)


def _new_state(numbers: tf.Tensor, packed_ranks: tf.Tensor, num_rounds: tf.Tensor) -> _State:
    """Returns a state of these fields, with `rank`, `[tokens]`, taken from `packed_ranks`."""
    return _State(numbers, packed_ranks, _field(packed_ranks, _RANK), num_rounds)


def _word_splits(numbers: tf.Tensor) -> tf.Tensor:
    """Returns the splits, `[words + 1]`, of `numbers`, `[tokens]`, where `_NONE` ends a word."""
    return tf.concat([[0], positions(tf.equal(numbers, _NONE)) + 1], 0)


def _runs_with_pairs(splits: tf.Tensor, rank: tf.Tensor) -> tf.Tensor:
    """Returns the indices of the runs that still hold a pair to merge, `[unfinished runs]`.

    `splits`, `[runs + 1]`, divides `rank`, `[tokens]`, into runs.
    """
    return tf.unique(tf.searchsorted(splits[1:], positions(rank < _NONE), side="right")).y


def _spread_through_repeats(is_free: tf.Tensor, is_repeat: tf.Tensor) -> tf.Tensor:
    """Returns `is_free`, in which every other pair in a run of one token follows the run's first.

    `is_repeat` tells whether a pair is the same as the one before it. All are `[tokens]`. Each
    iteration doubles the distance that is covered.
    """

    def shifted(mask: tf.Tensor, distance: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.zeros([distance], tf.bool), mask], 0)[:-distance]

    def has_repeats(distance: tf.Tensor, is_free: tf.Tensor, is_repeat: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(is_repeat)

    def spread(
        distance: tf.Tensor, is_free: tf.Tensor, is_repeat: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        is_repeat &= shifted(is_repeat, distance)
        return 2 * distance, is_free | (is_repeat & shifted(is_free, 2 * distance)), is_repeat

    shapes = (tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([None]))
    _, is_free, _ = tf.while_loop(has_repeats, spread, (1, is_free, is_repeat), shapes)
    return is_free


def _field(packed_ranks: tf.Tensor, field: int) -> tf.Tensor:
    """Returns one of the three ranks of each pair, as int32. Both tensors are `[tokens]`."""
    shifted = tf.bitwise.right_shift(packed_ranks, field * _BITS) if field else packed_ranks
    return tf.bitwise.bitwise_and(tf.cast(shifted, tf.int32), _NONE)


def _pair_key(left: int, right: int) -> int:
    return (left << _BITS) | right


def _packed_ranks_by_pair(merges: Sequence[Merge]) -> dict[int, int]:
    """Returns the three ranks of each pair of tokens, packed in one number, by `_pair_key`.

    The number is negative if the pair's result has a merge of a lower rank than the pair's own,
    which the result would offer too early if it were made ahead of time.
    """
    number_of = {bytes([byte]): byte for byte in range(_NUM_BYTES)}
    number_of |= {left + right: rank for rank, (left, right) in enumerate(merges, _NUM_BYTES)}
    parts_of = {
        number_of[left + right]: (number_of[left], number_of[right]) for left, right in merges
    }
    packed_ranks: dict[int, int] = {}

    def record(left: int, right: int, field: int, rank: int) -> None:
        key = _pair_key(left, right)
        shift = field * _BITS
        packed = packed_ranks.get(key, _NO_PAIR)
        # Merges come in order, so the first rank is the lowest.
        if (packed >> shift) & _NONE == _NONE:
            packed_ranks[key] = packed - ((_NONE - rank) << shift)

    for rank, (left, right) in parts_of.items():
        record(left, right, _RANK, rank)
        suffix = left
        while suffix in parts_of:
            _, suffix = parts_of[suffix]
            record(suffix, right, _RANK_GROWN_LEFT, rank)
        prefix = right
        while prefix in parts_of:
            prefix, _ = parts_of[prefix]
            record(left, prefix, _RANK_GROWN_RIGHT, rank)

    has_earlier_merge = {part for rank, parts in parts_of.items() for part in parts if part > rank}
    for number in has_earlier_merge:
        packed_ranks[_pair_key(*parts_of[number])] -= _SIGN_BIT
    return packed_ranks
