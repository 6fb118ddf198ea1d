"""Tokenizes a large batch in shards of rows, which the runtime runs side by side."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import tensorflow as tf

from tfexport.ops.noinline import noinline_function
from tfexport.ops.ragged import Runs, distinct, lengths_of, splits_of

# Smaller shards share fewer of their words; larger ones fall out of the processor's cache.
SHARD_BYTES = 1 << 18
# Bounds the memory of one request, whatever the number of cores.
_SHARDS_AT_ONCE = 8

Encode = Callable[[tf.Tensor], Runs]


def in_shards(encode: Encode, rows: tf.Tensor) -> Runs:
    """`encode` must be noinline, or the graph would hold it once for each shard."""
    sizes = tf.strings.length(rows)
    is_small = tf.reduce_sum(sizes) < SHARD_BYTES
    return tf.cond(is_small, lambda: encode(rows), lambda: _in_turns(encode, rows, sizes))


def _in_turns(encode: Encode, rows: tf.Tensor, sizes: tf.Tensor) -> Runs:
    """A loop runs one turn at a time, so each turn starts several shards."""
    total = tf.reduce_sum(sizes)
    step = total // (total // SHARD_BYTES + 1) + 1
    cuts = tf.searchsorted(tf.cumsum(sizes) - sizes // 2, tf.range(0, total, step)[1:])
    cuts = tf.concat([[0], distinct(tf.concat([cuts, [tf.size(rows)]], 0))], 0)
    turns = (tf.size(cuts) - 2) // _SHARDS_AT_ONCE + 1
    cuts = tf.concat([cuts, tf.fill([_SHARDS_AT_ONCE], tf.size(rows))], 0)

    @noinline_function
    def shard(own: tf.Tensor) -> Runs:
        nothing = tf.zeros([0], tf.int32), tf.zeros([1], tf.int32)
        ids, splits = tf.cond(tf.size(own) > 0, lambda: encode(own), lambda: nothing)
        return ids, lengths_of(splits)

    def turn(index: tf.Tensor, ids: Any, lengths: Any) -> tuple[Any, ...]:
        edges = tf.slice(cuts, [index * _SHARDS_AT_ONCE], [_SHARDS_AT_ONCE + 1])
        found = [shard(rows[start:end]) for start, end in pairwise(tf.unstack(edges))]
        own_ids, own_lengths = (tf.concat(parts, 0) for parts in zip(*found, strict=True))
        return index + 1, ids.write(index, own_ids), lengths.write(index, own_lengths)

    lists = (tf.TensorArray(tf.int32, turns, infer_shape=False, element_shape=[None]) for _ in "12")
    _, ids, lengths = tf.while_loop(lambda index, *_: index < turns, turn, (0, *lists))
    return ids.concat(), splits_of(lengths.concat())
