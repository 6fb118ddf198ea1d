"""Copies the columns of `--keep` into the records unchanged, with one type in every shard."""

import json
from typing import Any

import pyarrow as pa

from tfexport.data.readers.rows import is_missing

# Arrow raises these for values that it cannot give one type.
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)


def type_of(values: list[Any]) -> pa.DataType:
    """Returns a column's type, given its values in the job's first shard.

    Objects and mixed values are kept as JSON text.
    """
    try:
        inferred = pa.array(values, from_pandas=True).type
    except _CONVERSION_ERRORS:
        return pa.string()
    element = inferred.value_type if pa.types.is_list(inferred) else inferred
    return pa.string() if pa.types.is_nested(element) or pa.types.is_null(element) else inferred


def column_of(values: list[Any], kind: pa.DataType) -> tuple[pa.Array, list[int]]:
    """Returns the column, and the indices of the values that do not fit it and so are null."""
    if kind == pa.string():
        return pa.array(map(_as_text, values), kind, size=len(values)), []
    if (column := _cast(values, kind)) is not None:
        return column, []
    cells = [_cast([value], kind) for value in values]
    mistyped = [index for index, cell in enumerate(cells) if cell is None]
    column = pa.concat_arrays([pa.nulls(1, kind) if cell is None else cell for cell in cells])
    return column, mistyped


def _cast(values: list[Any], kind: pa.DataType) -> pa.Array | None:
    """Returns the values in this type, or None if one would change, as "007" would as a number."""
    try:
        original = pa.array(values, from_pandas=True)
        cast = original.cast(kind)
    except _CONVERSION_ERRORS:
        return None
    return cast if original.type == kind or cast.to_pylist() == original.to_pylist() else None


def _as_text(value: Any) -> str | None:
    if is_missing(value):
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
