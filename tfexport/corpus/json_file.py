"""JSON Lines, a line at a time, and JSON, whose list is read an item at a time."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import json_stream
from json_stream.base import StreamingJSONList

from tfexport.corpus.cells import is_conversation
from tfexport.corpus.decoding import TextFile
from tfexport.corpus.selection import Notify, Records, Selection, Unreadable, matches
from tfexport.errors import InputError, brief

_decode = json.JSONDecoder().raw_decode


def read_lines(file: TextFile, selection: Selection, notify: Notify) -> Records:
    """Under this name, people also save indented values, and one long list."""
    first, ended, _ = file.head.lstrip().replace("\r", "\n").partition("\n")
    if first.rstrip().endswith((",", "[", "{")) or (first.startswith("[") and not ended):
        yield from read(file, selection, notify)
        return
    for number, line in enumerate(file.lines(), 1):
        where, rest = f"Line {number} of {file.name}", line.strip()
        while rest:
            try:
                value, end = _decode(rest)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "Too deep a value or too long a number")
                reason = reason.removesuffix(" at").removesuffix(" starting")
                yield where, Unreadable(f"is not valid JSON. {reason}. Correct it.")
                break
            # A list on one line is a conversation if it has roles, and otherwise several rows.
            is_rows = isinstance(value, list) and not _is_one_row(value)
            yield from ((where, row) for row in (value if is_rows else [value]))
            rest = rest[end:].lstrip("\ufeff \t")


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    number = 0
    try:
        for number, value in enumerate(_rows(file, selection), 1):
            yield f"Row {number} of {file.name}", value
    except (ValueError, RecursionError, StopIteration, RuntimeError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{file.name} is not valid JSON from row {number + 1} on: {brief(error)}. Correct it."
        ) from error


def _is_one_row(value: list[Any]) -> bool:
    return is_conversation(value) or (bool(value) and all(type(item) is int for item in value))


def _rows(file: TextFile, selection: Selection) -> Iterator[Any]:
    stream, plain = file.stream(), json_stream.to_standard_types
    chunks = (
        text.replace("\ufeff", "") if not i else text
        for i, text in enumerate(iter(lambda: stream.read(2**16), ""))
    )
    values = json_stream.load_many(chunk.encode(errors="surrogatepass") for chunk in chunks)
    if file.head.lstrip().startswith("["):
        for value in values:
            items = (
                map(plain, value) if isinstance(value, StreamingJSONList) else iter([plain(value)])
            )
            first = list(islice(items, 1))
            yield from [[*first, *items]] if _is_one_row(first) else chain(first, items)
        return
    values = map(plain, values)
    first = list(islice(values, 2))
    yield from (len(first) == 1 and _rows_inside(first[0], selection)) or chain(first, values)


def _rows_inside(value: Any, selection: Selection) -> list[Any] | None:
    """The rows of `{"data": [row, …]}`, or of a table stored by column."""
    if not isinstance(value, dict):
        return None
    if not selection.is_among(list(value)):
        lists = [inner for inner in value.values() if isinstance(inner, list)]
        return lists[0] if len(lists) == 1 else None
    columns = {k: list(x.values()) if isinstance(x, dict) else x for k, x in value.items()}
    main = next(
        columns[found[0]] for names in selection.names if (found := matches(value, names[0]))
    )
    if not isinstance(main, list) or _is_one_row(main) or any(isinstance(x, dict) for x in main):
        return None
    columns = {k: x for k, x in columns.items() if isinstance(x, list) and len(x) == len(main)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
