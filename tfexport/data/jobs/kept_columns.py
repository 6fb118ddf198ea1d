"""The columns that go from a corpus into its records unchanged, with one type in every shard."""

import json
from typing import Any

import pyarrow as pa

from tfexport.data.readers.rows import is_missing

_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


def type_of(values: list[Any]) -> pa.DataType:
    """From a job's first shard. Objects and mixed values are kept as JSON text."""
    try:
        found = pa.array(values, from_pandas=True).type
    except _UNFIT:
        return pa.string()
    inner = found.value_type if pa.types.is_list(found) else found
    return pa.string() if pa.types.is_nested(inner) or pa.types.is_null(inner) else found


def column_of(values: list[Any], kind: pa.DataType) -> tuple[pa.Array, list[int]]:
    """The column, and the rows whose value does not fit it."""
    if kind == pa.string():
        return pa.array(map(_as_text, values), kind, size=len(values)), []
    if (whole := _cast(values, kind)) is not None:
        return whole, []
    each = [_cast([value], kind) for value in values]
    parts = [pa.nulls(1, kind) if one is None else one for one in each]
    return pa.concat_arrays(parts), [row for row, one in enumerate(each) if one is None]


def _cast(values: list[Any], kind: pa.DataType) -> pa.Array | None:
    """None where a value would change, as "007" would as a number."""
    try:
        found = pa.array(values, from_pandas=True)
        cast = found.cast(kind)
    except _UNFIT:
        return None
    return cast if found.type == kind or cast.to_pylist() == found.to_pylist() else None


def _as_text(value: Any) -> str | None:
    if is_missing(value):
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
