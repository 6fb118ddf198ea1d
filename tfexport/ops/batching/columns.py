"""Tables as nests of tensors, each with one entry a row on its first axis."""

from typing import Any, TypeVar

import tensorflow as tf

from tfexport.ops.ragged import Runs, assign, cut, declared, splits_of, to_string

Columns = TypeVar("Columns")


def take_rows(columns: Columns, which: tf.Tensor) -> Columns:
    return tf.nest.map_structure(lambda column: tf.gather(column, which), columns)


def slice_rows(columns: Columns, start: tf.Tensor | int, end: tf.Tensor | None) -> Columns:
    return tf.nest.map_structure(lambda column: column[start:end], columns)


def concat_rows(*tables: Columns) -> Columns:
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *tables)


def placed(values: tf.Tensor, places: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`size` rows of zeros, with `values` at `places`."""
    source = assign(tf.zeros([size], tf.int32), places, tf.range(tf.size(places)) + 1)
    return tf.gather(tf.pad(values, [[1, 0]] + [[0, 0]] * (values.shape.rank - 1)), source)


def place_rows(columns: Columns, places: tf.Tensor, size: tf.Tensor) -> Columns:
    return tf.nest.map_structure(lambda column: placed(column, places, size), columns)


def descending(keys: tf.Tensor) -> tf.Tensor:
    """The indices of the keys from the highest down. Equal keys keep their order."""
    return tf.math.top_k(keys, tf.size(keys)).indices


def index_in(keys: tf.Tensor, distinct: tf.Tensor) -> tf.Tensor:
    """Where each key is in `distinct`, or -1."""
    found = tf.unique(tf.concat([distinct, keys], 0)).idx[tf.size(distinct) :]
    return tf.where(found < tf.size(distinct), found, -1)


def packed(values: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Each run of `values` as one string, so that rows of any length can share a batch."""
    entry_bytes = values.dtype.size * values.shape[1:].num_elements()
    return cut(to_string(tf.bitcast(values, tf.uint8)), splits * entry_bytes)


def unpacked(rows: tf.Tensor, dtype: Any, *entry_shape: int) -> Runs:
    entry_bytes = dtype.size * tf.TensorShape(entry_shape).num_elements()
    values = declared(tf.io.decode_raw(tf.strings.reduce_join(rows), dtype))
    return tf.reshape(values, [-1, *entry_shape]), splits_of(tf.strings.length(rows) // entry_bytes)
