"""Reads tables whose cells are separated by commas, semicolons, tabs or another character."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

from tfexport.data.readers.csv_header import USUAL_DELIMITERS, Line, find_header
from tfexport.data.readers.decoding import LONGEST_ROW, TextFile
from tfexport.data.readers.selection import Notify, Records, Selection, Unreadable
from tfexport.data.readers.text_file import holding_nul
from tfexport.errors import InputError
from tfexport.progress import count

# For a table of one column, whose cells may then hold any of the others unquoted.
_NO_DELIMITER = "\uffff"
# How far down a title and notes may push the header.
_HEAD_LINES = 40
_QUOTING = 'Put a cell that holds the separator or a quote in "quotes", and double those inside.'


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines, delimiter = file.lines(), selection.delimiter
    head = list(islice(lines, _HEAD_LINES))
    if head and "\0" in head[0]:
        holding_nul(f"Line 1 of {file.name}", selection)
    # Excel reads the separator from such a line.
    if head and (hint := re.match('"?sep=(.)', head[0])):
        head[0], delimiter = "\n", delimiter or hint[1]
    if not (first := find_header(head, delimiter or USUAL_DELIMITERS, selection, file.name)):
        return
    if len(first.cells) == 1 and delimiter is None:
        first = first._replace(delimiter=_NO_DELIMITER)
    rows = _rows(chain(head[first.start :], lines), first, file.name, selection)
    header = [str(number) for number in range(1, first.width + 1)]
    if selection.has_header:
        where, header = next(rows)
        if isinstance(header, Unreadable):
            raise InputError(f"{where} {header}")
        selection.needed(header, file.name)
        _report_header(head, first, where, selection, notify)
    repeats = 0
    for where, row in rows:
        if isinstance(row, Unreadable):
            yield where, row
        elif not "".join(row).strip():
            # An empty line is a row only where a row is one cell.
            if row or first.width == 1:
                yield where, dict.fromkeys(header, "")
        elif len(row) < first.width:
            problem = f"has {len(row)} of the header's {len(header)} cells. Fill or remove it."
            yield where, Unreadable(problem)
        elif any(cell.strip() for cell in row[len(header) :]):
            problem = f"has {len(row)} cells, and the header {len(header)}. {_QUOTING}"
            yield where, Unreadable(problem)
        elif row != header or first.width == 1 or not selection.has_header:
            yield where, dict(zip(header, row, strict=False))
        # Files that were joined have a header at each seam.
        elif (repeats := repeats + 1) == 1:
            notify(f"{where} repeats the header. All such lines are left out.")


def _report_header(
    head: list[str], header: Line, where: str, selection: Selection, notify: Notify
) -> None:
    if above := [line.strip() for line in head[: header.start] if line.strip(' ,;|"\t\n')]:
        notify(
            f"{where} is taken as the header, which leaves out {count(len(above), 'line')} "
            f"above it, from {above[0][:80]!r}. If the table has no header, use --no-header."
        )
    elif not selection.is_among(header.cells):
        if header.width == 1 and selection.is_among(re.split("[,;|\t]", header.cells[0])):
            raise InputError(f"{where} has another separator. Name it with --delimiter.")
        notify(
            f"{where}, {head[header.start].strip()[:80]!r}, is taken as the header. If it is "
            "data, use --no-header."
        )


def _rows(lines: Iterator[str], header: Line, name: str, selection: Selection) -> Records:
    """Yields each row's cells, with the line where it starts. A bad quote costs only its line."""
    again, taken, number = deque[str](), list[str](), header.start + 1

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(
            feed(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        )

    # Most programs write tab-separated text with no quoting, but spreadsheets and pandas quote it.
    has_tabs, reader = header.delimiter == "\t", new_reader()
    while True:
        number += len(taken)
        taken.clear()
        where = f"Line {number} of {name}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells and has_tabs and len(taken) > 1:
            if len(header.cells) == 1:
                raise InputError(
                    f"{where} opens a quote that closes on a later line. End the file's name in "
                    ".csv if those lines are one cell, or in .txt if each is a text."
                )
            if any("\n" in cell and "\t" in cell for cell in cells):
                cells = None
        if cells is None:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = new_reader()
            if not has_tabs:
                yield where, Unreadable(f"has a quote that is stray or open. {_QUOTING}")
                continue
            cells = taken[0].removesuffix("\n").split("\t")
        yield holding_nul(where, selection) if "\0" in "".join(cells) else (where, cells)
