"""Parquet files, read a few pages of the chosen columns at a time."""

from typing import IO

from tfexport.corpus.selection import Records, Selection
from tfexport.errors import InputError, brief


def read(file: IO[bytes], name: str, selection: Selection) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # Without a buffer size, a whole row group is read at once.
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = selection.needed(table.schema_arrow.names, name)
        batches = table.iter_batches(256, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"Row {number} of {name}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read {name} as Parquet: {brief(error)} Save or copy it again."
        ) from error
