"""Parquet files, read a few pages of one column at a time."""

from collections.abc import Iterator
from typing import IO

from tfexport import extras
from tfexport.corpus import columns
from tfexport.errors import InputError, brief


def read(file: IO[bytes], name: str, wanted: str | None) -> tuple[Iterator[str], int]:
    """The texts, and how many rows there are."""
    extras.require("pyarrow", "datasets", "Reading Parquet")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    def damaged(error: Exception) -> InputError:
        return InputError(f"Cannot read {name} as Parquet: {brief(error)} Save or copy it again.")

    try:
        # Without a buffer size, a whole row group is read at once.
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise damaged(error) from error
    column = columns.choose(table.schema_arrow.names, wanted, name)

    def texts() -> Iterator[str]:
        try:
            batches = table.iter_batches(256, columns=[column], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, 1):
                yield columns.text_of(value, column, f"Row {number} of {name}")
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise damaged(error) from error

    return texts(), table.metadata.num_rows
