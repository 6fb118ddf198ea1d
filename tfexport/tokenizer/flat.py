"""Small operations on flat vectors, which hold a whole batch end to end."""

import tensorflow as tf


def positions(mask: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)


def assign(target: tf.Tensor, at: tf.Tensor, value: tf.Tensor | bool | int) -> tf.Tensor:
    """`target[at] = value`."""
    values = tf.broadcast_to(tf.convert_to_tensor(value, target.dtype), tf.shape(at))
    return tf.tensor_scatter_nd_update(target, tf.expand_dims(at, 1), values)


def previous(values: tf.Tensor, fill: bool | int) -> tf.Tensor:
    """Each element's left neighbour."""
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


def to_dense(
    values: tf.Tensor, splits: tf.Tensor, width: tf.Tensor | int, fill: int = 0
) -> tf.Tensor:
    """One row a run, cut or padded to `width`."""
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    dense = rows.to_tensor(fill, shape=tf.stack([tf.size(splits) - 1, width]))
    return tf.ensure_shape(dense, [None, None])
