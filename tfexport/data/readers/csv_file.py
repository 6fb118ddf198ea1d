"""Reads tables whose cells are separated by commas, semicolons, tabs or another character."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

from tfexport.data.readers.csv_header import USUAL_DELIMITERS, Line, find_header
from tfexport.data.readers.selection import Notify, Records, Selection, Unreadable
from tfexport.data.readers.text_decoding import LONGEST_ROW, TextFile
from tfexport.data.readers.text_file import nul_record, require_encoding_for_nul
from tfexport.errors import InputError
from tfexport.progress import count

# A table of one column gets this delimiter, so that its cells may hold any real one unquoted.
_NO_DELIMITER = "\uffff"
# A title and notes may push the header down only within this many lines.
_HEAD_LINES = 40
_QUOTING_FIX = (
    'Put a cell that holds the separator or a quote in "quotes", and double those inside.'
)


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    """Yields each row as its cells by column. Without a header, the columns are "1", "2", …"""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines = file.lines()
    head = list(islice(lines, _HEAD_LINES))
    if not head:
        return
    if "\0" in head[0]:
        require_encoding_for_nul(f"Line 1 of {file.name}", selection)
    delimiter = selection.delimiter
    # Excel reads the separator from such a line.
    if hint := re.match('"?sep=(.)', head[0]):
        head[0] = "\n"
        delimiter = delimiter or hint[1]
    header = find_header(head, delimiter or USUAL_DELIMITERS, selection, file.name)
    if header is None:
        return
    if len(header.cells) == 1 and delimiter is None:
        header = header._replace(delimiter=_NO_DELIMITER)
    rows = _split_rows(chain(head[header.start :], lines), header, file.name, selection)
    columns = [str(number) for number in range(1, header.width + 1)]
    if selection.has_header:
        where, columns = next(rows)
        if isinstance(columns, Unreadable):
            raise InputError(f"{where} {columns}")
        # This raises if a chosen column is missing.
        selection.columns_to_read(columns, file.name)
        _report_header(head, header, where, selection, notify)

    has_reported_repeat = False
    for where, row in rows:
        if isinstance(row, Unreadable):
            yield where, row
        elif not "".join(row).strip():
            # An empty line is a row only where a row is one cell.
            if row or header.width == 1:
                yield where, dict.fromkeys(columns, "")
        elif len(row) < header.width:
            problem = f"has {len(row)} of the header's {len(columns)} cells. Fill or remove it."
            yield where, Unreadable(problem)
        elif any(cell.strip() for cell in row[len(columns) :]):
            problem = f"has {len(row)} cells, and the header {len(columns)}. {_QUOTING_FIX}"
            yield where, Unreadable(problem)
        elif row == columns and header.width != 1 and selection.has_header:
            # Files that were joined have a header at each seam.
            if not has_reported_repeat:
                notify(f"{where} repeats the header. All such lines are left out.")
                has_reported_repeat = True
        else:
            yield where, dict(zip(columns, row, strict=False))


def _report_header(
    head: list[str], header: Line, where: str, selection: Selection, notify: Notify
) -> None:
    """Tells the user if the header is a guess, or if lines above it are left out."""
    above = [line.strip() for line in head[: header.start] if line.strip(' ,;|"\t\n')]
    if above:
        notify(
            f"{where} is taken as the header, which leaves out {count(len(above), 'line')} "
            f"above it, from {above[0][:80]!r}. If the table has no header, use --no-header."
        )
    elif not selection.has_text_columns(header.cells):
        notify(
            f"{where}, {head[header.start].strip()[:80]!r}, is taken as the header. If it is "
            "data, use --no-header."
        )


def _split_rows(lines: Iterator[str], header: Line, name: str, selection: Selection) -> Records:
    """Yields each row's cells, with the line where it starts. A bad quote costs only its line."""
    # These are the lines that the parser has taken for the present row.
    row_lines: list[str] = []
    # A bad quote swallows the lines after it, which are then parsed again from here.
    retried_lines: deque[str] = deque()

    def feed() -> Iterator[str]:
        while True:
            line = retried_lines.popleft() if retried_lines else next(lines, "")
            if not line:
                return
            row_lines.append(line)
            yield line

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(
            feed(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        )

    # Most programs write tab-separated text with no quoting, but spreadsheets and pandas quote it.
    has_tabs = header.delimiter == "\t"
    reader = new_reader()
    number = header.start + 1
    while True:
        number += len(row_lines)
        row_lines.clear()
        where = f"Line {number} of {name}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells and has_tabs and len(row_lines) > 1 and _are_rows(row_lines, header, where):
            cells = None
        if cells is None:
            retried_lines.extendleft(reversed(row_lines[1:]))
            del row_lines[1:]
            reader = new_reader()
            # R escapes a quote with a backslash, which would then stay in the text.
            if not has_tabs or '\\"' in row_lines[0]:
                yield where, Unreadable(f"has a quote that is stray or open. {_QUOTING_FIX}")
                continue
            cells = row_lines[0].removesuffix("\n").split("\t")
        if "\0" in "".join(cells):
            yield nul_record(where, selection)
        else:
            yield where, cells


def _are_rows(lines: list[str], header: Line, where: str) -> bool:
    """Tells whether tab-separated lines that a quote spans are rows, rather than one cell."""
    tabs = len(header.cells) - 1
    is_row = [x.count("\t") == tabs and not x[0].isspace() for x in lines if not x.isspace()]
    if tabs and all(is_row):
        return True
    if tabs and sum(is_row) <= 1:
        return False
    raise InputError(
        f"{where} opens a quote that closes on a later line. If those lines are one cell, save the "
        "table with commas. If each is a row, remove that quote."
    )
