"""Tables separated by commas, semicolons, tabs or bars. The header shows which."""

import csv
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from tfexport.corpus.decoding import LONGEST_ROW, TextFile
from tfexport.corpus.selection import Notify, Records, Selection, Unreadable
from tfexport.corpus.text_file import NUL
from tfexport.progress import count

_DELIMITERS = ",;\t|"
# For a table of one column, whose cells may then hold any of the others unquoted.
_NO_DELIMITER = "\uffff"
# How far down a title and notes may push the header.
_HEAD_LINES = 40
_QUOTING = 'Put a cell that holds the separator or a quote in "quotes", and double those inside.'


class _Line(NamedTuple):
    start: int
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        """Spreadsheets pad every row with empty cells."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines = file.lines()
    # Excel's `sep=;` is a hint that the header makes needless.
    head = ["\n" if x.startswith(("sep=", '"sep=')) else x for x in islice(lines, 1)]
    head += islice(lines, _HEAD_LINES)
    first = max(
        (_header(head, delimiter, selection) for delimiter in _DELIMITERS),
        key=lambda line: (selection.is_among(line.cells), line.width, len(line.cells)),
    )
    # Where the header has a space after each separator, those spaces are not text.
    is_spaced = len(first.cells) > 1 and all(cell.startswith(" ") for cell in first.cells[1:])
    reader = csv.reader(
        chain(head[first.start :], lines),
        delimiter=first.delimiter if len(first.cells) > 1 else _NO_DELIMITER,
        skipinitialspace=is_spaced,
        strict=True,
    )
    rows = _rows(reader, first.start, file.name)
    if not first.width:
        return
    header = [str(number) for number in range(1, first.width + 1)]
    if selection.has_header:
        where, header = next(rows)
        if isinstance(header, Unreadable):
            yield where, header
            header = first.cells
        if above := [line.strip() for line in head[: first.start] if line.strip(' ,;|"\t\n')]:
            notify(
                f"{where} is taken as the header, which leaves out {count(len(above), 'line')} "
                f"above it, from {above[0][:80]!r}. If the table has no header, use --no-header."
            )
        elif not selection.is_among(header):
            notify(
                f"{where}, {head[first.start].strip()[:80]!r}, is taken as the header. If it is "
                "data, use --no-header."
            )
        selection.needed(header, file.name)
    repeats = 0
    for where, row in rows:
        if isinstance(row, Unreadable):
            yield where, row
        elif not "".join(row).strip():
            # An empty line is a row only where a row is one cell.
            if row or first.width == 1:
                yield where, dict.fromkeys(header, "")
        elif len(row) < first.width:
            yield (
                where,
                Unreadable(
                    f"has {len(row)} of the header's {len(header)} cells. Fill or remove it."
                ),
            )
        elif any(cell.strip() for cell in row[len(header) :]):
            yield (
                where,
                Unreadable(f"has {len(row)} cells, and the header {len(header)}. {_QUOTING}"),
            )
        elif row != header or first.width == 1 or not selection.has_header:
            yield where, dict(zip(header, row, strict=False))
        # Files that were joined have a header at each seam.
        elif (repeats := repeats + 1) == 1:
            notify(f"{where} repeats the header. All such lines are left out.")


def _rows(reader: Any, skipped: int, name: str) -> Records:
    """Each row, with the line where it starts."""
    while True:
        where = f"Line {(start := skipped + reader.line_num + 1)} of {name}"
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error:
            end = skipped + reader.line_num
            reach = f", and runs to line {end}" * (end > start)
            yield where, Unreadable(f"has a quote that is stray or open{reach}. {_QUOTING}")
            continue
        yield where, NUL if "\0" in "".join(row) else row


def _header(head: list[str], delimiter: str, selection: Selection) -> _Line:
    """The first line, unless that is a title or a note: narrower, or set apart by a blank line."""
    reader, lines, index = csv.reader(head, delimiter=delimiter), [], 0
    with suppress(csv.Error):
        for cells in reader:
            lines.append(_Line(index, cells, delimiter))
            index = reader.line_num
    filled = [line for line in lines if line.width]
    if not (filled and selection.has_header):
        return filled[0] if filled else _Line(0, [], delimiter)
    top = lines.index(filled[0])
    gap = next((line.start for line in lines[top:] if not line.width), None)
    apart = next((line for line in filled if gap is not None and line.start > gap), None)
    wider, widest = [], 0
    for line in filled:
        # In one column, a title has no other mark than the very name right below it.
        is_name = line in filled[1:2] and (line.cells[0],) in selection.names and line.width == 1
        if (line.width > widest or line is apart or is_name) and selection.is_among(line.cells):
            return line
        if line.width > widest:
            wider.append(line)
            widest = 1 if line.cells[0].startswith("# ") else line.width
    for line in wider[::-1]:
        below = [len(x.cells) == len(line.cells) for x in filled if x.start > line.start]
        if below and all(below):
            return line
    return filled[0]
