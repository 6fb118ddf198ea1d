"""Finds a table's header, and with it the separator.

The header is the first line that names the wanted column, if only a title or notes stand above it.
Otherwise it is the file's first line.
"""

import csv
from contextlib import suppress
from typing import NamedTuple

from tfexport.data.readers.selection import Selection, format_names
from tfexport.errors import InputError

USUAL_DELIMITERS = ",;\t|"


class Line(NamedTuple):
    """This is a line as one separator splits it."""

    # The line's index in the file, from 0. A quoted cell may go on over later lines.
    start: int
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        """Returns the number of cells, less the empty ones with which spreadsheets pad a row."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_spaced(self) -> bool:
        """Tells whether a space follows each separator, as it follows a comma in a sentence."""
        return self.width > 1 and all(cell.startswith(" ") for cell in self.cells[1 : self.width])


def find_header(head: list[str], delimiters: str, selection: Selection, name: str) -> Line | None:
    """Returns the header among a file's first lines, or None if they are all blank."""
    present = [x for x in delimiters if any(x in line for line in head)]
    tables = {delimiter: _split(head, delimiter) for delimiter in present or delimiters[:1]}
    first_lines = []
    for table in tables.values():
        if line := _first_nonblank(table):
            first_lines.append(line)
    if not first_lines:
        return None
    first = max(first_lines, key=lambda line: (line.width, len(line.cells)))
    if not selection.has_header:
        return first

    def is_candidate(line: Line) -> bool:
        # A separator that a line lacks leaves it as one cell, which says nothing in its favour.
        is_plausible = line.width > 1 or line.delimiter == first.delimiter
        return is_plausible and selection.has_text_columns(line.cells)

    candidates = [line for table in tables.values() for line in table if is_candidate(line)]
    candidates.sort(key=lambda line: (line.start, -line.width))
    for line in candidates:
        if _is_under_notes(line, tables[line.delimiter], is_column_named=bool(selection.column)):
            return line
    if first.width == 1 and not selection.column:
        _require_one_column(first, candidates, head, name)
    return first


def _split(head: list[str], delimiter: str) -> list[Line]:
    """Returns the lines as `delimiter` splits them, up to the first that cannot be parsed."""
    reader = csv.reader(head, delimiter=delimiter)
    lines = []
    start = 0
    with suppress(csv.Error):
        for cells in reader:
            lines.append(Line(start, cells, delimiter))
            start = reader.line_num
    return lines


def _first_nonblank(lines: list[Line]) -> Line | None:
    return next((line for line in lines if line.width), None)


def _is_under_notes(line: Line, table: list[Line], is_column_named: bool) -> bool:
    """Tells whether the lines above can only be a title or notes, and not the start of a table."""
    position = table.index(line)
    # A spreadsheet's table need not start in its first column.
    indent = next(index for index, cell in enumerate(line.cells) if cell.strip())

    def width_of(other: Line) -> int:
        if not other.width:
            return 0
        is_sentence = other.is_spaced and not line.is_spaced
        return 1 if is_sentence else max(other.width - indent, 1)

    widths_above = [width_of(other) for other in table[:position]]
    if not any(widths_above):
        return True
    first_row = _first_nonblank(table[position + 1 :])
    if first_row and len(first_row.cells) < line.width:
        return False
    follows_blank_line = widths_above[-1] == 0
    widest = max(widths_above)
    if widest == 1:
        return line.width > 1 or follows_blank_line or is_column_named
    # A note such as `Exported,Monday` has two cells.
    return follows_blank_line and widest == 2 and (line.width > 2 or is_column_named)


def _require_one_column(first: Line, candidates: list[Line], head: list[str], name: str) -> None:
    """Raises if a first line of one cell could be a title as well as the only column's header."""
    options = f"Choose with --column between {first.cells[0][:80]!r} and"
    if candidates and candidates[0].width == 1:
        raise InputError(
            f"Line {candidates[0].start + 1} of {name} could be a row, or the header under a "
            f"title. {options} {candidates[0].cells[0]!r}."
        )
    for delimiter in USUAL_DELIMITERS:
        below = [
            line for line in _split(head, delimiter) if line.start > first.start and line.width
        ]
        is_regular = len(below) > 1 and len({len(line.cells) for line in below}) == 1
        wide = [line for line in below if line.width > 1 and not line.is_spaced]
        is_padded = delimiter == first.delimiter and len(first.cells) > 1
        if (is_regular or is_padded) and wide:
            columns = wide[0].cells[: wide[0].width]
            raise InputError(
                f"Line {first.start + 1} of {name} could be the header of one column, or a title "
                f"above several. {options} one of {format_names(columns)}."
            )
