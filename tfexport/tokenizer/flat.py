"""Small operations on flat vectors, which hold a whole batch end to end."""

import tensorflow as tf


def positions(mask: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)


def select(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, positions(mask))


def scatter(at: tf.Tensor, values: tf.Tensor | bool | int, size: tf.Tensor) -> tf.Tensor:
    """`size` zeros, with `values` at `at`. This op is far faster than `scatter_nd`."""
    values = tf.convert_to_tensor(values)
    return tf.raw_ops.SparseToDense(
        sparse_indices=at,
        output_shape=[size],
        sparse_values=values,
        default_value=tf.zeros([], values.dtype),
        validate_indices=False,
    )


def assign(target: tf.Tensor, at: tf.Tensor, value: tf.Tensor | bool | int) -> tf.Tensor:
    """`target[at] = value`."""
    value, size = tf.convert_to_tensor(value, target.dtype), tf.size(target)
    spread = value if value.shape.rank == 0 else scatter(at, value, size)
    return tf.ensure_shape(tf.where(scatter(at, True, size), spread, target), [None])


def distinct(ascending: tf.Tensor) -> tf.Tensor:
    return select(ascending, tf.not_equal(ascending, previous(ascending, -1)))


def previous(values: tf.Tensor, fill: bool | int) -> tf.Tensor:
    """Each element's left neighbour."""
    return tf.concat([tf.constant([fill], values.dtype), values], 0)[:-1]


def following(values: tf.Tensor, fill: bool | int) -> tf.Tensor:
    """Each element's right neighbour."""
    return tf.concat([values, tf.constant([fill], values.dtype)], 0)[1:]


def rolled(values: tf.Tensor, distance: int = 1) -> tf.Tensor:
    """As `previous`, in one op, for when it does no harm that the last elements come round."""
    return tf.roll(values, distance, 0)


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
    return tf.gather(tf.bitcast(tf.reshape(copies, [-1, 4]), tf.int32), index)


def to_string(data: tf.Tensor) -> tf.Tensor:
    """The reverse of `to_bytes`. A serialized tensor ends in its content."""
    serialized, size = tf.io.serialize_tensor(data), tf.size(data)
    return tf.strings.substr(serialized, tf.strings.length(serialized) - size, size)


def cut(joined: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """The strings between byte offsets."""
    return between(joined, splits[:-1], splits[1:])


def between(joined: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.strings.substr(joined, starts, ends - starts), [None])


def gather_runs(
    values: tf.Tensor, splits: tf.Tensor, which: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The runs `which`, end to end, and their splits."""
    (splits,), values = tf.raw_ops.RaggedGather(
        params_nested_splits=[splits],
        params_dense_values=values,
        indices=which,
        OUTPUT_RAGGED_RANK=1,
    )
    return values, splits


def to_dense(
    values: tf.Tensor, splits: tf.Tensor, width: tf.Tensor | int, fill: int = 0
) -> tf.Tensor:
    """One row a run, cut or padded to `width`."""
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    dense = rows.to_tensor(fill, shape=tf.stack([tf.size(splits) - 1, width]))
    return tf.ensure_shape(dense, [None, None])
