"""Tables with a header, separated by commas, semicolons, tabs or bars."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from tfexport.corpus import columns, decoding
from tfexport.errors import InputError
from tfexport.progress import log

_DELIMITERS = ",;\t|"
# For a table of one column, whose cells may then hold any of the others unquoted.
_NO_DELIMITER = "\0"
# How far down a title and notes may push the header.
_HEAD_LINES = 20
_QUOTING = 'Put a cell that holds the separator or a quote in "quotes", and double those inside.'


def read(file: IO[bytes], name: str, wanted: str | None) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), decoding.LONGEST_ROW))
    lines = decoding.lines(file, name)
    head = list(islice(lines, _HEAD_LINES))
    skipped, delimiter = _find_header(head, wanted)
    if any(line.strip() for line in head[:skipped]):
        log.info("Taking line %d of %s as the header", skipped + 1, name)
    # Where the header has a space after each separator, those spaces are not text.
    cells = "".join(head[skipped : skipped + 1]).split(delimiter)
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    reader = csv.reader(
        chain(head[skipped:], lines),
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        strict=True,
    )
    rows = _rows(reader, skipped, name)
    _, header = next(rows, ("", []))
    if not header:
        return
    column = columns.choose(header, wanted, name)
    index, width = header.index(column), max(i + 1 for i, cell in enumerate(header) if cell.strip())
    for where, row in rows:
        if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"{where} has {len(row)} of the header's {len(header)} cells. Fill or remove it."
                if len(row) < width
                else f"{where} has {len(row)} cells, and the header {len(header)}. {_QUOTING}"
            )
        # Files that were joined have a header at each seam.
        if row != header or width == 1:
            yield columns.text_of(row[index], column, where)


def _rows(reader: Any, skipped: int, name: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the line where it starts."""
    while True:
        where = f"Line {skipped + reader.line_num + 1} of {name}"
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f"{where} has a quote that is stray or open. {_QUOTING}") from error
        if any(cell.strip() for cell in row):
            yield where, row


def _find_header(head: list[str], wanted: str | None) -> tuple[int, str]:
    """How many lines precede the header, and its delimiter."""
    first = None
    for index, line in enumerate(head):
        # Excel's `sep=;` is a hint that the header makes needless.
        if re.fullmatch(r'"?sep=.*|[\s,;|"]*', line.rstrip("\n")):
            continue
        splits = {d: next(csv.reader([line], delimiter=d)) for d in _DELIMITERS}
        best = max(splits, key=lambda d: (bool(columns.matches(splits[d], wanted)), len(splits[d])))
        named = sum(bool(cell.strip()) for cell in splits[best])
        found = index, best if len(splits[best]) > 1 else _NO_DELIMITER
        if columns.matches(splits[best], wanted):
            return found
        first = first or found
        # A title fills one cell. Under a line that fills more, a cell 'text' is data.
        if named > 1 and not line.startswith("#"):
            return found
    return first or (len(head), ",")
