"""Reads JSON, which is a list of rows or has a row on each line."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import json_stream
from json_stream.base import StreamingJSONList

from tfexport.data.readers.cells import is_conversation
from tfexport.data.readers.selection import Notify, Records, Selection, Unreadable
from tfexport.data.readers.text_decoding import TextFile
from tfexport.data.readers.text_file import nul_record, require_encoding_for_nul
from tfexport.errors import InputError, brief

_decode = json.JSONDecoder().raw_decode


def read_lines(file: TextFile, selection: Selection, notify: Notify) -> Records:
    """Reads a `.jsonl` file. A broken line fails only its own row."""
    numbered = enumerate(file.lines(), 1)
    lines = ((number, line.strip()) for number, line in numbered if not line.isspace())
    head = list(islice(lines, 2))
    first = head[0][1] if head else ""
    # Under this name, people also save indented values, and one long list.
    if first.endswith((",", "[", "{")) or (first.startswith("[") and len(head) == 1):
        yield from _read_document((line for _, line in chain(head, lines)), file.name, selection)
        return
    for number, rest in chain(head, lines):
        where = f"Line {number} of {file.name}"
        if "\0" in rest:
            yield nul_record(where, selection)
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

    def fragments() -> Iterator[str]:
        for number, fragment in file.fragments():
            if "\0" in fragment:
                require_encoding_for_nul(f"Line {number} of {file.name}", selection)
            yield fragment if number > 1 else fragment.removeprefix("\ufeff")

    return _read_document(fragments(), file.name, selection)


def _read_document(fragments: Iterable[str], name: str, selection: Selection) -> Records:
    """Parses JSON text as it comes. Unlike in JSON Lines, any error stops the reading."""
    chunks = (fragment.encode(errors="surrogatepass") for fragment in fragments if fragment)
    values = json_stream.load_many(chunks)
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
    parse = json_stream.to_standard_types
    # Only the first value can hold many rows. It may be null, so a slice tells whether it exists.
    for first in islice(values, 1):
        if isinstance(first, StreamingJSONList):
            yield from _rows_of_list(map(parse, first), selection)
            continue
        first_value = parse(first)
        following = [parse(value) for value in islice(values, 1)]
        if following:
            yield first_value
            yield from following
        else:
            yield from _rows_of_object(first_value, selection)
    yield from map(parse, values)


def _rows_of_list(items: Iterator[Any], selection: Selection) -> Iterator[Any]:
    """Yields each item as a row, or the whole list as one if its first item shows it is a cell."""
    head = list(islice(items, 1))
    if _is_one_cell(head, selection):
        yield [*head, *items]
    else:
        yield from chain(head, items)


def _is_one_cell(value: list[Any], selection: Selection) -> bool:
    """Tells whether a list is a conversation or a text's ids, and so no list of rows."""
    if is_conversation(value):
        # A table, too, may have a column `role`.
        return not any(selection.has_text_columns(list(x)) for x in value if isinstance(x, dict))
    return bool(value) and all(type(item) is int for item in value)


def _rows_of_object(value: Any, selection: Selection) -> list[Any]:
    """Returns a file's only object as one row, unless it is `{"data": [...]}` or holds columns."""
    if not (isinstance(value, dict) and value):
        return [value]
    has_text_columns = selection.has_text_columns(list(value))
    data = value.get("data")
    if not has_text_columns and isinstance(data, list) and not _is_one_cell(data, selection):
        return data

    columns = list(value.values())
    first = columns[0]
    # pandas stores each column as an object, under the rows' labels.
    has_labels = all(isinstance(x, dict) and x.keys() == first.keys() for x in columns)
    if has_labels and (has_text_columns or all(label.isdecimal() for label in first)):
        return [{name: column[label] for name, column in value.items()} for label in first]
    is_table = all(isinstance(column, list) and len(column) == len(first) for column in columns)
    is_table = is_table and not any(map(is_conversation, columns))
    if is_table and any(isinstance(cell, str | list) for cell in chain.from_iterable(columns)):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]
