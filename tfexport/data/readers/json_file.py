"""Reads JSON, which is a list of rows or has a row on each line."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import json_stream
from json_stream.base import StreamingJSONList

from tfexport.data.readers.cells import is_conversation
from tfexport.data.readers.decoding import TextFile
from tfexport.data.readers.selection import Notify, Records, Selection, Unreadable
from tfexport.data.readers.text_file import holding_nul
from tfexport.errors import InputError, brief

_decode = json.JSONDecoder().raw_decode


def read_lines(file: TextFile, selection: Selection, notify: Notify) -> Records:
    """Reads a `.jsonl` file. A broken line fails only its own row."""
    lines = ((number, x.strip()) for number, x in enumerate(file.lines(), 1) if not x.isspace())
    head = list(islice(lines, 2))
    first = head[0][1] if head else ""
    # Under this name, people also save indented values, and one long list.
    if first.endswith((",", "[", "{")) or (first.startswith("[") and len(head) == 1):
        yield from _document((line for _, line in chain(head, lines)), file.name, selection)
        return
    for number, rest in chain(head, lines):
        where = f"Line {number} of {file.name}"
        if "\0" in rest:
            yield holding_nul(where, selection)
            continue
        # Where files were joined, a line may hold the last row of one and the first of the next.
        while rest:
            try:
                value, end = _decode(rest)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "Too deep a value or too long a number")
                reason = reason.removesuffix(" at").removesuffix(" starting")
                yield where, Unreadable(f"is not valid JSON. {reason}. Correct it.")
                break
            yield where, value
            rest = rest[end:].lstrip("\ufeff \t")


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    """Reads a `.json` file, whose list need not fit in memory."""

    def pieces() -> Iterator[str]:
        for number, piece in file.pieces():
            if "\0" in piece:
                holding_nul(f"Line {number} of {file.name}", selection)
            yield piece if number > 1 else piece.removeprefix("\ufeff")

    return _document(pieces(), file.name, selection)


def _document(pieces: Iterable[str], name: str, selection: Selection) -> Records:
    values = json_stream.load_many(x.encode(errors="surrogatepass") for x in pieces if x)
    number = 0
    try:
        for number, value in enumerate(_rows(values, selection), 1):
            yield f"Row {number} of {name}", value
    except InputError:
        raise
    except (ValueError, OSError, StopIteration, RuntimeError) as error:
        raise InputError(
            f"{name} is not valid JSON from row {number + 1} on: {brief(error)}. Correct it."
        ) from error


def _rows(values: Iterator[Any], selection: Selection) -> Iterator[Any]:
    """Yields the rows of a file whose top-level `values` are still to be parsed."""
    plain = json_stream.to_standard_types
    for first in islice(values, 1):
        if isinstance(first, StreamingJSONList):
            items = map(plain, first)
            start = list(islice(items, 1))
            yield from [[*start, *items]] if _is_one_cell(start) else chain(start, items)
        elif len(start := [plain(first), *map(plain, islice(values, 1))]) == 1:
            yield from _rows_of_object(start[0], selection)
        else:
            yield from start
    yield from map(plain, values)


def _is_one_cell(value: list[Any]) -> bool:
    """Tells whether a list is a conversation or a text's ids, and so no list of rows."""
    return is_conversation(value) or (bool(value) and all(type(item) is int for item in value))


def _rows_of_object(value: Any, selection: Selection) -> list[Any]:
    """A file's only object is one row, unless it is `{"data": [...]}` or a table by column."""
    if not (isinstance(value, dict) and value):
        return [value]
    has_column, columns = selection.is_among(list(value)), list(value.values())
    if not has_column and isinstance(value.get("data"), list) and not _is_one_cell(value["data"]):
        return value["data"]
    # pandas stores each column as an object, under the rows' labels.
    if has_column and all(isinstance(x, dict) and x.keys() == columns[0].keys() for x in columns):
        return [{name: x[label] for name, x in value.items()} for label in columns[0]]
    is_table = all(isinstance(x, list) and len(x) == len(columns[0]) for x in columns)
    if is_table and any(isinstance(cell, str | list) for x in columns for cell in x):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]
