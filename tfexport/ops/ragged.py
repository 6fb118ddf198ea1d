"""Small operations on flat vectors, which hold a whole batch end to end."""

from typing import Any

import tensorflow as tf

# Runs of values end to end, and where each starts and the last one ends.
Runs = tuple[tf.Tensor, tf.Tensor]


def declared(values: tf.Tensor, rank: int = 1) -> tf.Tensor:
    """Give a tensor the rank that its op leaves open, with no op to check it."""
    values.set_shape([None] * rank)
    return values


def positions(mask: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)


def select(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.GatherNd(params=values, indices=tf.where(mask))


def take(values: Any, at: tf.Tensor) -> tf.Tensor:
    """`tf.gather` from a vector, a quarter faster where `at` is long."""
    return tf.raw_ops.GatherNd(params=values, indices=tf.expand_dims(at, -1))


def scatter(at: tf.Tensor, values: tf.Tensor | bool | int, size: tf.Tensor) -> tf.Tensor:
    """`size` zeros, with `values` at `at`. This op is far faster than `scatter_nd`."""
    values = tf.convert_to_tensor(values)
    dense = tf.raw_ops.SparseToDense(
        sparse_indices=at,
        output_shape=[size],
        sparse_values=values,
        default_value=tf.zeros([], values.dtype),
        validate_indices=False,
    )
    return declared(dense)


def assign(target: tf.Tensor, at: tf.Tensor, value: tf.Tensor | bool | int) -> tf.Tensor:
    """`target[at] = value`."""
    value, size = tf.convert_to_tensor(value, target.dtype), tf.size(target)
    spread = tf.fill([size], value) if value.shape.rank == 0 else scatter(at, value, size)
    return choose(scatter(at, True, size), spread, target)


def choose(mask: tf.Tensor, chosen: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """`tf.where` for vectors of one size, without the cost of broadcasting."""
    return tf.raw_ops.Select(condition=mask, x=chosen, y=others)


def distinct(ascending: tf.Tensor) -> tf.Tensor:
    return select(ascending, tf.not_equal(ascending, previous(ascending, -1)))


def with_cuts(bounds: tf.Tensor, is_cut: tf.Tensor) -> tf.Tensor:
    """`bounds`, and the places where `is_cut` holds. Both end where the text does."""
    is_cut = tf.concat([is_cut, [True]], 0)
    return positions(is_cut | scatter(bounds, True, tf.size(is_cut)))


def previous(values: tf.Tensor, fill: bool | int) -> tf.Tensor:
    """Each element's left neighbour. `tf.roll` would wake other threads for the smallest vector."""
    return tf.concat([tf.constant([fill], values.dtype), values], 0)[:-1]


def following(values: tf.Tensor, fill: bool | int) -> tf.Tensor:
    """Each element's right neighbour."""
    return tf.concat([values, tf.constant([fill], values.dtype)], 0)[1:]


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    """Where each of several runs starts, and then where the last one ends."""
    return tf.concat([tf.zeros([1], lengths.dtype), tf.cumsum(lengths)], 0)


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


def row_of(splits: tf.Tensor) -> tf.Tensor:
    """For each element, the run that it belongs to."""
    starts = tf.scatter_nd(splits[1:, None], tf.ones_like(splits[1:]), [splits[-1] + 1])
    return tf.cumsum(starts)[:-1]


def spans(starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Every index in every span."""
    return tf.raw_ops.RaggedRange(starts=starts, limits=ends, deltas=1, Tsplits=tf.int32)[1]


def to_bytes(joined: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_raw(joined, tf.uint8)


def four_bytes(data: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """The bytes from each of `at` on, as one int32 with the first lowest. Zeros follow the data."""
    # One copy for each alignment, since copying is far cheaper than four gathers.
    count = tf.size(data) // 4 + 1
    padded = tf.concat([data, tf.zeros([8], tf.uint8)], 0)
    copies = tf.concat([tf.slice(padded, [shift], [count * 4]) for shift in range(4)], 0)
    index = tf.bitwise.bitwise_and(at, 3) * count + tf.bitwise.right_shift(at, 2)
    return take(tf.bitcast(tf.reshape(copies, [-1, 4]), tf.int32), index)


def to_string(data: tf.Tensor) -> tf.Tensor:
    """The reverse of `to_bytes`. A serialized tensor ends in its content."""
    serialized, size = tf.io.serialize_tensor(data), tf.size(data)
    return tf.strings.substr(serialized, tf.strings.length(serialized) - size, size)


def cut(joined: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """The strings between byte offsets."""
    return between(joined, splits[:-1], splits[1:])


def between(joined: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    return declared(tf.strings.substr(joined, starts, ends - starts))


def gather_runs(values: tf.Tensor, splits: tf.Tensor, which: tf.Tensor) -> Runs:
    """The runs `which`, end to end, and their splits."""
    (splits,), values = tf.raw_ops.RaggedGather(
        params_nested_splits=[splits],
        params_dense_values=values,
        indices=which,
        OUTPUT_RAGGED_RANK=1,
    )
    return values, splits


def from_either(first: tuple[tf.Tensor, tf.Tensor], second: Runs, which: tf.Tensor) -> Runs:
    """The runs `which`, counting on from the first's values and starts through the second's."""
    values, starts = first
    splits = tf.concat([starts, tf.size(values) + second[1]], 0)
    return gather_runs(tf.concat([values, second[0]], 0), splits, which)


def assign_runs(runs: Runs, at: tf.Tensor, new: Runs) -> Runs:
    """`runs[at] = new`."""
    count = tf.size(runs[1]) - 1
    which = assign(tf.range(count), at, count + tf.range(tf.size(at)))
    return from_either((runs[0], runs[1][:-1]), new, which)


def to_dense(
    values: tf.Tensor, splits: tf.Tensor, width: tf.Tensor | int = -1, fill: int = 0
) -> tf.Tensor:
    """One row a run, cut or padded to `width`, or else to the longest."""
    dense = tf.raw_ops.RaggedTensorToTensor(
        shape=[-1, width],
        values=values,
        default_value=tf.constant(fill, values.dtype),
        row_partition_tensors=[splits],
        row_partition_types=["ROW_SPLITS"],
    )
    return declared(dense, 2)
