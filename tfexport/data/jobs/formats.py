"""Writes a job's shards as Parquet, JSON Lines or TFRecord."""

import base64
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

# A table is turned into Python objects this many rows at a time, which bounds their memory.
_BATCH_ROWS = 64


def _write_parquet(table: pa.Table, file: Path) -> None:
    parquet.write_table(table, file, write_statistics=["row"])


def _write_jsonl(table: pa.Table, file: Path) -> None:
    def as_text(value: Any) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    with file.open("w", encoding="utf-8", newline="\n") as lines:
        for batch in table.to_batches(_BATCH_ROWS):
            for record in batch.to_pylist():
                lines.write(json.dumps(record, ensure_ascii=False, default=as_text) + "\n")


def _write_tfrecord(table: pa.Table, file: Path) -> None:
    """Writes each record as a `tf.train.Example`, which has only flat lists, of three types."""
    import tensorflow as tf

    table = pa.table(dict(_flat_columns(table)))
    with tf.io.TFRecordWriter(str(file)) as writer:
        for batch in table.to_batches(_BATCH_ROWS):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for row in range(len(batch)):
                example = tf.train.Example()
                for name, column in columns.items():
                    _fill_feature(example.features.feature[name], column.slice(row, 1))
                writer.write(example.SerializeToString(deterministic=True))


def _flat_columns(table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
    """Yields the columns, and for a list of objects one column a field, as `entities/label`."""
    for name in table.column_names:
        column = table[name].combine_chunks()
        if pa.types.is_list(column.type) and pa.types.is_struct(column.type.value_type):
            for field in column.type.value_type:
                values = column.values.field(field.name)
                yield f"{name}/{field.name}", pa.ListArray.from_arrays(column.offsets, values)
        else:
            yield name, column


def _fill_feature(feature: Any, values: pa.Array) -> None:
    """Puts one cell, flattened and without its nulls, into a `tf.train.Feature`."""
    while pa.types.is_list(values.type):
        values = values.flatten()
    kind = values.type
    flat = values.drop_null().to_numpy(zero_copy_only=False)
    if pa.types.is_floating(kind):
        feature.float_list.value.extend(flat.tolist())
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        feature.int64_list.value.extend(flat.astype(np.int64).tolist())
    else:
        feature.bytes_list.value.extend(
            x if isinstance(x, bytes) else str(x).encode() for x in flat
        )


WRITERS: dict[str, Callable[[pa.Table, Path], None]] = {
    "parquet": _write_parquet,
    "jsonl": _write_jsonl,
    "tfrecord": _write_tfrecord,
}


def count_true(shard: bytes, format: str, column: str) -> int:
    """Returns how many records of a written shard have `column`, and have it true."""
    if format == "jsonl":
        return sum(json.loads(line).get(column) is True for line in shard.splitlines())
    if format == "parquet":
        table = parquet.ParquetFile(pa.BufferReader(shard)).read([column])
        return sum(record.get(column) is True for record in table.to_pylist())
    import tensorflow as tf

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(shard)
        examples = (
            tf.train.Example.FromString(x.numpy()) for x in tf.data.TFRecordDataset(file.name)
        )
        return sum(x.features.feature[column].int64_list.value == [1] for x in examples)
