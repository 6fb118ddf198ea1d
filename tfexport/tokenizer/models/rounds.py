"""BPE in a few rounds, each of which makes many merges in every word at once.

BPE makes one merge at a time, the lowest rank first. While a pair waits, only merges of a lower
rank happen. So a pair can merge now if no such merge could take either of its tokens: neither
with a neighbour, nor with anything that the neighbour can grow into by then. The stretches that
are not done after the last round are merged one pair at a time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.ops.ragged import (
    Runs,
    assign_runs,
    between,
    choose,
    following,
    gather_runs,
    positions,
    previous,
    scatter,
    select,
    splits_of,
    take,
    to_bytes,
)
from tfexport.ops.resources import Stored, Table
from tfexport.tokenizer.models.merges import Merge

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
        self._sizes = Stored([1] * 256 + [len(left + right) for left, right in merges] + [0])
        self._no_size = 256 + len(merges)

    def __call__(self, words: tf.Tensor, one_by_one: Callable[[tf.Tensor], Runs]) -> Runs:
        """Each word's tokens by number. `one_by_one` gives the same, more slowly."""
        data = to_bytes(tf.strings.reduce_join(tf.concat([words, [""]], 0), separator="\0"))
        is_end = scatter(tf.cumsum(tf.strings.length(words) + 1) - 1, True, tf.size(data))
        codes = tf.where(is_end, 256, tf.cast(data, tf.int32))
        facts = take(self._of_bytes, codes * 257 + following(codes, 256))
        state = _State(tf.where(is_end, _NONE, codes), facts, _field(facts, 0), tf.constant(0))
        numbers, facts, rank, done = self._repeat(state, _SPARSE)
        left = _with_pairs(splits := _word_splits(numbers), rank)
        later, facts = (gather_runs(values, splits, left)[0] for values in (numbers, facts))
        state = self._repeat(_State(later, facts, _field(facts, 0), done), tf.int32.max)
        later = self._finished(state, tf.strings.reduce_join(tf.gather(words, left)), one_by_one)
        numbers, splits = assign_runs((numbers, splits), left, (later, _word_splits(later)))
        return select(numbers, numbers < _NONE), splits - tf.range(tf.size(splits))

    def _finished(
        self, state: _State, joined: tf.Tensor, one_by_one: Callable[[tf.Tensor], Runs]
    ) -> tf.Tensor:
        """A token that no neighbour can take, however that grows, parts the text on its sides."""
        numbers, facts, rank, _ = state
        from_left, from_right = (tf.minimum(rank, _field(facts, i)) < _NONE for i in (1, 2))
        is_final = ~(previous(from_left, False) | from_right)
        parts = positions(tf.concat([is_final | previous(is_final, True), [True]], 0))
        offsets = splits_of(take(self._sizes, tf.minimum(numbers, self._no_size)))
        unfinished = _with_pairs(parts, rank)
        start, end = (take(offsets, take(parts, unfinished + i)) for i in (0, 1))
        return assign_runs((numbers, parts), unfinished, one_by_one(between(joined, start, end)))[0]

    def _repeat(self, state: _State, sparse: int) -> _State:
        def goes_on(state: _State) -> tf.Tensor:
            pairs = tf.reduce_sum(tf.cast(state.rank < _NONE, tf.int32))
            few = tf.maximum(tf.size(state.rank) // sparse, _FEW_PAIRS)
            return (pairs > few) & (state.rounds < _ROUNDS)

        shapes = _State._make(map(tf.TensorShape, ([None], [None], [None], [])))
        return tf.while_loop(goes_on, lambda state: [self._round(state)], [state], [shapes])[0]

    def _round(self, state: _State) -> _State:
        numbers, facts, rank, rounds = state
        # For each pair, the lowest rank at which it can take its right token, and its left.
        takes_right, takes_left = (
            tf.minimum(rank, tf.maximum(grown, beside(tf.minimum(rank, grown), _NONE)))
            for grown, beside in ((_field(facts, 1), previous), (_field(facts, 2), following))
        )
        is_free = (rank < previous(takes_right, _NONE)) & (facts >= 0)
        is_free = _through_runs(is_free, tf.equal(rank, previous(rank, _NONE)) & (rank < _NONE))
        merges = is_free & (rank <= following(takes_left, _NONE))
        numbers = select(choose(merges, rank, numbers), ~previous(merges, False))
        wide = tf.cast(numbers, tf.int64)
        facts = self._of_pair.lookup(wide * (1 << _BITS) + following(wide, _NONE))
        return _State(numbers, facts, _field(facts, 0), rounds + 1)


def _word_splits(numbers: tf.Tensor) -> tf.Tensor:
    return tf.concat([[0], positions(tf.equal(numbers, _NONE)) + 1], 0)


def _with_pairs(splits: tf.Tensor, rank: tf.Tensor) -> tf.Tensor:
    """The runs that still hold a pair to merge."""
    return tf.unique(tf.searchsorted(splits[1:], positions(rank < _NONE), side="right")).y


def _through_runs(is_free: tf.Tensor, repeats: tf.Tensor) -> tf.Tensor:
    """In a run of one token, every other pair follows the first. Each turn doubles the reach."""

    def shifted(mask: tf.Tensor, distance: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.zeros([distance], tf.bool), mask], 0)[:-distance]

    def reach(distance: tf.Tensor, is_free: tf.Tensor, repeats: tf.Tensor) -> tuple[tf.Tensor, ...]:
        repeats &= shifted(repeats, distance)
        return 2 * distance, is_free | repeats & shifted(is_free, 2 * distance), repeats

    shapes = tuple(map(tf.TensorShape, ([], [None], [None])))
    return tf.while_loop(lambda *x: tf.reduce_any(x[2]), reach, (1, is_free, repeats), shapes)[1]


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
