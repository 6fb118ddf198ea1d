"""Tokenizes a large batch in shards of rows, which the runtime runs side by side."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfexport.tokenizer.flat import Runs, distinct, lengths_of, splits_of

# Smaller shards share fewer of their words; larger ones fall out of the processor's cache.
SHARD_BYTES = 1 << 18
# Bounds the memory of one request, whatever the number of cores.
_SHARDS_AT_ONCE = 8


def in_shards(encode: Callable[[tf.Tensor], Runs], rows: tf.Tensor) -> Runs:
    sizes = tf.strings.length(rows)
    total = tf.reduce_sum(sizes)
    step = total // (total // SHARD_BYTES + 1) + 1
    cuts = tf.searchsorted(tf.cumsum(sizes) - sizes // 2, tf.range(0, total, step)[1:])
    cuts = tf.concat([[0], distinct(tf.concat([cuts, [tf.size(rows)]], 0))], 0)
    count = tf.size(cuts) - 1

    def shard(index: tf.Tensor, ids: Any, lengths: Any) -> tuple[Any, ...]:
        own, splits = encode(rows[cuts[index] : cuts[index + 1]])
        return index + 1, ids.write(index, own), lengths.write(index, lengths_of(splits))

    lists = (tf.TensorArray(tf.int32, count, infer_shape=False, element_shape=[None]) for _ in "12")
    _, ids, lengths = tf.while_loop(
        lambda index, *_: index < count, shard, (0, *lists), parallel_iterations=_SHARDS_AT_ONCE
    )
    return ids.concat(), splits_of(lengths.concat())
