"""JSON Lines, and JSON. A list is read an item at a time, however the file breaks its lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from tfexport.corpus import columns, decoding
from tfexport.corpus.columns import Record
from tfexport.errors import InputError

_SPACE = re.compile(r"\s*")
# An error this near the end of what was read may be a value that goes on, such as `-Infini`.
_NEAR_THE_END = 12


def read_lines(file: IO[bytes], name: str, wanted: str | None) -> Iterator[str]:
    return columns.texts_of(_flattened(_Stream(file, name).values()), wanted, name)


def _flattened(records: Iterator[Record]) -> Iterator[Record]:
    """A list on one line is a conversation if it has roles, and otherwise several rows."""
    for where, value in records:
        is_rows = isinstance(value, list) and not any(
            isinstance(item, dict) and "role" in item for item in value
        )
        yield from ((where, row) for row in (value if is_rows else [value]))


def read(file: IO[bytes], name: str, wanted: str | None) -> Iterator[str]:
    return columns.texts_of(_records(_Stream(file, name), name, wanted), wanted, name)


def _records(stream: "_Stream", name: str, wanted: str | None) -> Iterator[Record]:
    if stream.peek() == "[":
        while stream.peek():
            yield from stream.items()
        return
    values = stream.values()
    first = list(islice(values, 2))
    if len(first) == 1 and (rows := _rows_inside(first[0][1], wanted)):
        yield from ((f"Row {number} of {name}", row) for number, row in enumerate(rows, 1))
    else:
        yield from chain(first, values)


def _rows_inside(value: Any, wanted: str | None) -> list[Any] | None:
    """The rows of `{"data": [row, …]}`, or of a table stored by column."""
    if not isinstance(value, dict):
        return None
    if found := columns.matches(value, wanted):
        cells = value[found[0]]
        cells = list(cells.values()) if isinstance(cells, dict) else cells
        if isinstance(cells, list) and not any(isinstance(cell, dict) for cell in cells):
            return [{found[0]: cell} for cell in cells]
        return None
    lists = [inner for inner in value.values() if isinstance(inner, list)]
    return lists[0] if len(lists) == 1 else None


class _Stream:
    """Hands `json` one value at a time, and keeps count of the lines."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._chunks, self._name = decoding.chunks(file, name), name
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[Record]:
        while self.peek():
            yield self._value()

    def items(self) -> Iterator[Record]:
        self._expect("[")
        while self.peek() != "]":
            yield self._value()
            if self.peek() != "]":
                self._expect(",")
        self._expect("]")

    def peek(self) -> str:
        """The next character past white space; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"Expecting {mark!r}", self._line)
        self._at += 1

    def _value(self) -> Record:
        where = f"Line {self._line} of {self._name}"
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near = error.pos >= len(self._text) - _NEAR_THE_END
                line = self._line_of(error)
                if (near or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise self._invalid(error.msg, line) from error
            except (RecursionError, ValueError) as error:
                raise self._invalid("Too deep a value or too long a number", self._line) from error
            self._advance(end)
            return where, value

    def _line_of(self, error: json.JSONDecodeError) -> int:
        read = self._text[self._at : error.pos]
        # Where a line opens with the error, the one before it was cut short.
        return self._line + (read.rstrip() if read.endswith("\n") else read).count("\n")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is at hand, so that a long value is parsed again only a few times."""
        parts = [self._text[self._at :]]
        if (missing := len(parts[0])) > decoding.LONGEST_ROW:
            raise InputError(
                f"The value on line {self._line} of {self._name} has over "
                f"{decoding.LONGEST_ROW:,} characters. Save its rows as a list, or as JSON Lines."
            )
        for chunk in self._chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _invalid(self, reason: str, line: int) -> InputError:
        reason = re.sub("( starting)? at$", "", reason)
        if reason == "Invalid control character":
            reason = "A string is left open, or holds a raw tab or line end"
        return InputError(f"Line {line} of {self._name} is not valid JSON. {reason}. Correct it.")
