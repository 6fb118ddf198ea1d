"""A source's records as rows: the chosen cells of each, or what is wrong with it."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from tfexport.data.readers.selection import (
    Notify,
    Records,
    Selection,
    Unreadable,
    find,
    listed,
    matches,
)
from tfexport.errors import InputError
from tfexport.progress import count


class Row(NamedTuple):
    where: str
    # By column, which is "" where the file has none.
    main: dict[str, Any]
    # By the names that the selection gave.
    others: dict[str, Any]
    # A whole message, or empty.
    error: str = ""
    # Parquet and Arrow give an object every key that any object of its column has, as null.
    is_columnar: bool = False


def is_missing(value: Any) -> bool:
    # pandas writes a missing value as NaN.
    return value is None or value != value


def _is_blank(value: Any) -> bool:
    return not value or value.isspace() if isinstance(value, str) else value in (None, [])


def rows_of(
    records: Records, selection: Selection, source: str, notify: Notify
) -> Generator[Row, None, None]:
    """Rows with no text are left out, and counted."""
    blank, first = 0, ""
    try:
        for row in _rows(records, selection, source):
            if row.error or not all(is_missing(x) or _is_blank(x) for x in row.main.values()):
                yield row
            elif (blank := blank + 1) == 1:
                first = row.where
    finally:
        if blank:
            notify(f"Left out {count(blank, 'row')} with no text. The first is at {first}.")


def _rows(records: Records, selection: Selection, source: str) -> Iterator[Row]:
    """The first object decides the columns for all."""
    main: list[str] = []
    first, is_guess = "", False
    for where, record in records:
        if isinstance(record, Unreadable):
            yield Row(where, {}, {}, f"{where} {record}")
        elif not (isinstance(record, dict) and record):
            if record and (named := selection.column or next(iter(selection.others), None)):
                problem = f"{where} has no columns, and so no {named!r}."
                if not main:
                    raise InputError(f"{problem} Leave out --column and other column options.")
                yield Row(where, {}, {}, f"{problem} Give every row the same columns.")
            else:
                yield Row(where, {"": None if record == {} else record}, {})
        else:
            if not main:
                main, first = selection.main(record, source), where
                is_guess = not (selection.is_among(main) or selection.takes_all)
                for name in selection.others:
                    find(list(record), name, source)
            elif is_guess and selection.is_among(list(record)):
                raise InputError(
                    f"{first} has only {main[0]!r}, and later rows have {listed(record)}. "
                    "Give every row the same columns."
                )
            yield _row(where, record, main, selection)


def _row(where: str, record: dict[str, Any], main: list[str], selection: Selection) -> Row:
    def cell(name: str) -> Any:
        return (
            record[name] if name in record else record.get(next(iter(matches(record, name)), name))
        )

    others = {name: cell(name) for name in (*selection.others, *selection.optional)}
    for name in () if selection.takes_all and len(main) > 1 else main:
        if name not in record and not matches(record, name):
            fix = "Give every row that column, or choose another with --column."
            return Row(where, {}, others, f"{where} has no {name!r}, only {listed(record)}. {fix}")
    return Row(where, {name: cell(name) for name in main}, others)
