"""Tokenizes a large batch in shards of rows, which the runtime runs side by side."""

from collections.abc import Callable
from itertools import pairwise

import tensorflow as tf

from tfexport.ops.noinline import noinline_function
from tfexport.ops.ragged import Ragged, distinct, lengths_of, splits_of

# Smaller shards share fewer of their words; larger ones fall out of the processor's cache.
SHARD_BYTES = 1 << 18
# This bounds the memory of one request, whatever the number of cores.
_SHARDS_AT_ONCE = 8

# Takes strings, `[rows]`, and returns their ids, `[tokens]`, and splits, `[rows + 1]`.
Encode = Callable[[tf.Tensor], Ragged]


def in_shards(encode: Encode, rows: tf.Tensor) -> Ragged:
    """Returns what `encode` would for the strings `rows`, `[rows]`, sharding a large batch.

    `encode` must be noinline, or the graph would hold it once for each shard.
    """
    sizes = tf.strings.length(rows)
    is_small = tf.reduce_sum(sizes) < SHARD_BYTES
    return tf.cond(is_small, lambda: encode(rows), lambda: _in_rounds(encode, rows, sizes))


def _in_rounds(encode: Encode, rows: tf.Tensor, sizes: tf.Tensor) -> Ragged:
    """Encodes `rows`, which have `sizes` bytes, both `[rows]`, in shards of similar size.

    A loop runs one iteration at a time, so each iteration is a round that starts several shards.
    """
    total = tf.reduce_sum(sizes)
    shard_bytes = total // (total // SHARD_BYTES + 1) + 1
    # A row goes to the shard that holds its middle.
    cuts = tf.searchsorted(tf.cumsum(sizes) - sizes // 2, tf.range(0, total, shard_bytes)[1:])
    cuts = tf.concat([[0], distinct(tf.concat([cuts, [tf.size(rows)]], 0))], 0)
    rounds = (tf.size(cuts) - 2) // _SHARDS_AT_ONCE + 1
    # Empty shards fill up the last round.
    cuts = tf.concat([cuts, tf.fill([_SHARDS_AT_ONCE], tf.size(rows))], 0)

    @noinline_function
    def shard(shard_rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        nothing = tf.zeros([0], tf.int32), tf.zeros([1], tf.int32)
        ids, splits = tf.cond(tf.size(shard_rows) > 0, lambda: encode(shard_rows), lambda: nothing)
        return ids, lengths_of(splits)

    def run_round(
        index: tf.Tensor, ids: tf.TensorArray, lengths: tf.TensorArray
    ) -> tuple[tf.Tensor, tf.TensorArray, tf.TensorArray]:
        edges = tf.slice(cuts, [index * _SHARDS_AT_ONCE], [_SHARDS_AT_ONCE + 1])
        results = [shard(rows[start:end]) for start, end in pairwise(tf.unstack(edges))]
        round_ids, round_lengths = (tf.concat(parts, 0) for parts in zip(*results, strict=True))
        return index + 1, ids.write(index, round_ids), lengths.write(index, round_lengths)

    def new_array() -> tf.TensorArray:
        return tf.TensorArray(tf.int32, rounds, infer_shape=False, element_shape=[None])

    _, ids, lengths = tf.while_loop(
        lambda index, *_: index < rounds, run_round, (0, new_array(), new_array())
    )
    return ids.concat(), splits_of(lengths.concat())
