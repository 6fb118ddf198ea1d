"""Reads plain text, which has a text on each line."""

from tfexport.data.readers.decoding import TextFile
from tfexport.data.readers.selection import Notify, Records, Selection, Unreadable
from tfexport.errors import InputError

_PASSAGE = 2**16


def holding_nul(where: str, selection: Selection) -> tuple[str, Unreadable]:
    """Returns the record of a row with a NUL, which may also mean that the encoding is wrong."""
    problem = "holds a NUL byte, so this is not plain text."
    if selection.encoding is None:
        raise InputError(
            f"{where} {problem} If the file is UTF-32, or UTF-16 with no byte-order mark, name "
            "that with --encoding. If only that line is damaged, name utf-8."
        )
    return where, Unreadable(f"{problem} Save it as JSON Lines if the NUL belongs there.")


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    if selection.column is not None or selection.others:
        raise InputError(
            f"{file.name} is read as plain text, which has no columns. If it is a table, name its "
            "separator with --delimiter. Or end the file's name in .csv, .jsonl or .json."
        )
    if selection.takes_all:
        yield from _passages(file, selection)
        return
    for number, line in enumerate(file.lines(), 1):
        if number == 1 and line.startswith(('{"', '[{"')):
            notify(f"{file.name} is read as plain text. If it is JSON, end its name in .jsonl.")
        where = f"Line {number} of {file.name}"
        yield holding_nul(where, selection) if "\0" in line else (where, line.removesuffix("\n"))


def _passages(file: TextFile, selection: Selection) -> Records:
    """Yields many lines at once, with their own line ends."""
    start, passage = 1, ""
    for number, piece in file.pieces(keeps_line_ends=True):
        if "\0" in piece and selection.encoding is None:
            yield holding_nul(f"Line {number} of {file.name}", selection)
        if len(passage) >= _PASSAGE:
            yield f"The passage from line {start} of {file.name}", passage
            start, passage = number, ""
        passage += piece
    if passage:
        yield f"The passage from line {start} of {file.name}", passage
