"""Reads Parquet and Arrow files, a few rows of the chosen columns at a time."""

from typing import IO

from tfexport.data.readers.selection import Records, Selection
from tfexport.errors import InputError, brief

_BUFFER_BYTES = 2**20
_BATCH_ROWS = 256


def read(file: IO[bytes], name: str, selection: Selection, is_parquet: bool) -> Records:
    """Yields the file's records. An Arrow file must be a stream, as `datasets` saves it."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        if is_parquet:
            # Without a buffer size, a whole row group is read at once.
            table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            columns = selection.columns_to_read(table.schema_arrow.names, name)
            batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        else:
            stream = pyarrow.ipc.open_stream(file)
            columns = selection.columns_to_read(stream.schema.names, name)
            batches = (batch.select(columns) for batch in stream)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"Row {number} of {name}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        kind = "Parquet" if is_parquet else "an Arrow stream"
        raise InputError(
            f"Cannot read {name} as {kind}: {brief(error)} Save or copy it again."
        ) from error
