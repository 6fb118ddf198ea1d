"""Finds a table's header, and with it the separator.

The header is the first line that names the wanted column, if only a title or notes stand above it.
Otherwise it is the file's first line.
"""

import csv
from contextlib import suppress
from typing import NamedTuple

from tfexport.data.readers.selection import Selection, listed
from tfexport.errors import InputError

USUAL_DELIMITERS = ",;\t|"


class Line(NamedTuple):
    """This is a line as one separator splits it. `start` counts from 0."""

    start: int
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        """This leaves out the empty cells with which spreadsheets pad every row."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_spaced(self) -> bool:
        """Tells whether a space follows each separator, as it follows a comma in a sentence."""
        return self.width > 1 and all(cell.startswith(" ") for cell in self.cells[1 : self.width])


def find_header(head: list[str], delimiters: str, selection: Selection, name: str) -> Line | None:
    """Returns the header among a file's first lines, or None if they are all blank."""
    present = [x for x in delimiters if any(x in line for line in head)] or delimiters[:1]
    tables = {delimiter: _split(head, delimiter) for delimiter in present}
    firsts = [line for table in tables.values() for line in [x for x in table if x.width][:1]]
    if not firsts:
        return None
    first = max(firsts, key=lambda line: (line.width, len(line.cells)))
    if not selection.has_header:
        return first
    # Any separator that a line lacks leaves it as one cell, which says nothing for that separator.
    naming = [
        line
        for table in tables.values()
        for line in table
        if selection.is_among(line.cells) and (line.width > 1 or line.delimiter == first.delimiter)
    ]
    naming.sort(key=lambda line: (line.start, -line.width))
    for line in naming:
        if _is_under_notes(line, tables[line.delimiter], is_asked_for=bool(selection.column)):
            return line
    if first.width == 1 and not selection.column:
        _require_one_column(first, naming, head, name)
    return first


def _split(head: list[str], delimiter: str) -> list[Line]:
    reader, lines, start = csv.reader(head, delimiter=delimiter), [], 0
    with suppress(csv.Error):
        for cells in reader:
            lines.append(Line(start, cells, delimiter))
            start = reader.line_num
    return lines


def _is_under_notes(line: Line, table: list[Line], is_asked_for: bool) -> bool:
    """Tells whether the lines above can only be a title or notes, and not the start of a table."""
    above, below = table[: table.index(line)], table[table.index(line) + 1 :]
    # A spreadsheet's table need not start in its first column.
    indent = next(index for index, cell in enumerate(line.cells) if cell.strip())

    def width_of(other: Line) -> int:
        is_sentence = other.is_spaced and not line.is_spaced
        return other.width and (1 if is_sentence else max(other.width - indent, 1))

    widths = list(map(width_of, above))
    if not any(widths):
        return True
    if len(next((x for x in below if x.width), line).cells) < line.width:
        return False
    is_set_apart, widest = not widths[-1], max(widths)
    if widest == 1:
        return line.width > 1 or is_set_apart or is_asked_for
    # A note such as `Exported,Monday` has two cells.
    return is_set_apart and widest == 2 and (line.width > 2 or is_asked_for)


def _require_one_column(first: Line, naming: list[Line], head: list[str], name: str) -> None:
    """A first line of one cell heads the only column, unless it could also be a title."""
    options = f"Choose with --column between {first.cells[0][:80]!r} and"
    if naming and naming[0].width == 1:
        raise InputError(
            f"Line {naming[0].start + 1} of {name} could be a row, or the header under a title. "
            f"{options} {naming[0].cells[0]!r}."
        )
    for delimiter in USUAL_DELIMITERS:
        below = [x for x in _split(head, delimiter) if x.start > first.start and x.width]
        is_regular = len(below) > 1 and len({len(x.cells) for x in below}) == 1
        wide = [x for x in below if x.width > 1 and not x.is_spaced]
        is_padded = delimiter == first.delimiter and len(first.cells) > 1
        if (is_regular or is_padded) and wide:
            raise InputError(
                f"Line {first.start + 1} of {name} could be the header of one column, or a title "
                f"above several. {options} one of {listed(wide[0].cells[: wide[0].width])}."
            )
