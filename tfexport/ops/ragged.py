"""Provides small operations on flat vectors, which hold a whole batch end to end.

As in `tf.RaggedTensor`, rows of different lengths are one vector of values and one of row splits:
row `i` is `values[splits[i] : splits[i + 1]]`. A row need not be a row of a request. It may be a
word, for example. Indices and splits are int32.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import tensorflow as tf

if TYPE_CHECKING:
    from tfexport.ops.resources import StoredArray

# Ragged rows as a pair: their flat values, `[values]`, and their splits, `[rows + 1]`.
Ragged = tuple[tf.Tensor, tf.Tensor]


def with_known_rank(values: tf.Tensor, rank: int = 1) -> tf.Tensor:
    """Returns `values` with the rank that its op leaves unknown, and adds no op to check it."""
    values.set_shape([None] * rank)
    return values


def positions(mask: tf.Tensor) -> tf.Tensor:
    """Returns the ascending indices at which `mask`, `[n]`, is true, `[selected]`."""
    return tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)


def select(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns the entries of `values` at which `mask` is true, `[selected]`. Both are `[n]`."""
    return tf.raw_ops.GatherNd(params=values, indices=tf.where(mask))


def take(values: tf.Tensor | StoredArray, at: tf.Tensor) -> tf.Tensor:
    """Returns `values[at]` in the shape of `at`, where `values` is a vector.

    This is a quarter faster than `tf.gather` where `at` is long.
    """
    return tf.raw_ops.GatherNd(params=values, indices=tf.expand_dims(at, -1))


def scatter(at: tf.Tensor, values: tf.Tensor | bool | int, size: tf.Tensor) -> tf.Tensor:
    """Returns a vector of zeros, `[size]`, with `values` at the indices `at`, `[k]`.

    `values` is `[k]` or a scalar. This op is far faster than `tf.scatter_nd`.
    """
    values = tf.convert_to_tensor(values)
    dense = tf.raw_ops.SparseToDense(
        sparse_indices=at,
        output_shape=[size],
        sparse_values=values,
        default_value=tf.zeros([], values.dtype),
        validate_indices=False,
    )
    return with_known_rank(dense)


def assign(target: tf.Tensor, at: tf.Tensor, value: tf.Tensor | bool | int) -> tf.Tensor:
    """Returns `target`, `[n]`, after `target[at] = value`.

    `at` is `[k]`, and `value` is `[k]` or a scalar.
    """
    value = tf.convert_to_tensor(value, target.dtype)
    size = tf.size(target)
    spread = tf.fill([size], value) if value.shape.rank == 0 else scatter(at, value, size)
    return choose(scatter(at, True, size), spread, target)


def choose(mask: tf.Tensor, chosen: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """Returns `tf.where` of three vectors, all `[n]`, without the cost of broadcasting."""
    return tf.raw_ops.Select(condition=mask, x=chosen, y=others)


def distinct(ascending: tf.Tensor) -> tf.Tensor:
    """Returns an ascending vector of non-negative numbers, `[n]`, without its repeats."""
    return select(ascending, tf.not_equal(ascending, previous(ascending, -1)))


def with_cuts(bounds: tf.Tensor, is_cut: tf.Tensor) -> tf.Tensor:
    """Returns `bounds` merged with the offsets at which `is_cut`, `[bytes]`, is true.

    `bounds` and the result are ascending vectors of byte offsets that end where the text does.
    """
    is_cut = tf.concat([is_cut, [True]], 0)
    return positions(is_cut | scatter(bounds, True, tf.size(is_cut)))


def previous(values: tf.Tensor, fill: bool | int) -> tf.Tensor:
    """Returns each entry's left neighbour, `[n]`, with `fill` for the first.

    `tf.roll` would wake other threads even for the smallest vector.
    """
    return tf.concat([tf.constant([fill], values.dtype), values], 0)[:-1]


def following(values: tf.Tensor, fill: bool | int) -> tf.Tensor:
    """Returns each entry's right neighbour, `[n]`, with `fill` for the last."""
    return tf.concat([values, tf.constant([fill], values.dtype)], 0)[1:]


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    """Returns the splits, `[rows + 1]`, of rows with these `lengths`, `[rows]`."""
    return tf.concat([tf.zeros([1], lengths.dtype), tf.cumsum(lengths)], 0)


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    """Returns the lengths, `[rows]`, of rows with these `splits`, `[rows + 1]`."""
    return splits[1:] - splits[:-1]


def row_of(splits: tf.Tensor) -> tf.Tensor:
    """Returns the row of each value, `[values]`, from the `splits`, `[rows + 1]`."""
    starts = tf.scatter_nd(splits[1:, None], tf.ones_like(splits[1:]), [splits[-1] + 1])
    return tf.cumsum(starts)[:-1]


def spans(starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Returns `range(start, end)` for all spans, as one vector. Both arguments are `[spans]`."""
    return tf.raw_ops.RaggedRange(starts=starts, limits=ends, deltas=1, Tsplits=tf.int32)[1]


def to_bytes(joined: tf.Tensor) -> tf.Tensor:
    """Returns the bytes of a scalar string as uint8, `[bytes]`."""
    return tf.io.decode_raw(joined, tf.uint8)


def four_bytes(data: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """Returns the four bytes from each offset in `at`, `[k]`, as a little-endian int32, `[k]`.

    `data` is uint8, `[bytes]`. Bytes past its end read as zeros.
    """
    # One copy for each alignment, since copying is far cheaper than four gathers.
    count = tf.size(data) // 4 + 1
    padded = tf.concat([data, tf.zeros([8], tf.uint8)], 0)
    copies = tf.concat([tf.slice(padded, [shift], [count * 4]) for shift in range(4)], 0)
    # Offset `at` is entry `at // 4` of copy `at % 4`.
    index = tf.bitwise.bitwise_and(at, 3) * count + tf.bitwise.right_shift(at, 2)
    return take(tf.bitcast(tf.reshape(copies, [-1, 4]), tf.int32), index)


def to_string(data: tf.Tensor) -> tf.Tensor:
    """Returns the bytes of a uint8 tensor as a scalar string. This reverses `to_bytes`."""
    # A serialized tensor ends in its content.
    serialized = tf.io.serialize_tensor(data)
    size = tf.size(data)
    return tf.strings.substr(serialized, tf.strings.length(serialized) - size, size)


def cut(joined: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Cuts a scalar string at the byte offsets `splits`, `[rows + 1]`, into strings, `[rows]`."""
    return between(joined, splits[:-1], splits[1:])


def between(joined: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Returns the substrings, `[spans]`, of a scalar string between byte offsets, `[spans]`."""
    return with_known_rank(tf.strings.substr(joined, starts, ends - starts))


def gather_ragged(values: tf.Tensor, splits: tf.Tensor, indices: tf.Tensor) -> Ragged:
    """Returns the rows with these `indices`, `[k]`, as flat values and splits, `[k + 1]`."""
    (splits,), values = tf.raw_ops.RaggedGather(
        params_nested_splits=[splits],
        params_dense_values=values,
        indices=indices,
        OUTPUT_RAGGED_RANK=1,
    )
    return values, splits


def gather_from_two(
    first: tuple[tf.Tensor, tf.Tensor], second: Ragged, indices: tf.Tensor
) -> Ragged:
    """Returns the rows with these `indices`, `[k]`, among those of `first` and then `second`.

    `first` is flat values and each row's start, `[rows]`, which are its splits without the last.
    """
    first_values, first_starts = first
    second_values, second_splits = second
    splits = tf.concat([first_starts, tf.size(first_values) + second_splits], 0)
    return gather_ragged(tf.concat([first_values, second_values], 0), splits, indices)


def assign_ragged(rows: Ragged, at: tf.Tensor, new: Ragged) -> Ragged:
    """Returns `rows` after `rows[at] = new`, where `at` is `[k]` and `new` has `k` rows."""
    values, splits = rows
    count = tf.size(splits) - 1
    indices = assign(tf.range(count), at, count + tf.range(tf.size(at)))
    return gather_from_two((values, splits[:-1]), new, indices)


def to_dense(
    values: tf.Tensor, splits: tf.Tensor, width: tf.Tensor | int = -1, fill: int = 0
) -> tf.Tensor:
    """Returns ragged rows as `[rows, width]`, each cut or padded. -1 is the longest's width."""
    dense = tf.raw_ops.RaggedTensorToTensor(
        shape=[-1, width],
        values=values,
        default_value=tf.constant(fill, values.dtype),
        row_partition_tensors=[splits],
        row_partition_types=["ROW_SPLITS"],
    )
    return with_known_rank(dense, 2)
