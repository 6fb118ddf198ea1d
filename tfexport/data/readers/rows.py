"""Turns a source's records into rows: the chosen cells of each, or what is wrong with it."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from tfexport.data.readers.selection import (
    Notify,
    Records,
    Selection,
    Unreadable,
    find_column,
    format_names,
    matching_columns,
)
from tfexport.errors import InputError
from tfexport.progress import count


class Row(NamedTuple):
    """A row holds the chosen cells of one record, or the reason why it cannot be read."""

    # Its place for messages, as in "Line 3 of a.jsonl".
    where: str
    # The cells of the text columns, by column. The column is "" where the file has none.
    main: dict[str, Any]
    # The cells of the selection's `others` and `optional` columns, by the names that it gave.
    others: dict[str, Any]
    # A whole error message, or "" if the row is readable.
    error: str = ""
    # Whether it came from Parquet or Arrow. Those give an object every key that any object of its
    # column has, as null.
    is_columnar: bool = False


def is_missing(value: Any) -> bool:
    """Tells whether a cell is null, or is NaN, which pandas writes for a missing value."""
    return value is None or value != value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_missing(value) or value == []


def rows_of(
    records: Records, selection: Selection, source: str, notify: Notify
) -> Generator[Row, None, None]:
    """Yields the rows that have text or an error, and at the end reports how many had neither."""
    num_blank = 0
    first_blank = ""
    try:
        for row in _all_rows(records, selection, source):
            if row.error or not all(map(_is_blank, row.main.values())):
                yield row
            else:
                if not num_blank:
                    first_blank = row.where
                num_blank += 1
    finally:
        if num_blank:
            notify(
                f"Left out {count(num_blank, 'row')} with no text. The first is at {first_blank}."
            )


def _all_rows(records: Records, selection: Selection, source: str) -> Iterator[Row]:
    """Yields a row for each record. The first record with columns decides the columns for all."""
    text_columns: list[str] = []
    decided_at = ""
    is_guess = False
    for where, record in records:
        if isinstance(record, Unreadable):
            yield Row(where, {}, {}, f"{where} {record}")
            continue
        if not (isinstance(record, dict) and record):
            yield _row_without_columns(
                where, record, selection, has_seen_columns=bool(text_columns)
            )
            continue
        if not text_columns:
            text_columns = selection.text_columns(record, source)
            decided_at = where
            is_guess = not (selection.has_text_columns(text_columns) or selection.reads_all_text)
            for name in selection.others:
                # This raises if the column is missing.
                find_column(list(record), name, source)
        elif is_guess and selection.has_text_columns(list(record)):
            raise InputError(
                f"{decided_at} has only {text_columns[0]!r}, and later rows have "
                f"{format_names(record)}. Give every row the same columns."
            )
        yield _row_with_columns(where, record, text_columns, selection)


def _row_without_columns(
    where: str, record: Any, selection: Selection, has_seen_columns: bool
) -> Row:
    """Returns the row of a bare value, such as a line of plain text, or of an empty object."""
    required_column = selection.column or next(iter(selection.others), None)
    if not (record and required_column):
        return Row(where, {"": None if record == {} else record}, {})
    problem = f"{where} has no columns, and so no {required_column!r}."
    if not has_seen_columns:
        raise InputError(f"{problem} Leave out --column and other column options.")
    return Row(where, {}, {}, f"{problem} Give every row the same columns.")


def _row_with_columns(
    where: str, record: dict[str, Any], text_columns: list[str], selection: Selection
) -> Row:
    def cell(name: str) -> Any:
        if name in record:
            return record[name]
        columns = matching_columns(record, name)
        return record[columns[0]] if columns else None

    others = {name: cell(name) for name in (*selection.others, *selection.optional)}
    may_lack_columns = selection.reads_all_text and len(text_columns) > 1
    if not may_lack_columns:
        for name in text_columns:
            if name not in record and not matching_columns(record, name):
                problem = f"{where} has no {name!r}, only {format_names(record)}."
                fix = "Give every row that column, or choose another with --column."
                return Row(where, {}, others, f"{problem} {fix}")
    return Row(where, {name: cell(name) for name in text_columns}, others)
