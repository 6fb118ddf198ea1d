"""BPE in a few rounds, each of which makes many merges in every word at once.

BPE makes one merge at a time, the lowest rank first. While a pair waits, only merges of a lower
rank happen. So a pair can merge now if no such merge could take either of its tokens: neither
with a neighbour, nor with anything that the neighbour can grow into by then. Words that are not
done after the last round are left to the caller.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.tokenizer.flat import (
    Runs,
    assign_runs,
    choose,
    following,
    gather_runs,
    positions,
    previous,
    scatter,
    select,
    take,
    to_bytes,
)
from tfexport.tokenizer.models.merges import Merge
from tfexport.tokenizer.resources import Stored, Table

# A token's number is its byte, or 256 plus the rank of its merge. This one is no token: it ends
# each word, and is the rank of a pair that never merges.
_BITS = 21
_NONE = (1 << _BITS) - 1
_NO_PAIR = (1 << 3 * _BITS) - 1
_ROUNDS = 10
# With fewer pairs than this left to merge, a round costs more than it saves.
_FEW_PAIRS = 48
# With more tokens than this for each such pair, most words are done, and are set aside.
_SPARSE = 10


class _State(NamedTuple):
    """The words' tokens end to end, with the facts and the rank of each one and the next."""

    numbers: tf.Tensor
    facts: tf.Tensor
    rank: tf.Tensor
    rounds: tf.Tensor


class Rounds:
    def __init__(self, merges: Sequence[Merge]) -> None:
        facts = _facts(merges)
        self._of_pair = Table(facts, _NO_PAIR, tf.int64, tf.int64)
        of_bytes = np.full((257, 257), _NO_PAIR)
        for key, packed in facts.items():
            if key >> _BITS < 256 and key & _NONE < 256:
                of_bytes[key >> _BITS, key & _NONE] = packed
        self._of_bytes = Stored(of_bytes.ravel())

    def __call__(self, words: tf.Tensor) -> tuple[Runs, tf.Tensor]:
        """Each word's tokens by number, and the words for which they are not final."""
        data = to_bytes(tf.strings.reduce_join(tf.concat([words, [""]], 0), separator="\0"))
        is_end = scatter(tf.cumsum(tf.strings.length(words) + 1) - 1, True, tf.size(data))
        codes = tf.where(is_end, 256, tf.cast(data, tf.int32))
        facts = take(self._of_bytes, codes * 257 + following(codes, 256))
        state = _State(tf.where(is_end, _NONE, codes), facts, _field(facts, 0), tf.constant(0))
        (numbers, facts, _, done), splits, left = self._repeat(state, _SPARSE)
        later, facts = (gather_runs(values, splits, left)[0] for values in (numbers, facts))
        state = _State(later, facts, _field(facts, 0), done)
        (later, *_), later_splits, unfinished = self._repeat(state, tf.int32.max)
        numbers, splits = assign_runs((numbers, splits), left, (later, later_splits))
        runs = select(numbers, numbers < _NONE), splits - tf.range(tf.size(splits))
        return runs, tf.gather(left, unfinished)

    def _repeat(self, state: _State, sparse: int) -> tuple[_State, tf.Tensor, tf.Tensor]:
        """The state after some rounds, the words' splits, and the words that are not done."""

        def goes_on(state: _State) -> tf.Tensor:
            pairs = tf.reduce_sum(tf.cast(state.rank < _NONE, tf.int32))
            few = tf.maximum(tf.size(state.rank) // sparse, _FEW_PAIRS)
            return (pairs > few) & (state.rounds < _ROUNDS)

        shapes = _State._make(map(tf.TensorShape, ([None], [None], [None], [])))
        (state,) = tf.while_loop(goes_on, lambda state: [self._round(state)], [state], [shapes])
        ends = positions(tf.equal(state.numbers, _NONE))
        unfinished, _ = tf.unique(tf.searchsorted(ends, positions(state.rank < _NONE)))
        return state, tf.concat([[0], ends + 1], 0), unfinished

    def _round(self, state: _State) -> _State:
        numbers, facts, rank, rounds = state
        # For each pair, the lowest rank at which it can take its right token, and its left.
        takes_right, takes_left = (
            tf.minimum(rank, tf.maximum(grown, beside(tf.minimum(rank, grown), _NONE)))
            for grown, beside in ((_field(facts, 1), previous), (_field(facts, 2), following))
        )
        is_free = (rank < previous(takes_right, _NONE)) & (facts >= 0)
        # In a run of one token, every other pair follows the first.
        repeats = tf.equal(rank, previous(rank, _NONE))
        for distance in (1, 2, 4):
            repeats &= previous(repeats, False, distance)
            is_free |= repeats & previous(is_free, False, 2 * distance)
        merges = is_free & (rank <= following(takes_left, _NONE))
        numbers = select(choose(merges, rank, numbers), ~previous(merges, False))
        wide = tf.cast(numbers, tf.int64)
        facts = self._of_pair.lookup(wide * (1 << _BITS) + following(wide, _NONE))
        return _State(numbers, facts, _field(facts, 0), rounds + 1)


def _field(facts: tf.Tensor, index: int) -> tf.Tensor:
    shifted = tf.bitwise.right_shift(facts, index * _BITS) if index else facts
    return tf.bitwise.bitwise_and(tf.cast(shifted, tf.int32), _NONE)


def _facts(merges: Sequence[Merge]) -> dict[int, int]:
    """For each pair of tokens, three ranks in one number.

    They are the pair's own, the lowest once its left token has grown to the left, and the lowest
    once its right one has grown to the right. The number is negative if the result has a merge
    of a lower rank than its own, which it would offer too early if it were made ahead of time.
    """
    number = {bytes([byte]): byte for byte in range(256)}
    number |= {left + right: rank for rank, (left, right) in enumerate(merges, 256)}
    parts = {number[left + right]: (number[left], number[right]) for left, right in merges}
    hasty = {part for rank, pair in parts.items() for part in pair if part > rank}
    facts: dict[int, int] = {}

    def lower(left: int, right: int, index: int, rank: int) -> None:
        key, shift = left << _BITS | right, index * _BITS
        # Merges come in order, so the first rank is the lowest.
        if (packed := facts.get(key, _NO_PAIR)) >> shift & _NONE == _NONE:
            facts[key] = packed - (_NONE - rank << shift)

    for rank, (left, right) in parts.items():
        lower(left, right, 0, rank)
        inner = left
        while inner in parts:
            lower(inner := parts[inner][1], right, 1, rank)
        inner = right
        while inner in parts:
            lower(left, inner := parts[inner][0], 2, rank)
    for left, right in map(parts.__getitem__, hasty):
        facts[left << _BITS | right] -= 1 << 63
    return facts
