"""Finds a table's header, and with it the separator.

The header is the first line that names the wanted column, if only a title or notes stand above it.
Otherwise it is the file's first line.
"""

import csv
import re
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
        is_split = line.width > 1 or line.delimiter == first.delimiter
        is_sentence = line.is_spaced and line.start > first.start and not selection.column
        return is_split and not is_sentence and selection.has_text_columns(line.cells)

    candidates = [line for table in tables.values() for line in table if is_candidate(line)]
    candidates.sort(key=lambda line: (line.start, -line.width))
    for line in candidates:
        if line.start <= first.start or _is_under_notes(line, tables, bool(selection.column)):
            return line
    if first.width == 1 and selection.has_text_columns(re.split("[,;|\t]", first.cells[0])):
        raise InputError(
            f"Line {first.start + 1} of {name} has another separator. Name it with --delimiter."
        )
    if first.width == 1 and not selection.column:
        _require_one_column(first, candidates, head, name)
    elif candidates:
        try:
            selection.text_columns(first.cells, name)
        except InputError as error:
            raise InputError(
                error.reason,
                f"Line {candidates[0].start + 1} has such a name, but what stands above it could "
                "be rows. If that line is the header, remove the lines above it.",
            ) from None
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


def _is_under_notes(line: Line, tables: dict[str, list[Line]], is_column_named: bool) -> bool:
    """Tells whether the lines above can only be a title or notes, and not the start of a table.

    Where they could be either, a column that the user has named settles it.
    """
    below = [other for other in tables[line.delimiter] if other.start > line.start]
    if not any(other.width and len(other.cells) >= line.width for other in below):
        return False
    # A spreadsheet's table need not start in its first column.
    indent = next(index for index, cell in enumerate(line.cells) if cell.strip())

    def cells_of(other: Line) -> int:
        if other.is_spaced and not line.is_spaced:
            return 1
        filled = sum(bool(cell.strip()) for cell in other.cells)
        # pandas leaves the name of its index empty.
        has_index = other.width > indent and not other.cells[indent].strip()
        return filled + has_index

    above = [other for other in tables[line.delimiter] if other.start < line.start]
    follows_blank_line = not above[-1].width
    widest = max(cells_of(x) for table in tables.values() for x in table if x.start < line.start)
    if widest == 1:
        has_one_title = sum(bool(other.width) for other in above) == 1
        return line.width > 1 or is_column_named or (has_one_title and follows_blank_line)
    if widest < line.width and follows_blank_line and is_column_named:
        return True
    # A note such as `Exported,Monday` has two cells, and needs two more signs of being one.
    is_lone_note = sum(cells_of(other) == 2 for other in above) == 1 and bool(below[0].width)
    signs = [
        line.width > 2,
        follows_blank_line,
        is_column_named or (follows_blank_line and is_lone_note),
    ]
    return widest == 2 and sum(signs) >= 2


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
