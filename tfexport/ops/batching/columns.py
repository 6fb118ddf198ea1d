"""Works on tables that are nests of tensors. Each tensor is a column, `[rows, ...]`."""

from typing import TypeVar

import tensorflow as tf

from tfexport.ops.ragged import Ragged, assign, cut, splits_of, to_string, with_known_rank

# Any nest of tensors whose first axes have the same size.
Columns = TypeVar("Columns")


def take_rows(columns: Columns, indices: tf.Tensor) -> Columns:
    """Returns the rows with these `indices`, `[k]`, so that each column is `[k, ...]`."""
    return tf.nest.map_structure(lambda column: tf.gather(column, indices), columns)


def slice_rows(columns: Columns, start: tf.Tensor | int, end: tf.Tensor | None) -> Columns:
    """Returns the rows `start:end` of each column."""
    return tf.nest.map_structure(lambda column: column[start:end], columns)


def concat_rows(*tables: Columns) -> Columns:
    """Returns the rows of all `tables`, which have the same columns, one table after another."""
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *tables)


def pad_rows(column: tf.Tensor, before: tf.Tensor | int, after: tf.Tensor | int) -> tf.Tensor:
    """Pads `column`, `[rows, ...]`, with rows of zeros to `[before + rows + after, ...]`."""
    other_axes = [[0, 0]] * (column.shape.rank - 1)
    return tf.pad(column, [[before, after], *other_axes])


def place_column(values: tf.Tensor, indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Returns zeros, `[size, ...]`, with the rows of `values`, `[k, ...]`, at `indices`, `[k]`."""
    # The rows that are not among `indices` read a row of zeros that is put first.
    source = assign(tf.zeros([size], tf.int32), indices, tf.range(tf.size(indices)) + 1)
    return tf.gather(pad_rows(values, 1, 0), source)


def place_rows(columns: Columns, indices: tf.Tensor, size: tf.Tensor) -> Columns:
    """Applies `place_column` to each column, which goes from `[k, ...]` to `[size, ...]`."""
    return tf.nest.map_structure(lambda column: place_column(column, indices, size), columns)


def argsort_descending(keys: tf.Tensor) -> tf.Tensor:
    """Returns the indices of `keys`, `[n]`, from the highest down. Equal keys keep their order."""
    return tf.math.top_k(keys, tf.size(keys)).indices


def index_in(keys: tf.Tensor, distinct: tf.Tensor) -> tf.Tensor:
    """Returns the index of each of `keys`, `[n]`, in the vector `distinct`, or -1, as `[n]`."""
    indices = tf.unique(tf.concat([distinct, keys], 0)).idx[tf.size(distinct) :]
    return tf.where(indices < tf.size(distinct), indices, -1)


def packed(values: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Returns each ragged row as one string, `[rows]`, so that all lengths can share a batch.

    `values` is `[entries, ...]` and `splits` is `[rows + 1]`.
    """
    entry_bytes = values.dtype.size * values.shape[1:].num_elements()
    return cut(to_string(tf.bitcast(values, tf.uint8)), splits * entry_bytes)


def unpacked(rows: tf.Tensor, dtype: tf.DType, *entry_shape: int) -> Ragged:
    """Reverses `packed`: returns values, `[entries, *entry_shape]`, and splits, `[rows + 1]`."""
    entry_bytes = dtype.size * tf.TensorShape(entry_shape).num_elements()
    values = with_known_rank(tf.io.decode_raw(tf.strings.reduce_join(rows), dtype))
    return tf.reshape(values, [-1, *entry_shape]), splits_of(tf.strings.length(rows) // entry_bytes)
