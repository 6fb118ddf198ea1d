"""Lays the KV cache out in blocks of tokens, so that each row holds only as many as it needs.

A slot is one row of the cache. In each layer, a slot holds a run of consecutive blocks. The run
starts at the first token, unless the layer has a sliding window that has moved on. All runs lie end
to end in one tensor, by layer and then by slot. So a forward pass reads them with no copy.

Layers with the same window have the same runs. In shapes, `windows` counts the distinct windows,
and full attention is one of them.
"""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.tuned.spec import Spec
from tfexport.ops.ragged import row_of, spans, splits_of

# How many tokens a block holds. Smaller blocks waste less, and cost attention more products.
BLOCK_SIZE = 64
# This stands for the window of a layer with full attention.
_NO_WINDOW = 2**30


class Runs(NamedTuple):
    """Says which blocks each slot holds, by their numbers in it. Both are `[slots, windows]`."""

    first: tf.Tensor
    end: tf.Tensor


class Cache(NamedTuple):
    """Holds the keys and values that a decoder attends to."""

    # Each is `[blocks, kv_heads, block_size, head_dim]`.
    keys: tf.Tensor
    values: tf.Tensor
    runs: Runs
    # What `Decoder.memory` gives for cross-attention, or `()` if the model has no encoder.
    memory: tuple[tf.Tensor, ...]

    @property
    def block_size(self) -> tf.Tensor:
        """Returns how many tokens a block holds, a scalar."""
        return tf.shape(self.keys)[2]

    @property
    def num_slots(self) -> tf.Tensor:
        """Returns the number of slots, a scalar."""
        return tf.shape(self.runs.first)[0]


def cache_bytes_per_token(spec: Spec) -> int:
    """Returns the size of one token's keys and values, in all layers."""
    return 2 * len(spec.layers) * spec.key_value_heads * spec.head_dim * tf.float32.size


def _blocks_for(tokens: tf.Tensor, block_size: tf.Tensor | int) -> tf.Tensor:
    """Returns how many blocks a number of `tokens` takes, in the shape of `tokens`."""
    return (tokens + block_size - 1) // block_size


class CacheLayout:
    """Finds and moves the blocks in the caches of one stack.

    Its methods take `num_cached`, the tokens of each slot that have been run, and `reach`, the
    tokens that each must have room for in the next pass. Both are `[slots]`, or `[1]` for all.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.windows = list(dict.fromkeys(spec.sliding_windows))
        # Each layer's index among the `windows`.
        self.window_of_layer = [self.windows.index(window) for window in spec.sliding_windows]
        self._sizes = [min(window or _NO_WINDOW, _NO_WINDOW) for window in self.windows]

    def placeholder(self) -> Cache:
        """Returns a cache of one slot that holds nothing, for new slots to be taken from."""
        zeros = tf.zeros([1, self._spec.key_value_heads, BLOCK_SIZE, self._spec.head_dim])
        no_blocks = tf.zeros([1, len(self.windows)], tf.int32)
        return Cache(zeros, zeros, Runs(no_blocks, no_blocks), ())

    def empty(self, slots: tf.Tensor, capacity: tf.Tensor, memory: tuple[tf.Tensor, ...]) -> Cache:
        """Returns a cache of zeros for a number of `slots` that grow to `capacity` tokens each.

        Call `slide` before each pass over it.
        """
        # Blocks that divide the capacity evenly waste nothing.
        block_size = _blocks_for(capacity, _blocks_for(capacity, BLOCK_SIZE))
        end = _blocks_for(tf.minimum(tf.fill([slots, 1], capacity), self._sizes), block_size)
        runs = Runs(tf.zeros_like(end), end)
        spec = self._spec
        shape = [self._layer_splits(runs)[-1], spec.key_value_heads, block_size, spec.head_dim]
        # Not `tf.zeros`: the optimizer would merge the two, and both are written in place.
        keys = tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)
        values = tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)
        return Cache(keys, values, runs, memory)

    def slide(self, cache: Cache, num_cached: tf.Tensor, reach: tf.Tensor) -> Cache:
        """Moves the sliding windows of an `empty` cache on. Here both arguments are scalars."""
        if self.windows == [None]:
            return cache

        def moved() -> Cache:
            end = tf.maximum(cache.runs.end, _blocks_for(reach, cache.block_size))
            first = self._first_blocks(num_cached[None], cache.block_size) + tf.zeros_like(end)
            return self.take(cache, tf.range(cache.num_slots), Runs(first, end))

        has_room = self.has_room(cache.runs, num_cached[None], reach[None], cache.block_size)
        return tf.cond(has_room, lambda: cache, moved)

    def runs_for(self, num_cached: tf.Tensor, reach: tf.Tensor, capacity: tf.Tensor) -> Runs:
        """Returns the runs for `capacity` `[slots]` tokens, less those outside a window."""
        end = tf.minimum(capacity[:, None], tf.maximum(reach[:, None], self._sizes))
        return Runs(self._first_blocks(num_cached, BLOCK_SIZE), _blocks_for(end, BLOCK_SIZE))

    def has_room(
        self,
        runs: Runs,
        num_cached: tf.Tensor,
        reach: tf.Tensor,
        block_size: tf.Tensor | int = BLOCK_SIZE,
    ) -> tf.Tensor:
        """Tells, as a scalar, whether `runs` hold all that the next pass reads and writes."""
        has_start = runs.first <= self._first_blocks(num_cached, block_size)
        return tf.reduce_all(has_start & (reach[:, None] <= runs.end * block_size))

    def shortest_prefix(self, runs: Runs) -> tf.Tensor:
        """Returns the fewest tokens of each slot that another row can go on from, `[slots]`."""
        needed = tf.where(runs.first > 0, runs.first * BLOCK_SIZE + self._sizes - 1, 0)
        return tf.reduce_max(needed, 1)

    def size_in_tokens(self, runs: Runs) -> tf.Tensor:
        """Returns each slot's size in tokens, as the mean of all layers, `[slots]`."""
        blocks = tf.gather(runs.end - runs.first, self.window_of_layer, axis=1)
        return tf.reduce_sum(blocks, 1) * BLOCK_SIZE // len(self.window_of_layer)

    def take(self, cache: Cache, slots: tf.Tensor, runs: Runs) -> Cache:
        """Copies `slots` `[new slots]` of `cache` into a new cache that has these `runs`.

        A block that its slot did not hold is filled from another. That does no harm, since
        attention masks what lies past a row's end.
        """
        sources = self.block_indices(cache.runs, slots, runs)
        sources = tf.clip_by_value(sources, 0, tf.shape(cache.keys)[0] - 1)
        keys, values = (tf.gather(part, sources) for part in (cache.keys, cache.values))
        return Cache(keys, values, runs, cache.memory)

    def block_indices(self, held: Runs, slots: tf.Tensor, wanted: Runs) -> tf.Tensor:
        """Returns where the `wanted` blocks of `slots` `[k]` lie in a cache with the runs `held`.

        `wanted` has `k` slots. The result is a vector, by layer and then by slot.
        """
        origins = tf.gather(self.origins(held), slots, axis=1)
        first, end = (tf.reshape(origins + self._by_layer(x), [-1]) for x in wanted)
        return spans(first, end)

    def origins(self, runs: Runs) -> tf.Tensor:
        """Returns the index that each slot's block 0 has or would have, `[layers, slots]`."""
        counts = self._by_layer(runs.end - runs.first)
        starts = tf.cumsum(tf.reshape(counts, [-1]), exclusive=True)
        return tf.reshape(starts, tf.shape(counts)) - self._by_layer(runs.first)

    def blocks_of(
        self, runs: Runs, window: int | None, num_slots: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Lists the blocks that the first `num_slots` hold in a layer with this `window`.

        Returns each block's slot, and its number within that slot. Both are `[blocks]`.
        """
        first, end = (x[:num_slots, self.windows.index(window)] for x in runs)
        return row_of(splits_of(end - first)), spans(first, end)

    def bounds(self, runs: Runs, num_slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns where the first `num_slots` start and end in each layer, both `[layers]`."""
        starts = self._layer_splits(runs)[:-1]
        counts = self._by_layer((runs.end - runs.first)[:num_slots])
        return starts, starts + tf.reduce_sum(counts, 1)

    def _first_blocks(self, num_cached: tf.Tensor, block_size: tf.Tensor | int) -> tf.Tensor:
        """Returns the first block that each slot's next token attends to, `[slots, windows]`."""
        return tf.maximum(num_cached[:, None] + 1 - self._sizes, 0) // block_size

    def _layer_splits(self, runs: Runs) -> tf.Tensor:
        """Returns where each layer's blocks start, and then their number, `[layers + 1]`."""
        return splits_of(tf.reduce_sum(self._by_layer(runs.end - runs.first), 1))

    def _by_layer(self, values: tf.Tensor) -> tf.Tensor:
        """Turns `values` `[slots, windows]` into `[layers, slots]`."""
        return tf.gather(tf.transpose(values), self.window_of_layer)
