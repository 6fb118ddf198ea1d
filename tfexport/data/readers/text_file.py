"""Reads plain text, which has a text on each line."""

from tfexport.data.readers.selection import Notify, Records, Selection, Unreadable
from tfexport.data.readers.text_decoding import TextFile
from tfexport.errors import InputError

# A passage ends once it has this many characters.
_PASSAGE_CHARACTERS = 2**16
_HOLDS_NUL = "holds a NUL byte, so this is not plain text."


def require_encoding_for_nul(where: str, selection: Selection) -> None:
    """Raises for a NUL byte unless an encoding is named, since it may mean a wrong encoding."""
    if selection.encoding is None:
        raise InputError(
            f"{where} {_HOLDS_NUL} If the file is UTF-32, or UTF-16 with no byte-order mark, name "
            "that with --encoding. If only that line is damaged, name utf-8."
        )


def nul_record(where: str, selection: Selection) -> tuple[str, Unreadable]:
    """Returns the record of a row with a NUL byte, or raises if no encoding is named."""
    require_encoding_for_nul(where, selection)
    return where, Unreadable(f"{_HOLDS_NUL} Save it as JSON Lines if the NUL belongs there.")


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    """Yields a record for each line, or for each passage if the selection has `reads_all_text`."""
    if selection.column is not None or selection.others:
        raise InputError(
            f"{file.name} is read as plain text, which has no columns. If it is a table, name its "
            "separator with --delimiter. Or end the file's name in .csv, .jsonl or .json."
        )
    if selection.reads_all_text:
        yield from _passages(file, selection)
        return
    for number, line in enumerate(file.lines(), 1):
        if number == 1 and line.startswith(('{"', '[{"')):
            notify(f"{file.name} is read as plain text. If it is JSON, end its name in .jsonl.")
        where = f"Line {number} of {file.name}"
        if "\0" in line:
            yield nul_record(where, selection)
        else:
            yield where, line.removesuffix("\n")


def _passages(file: TextFile, selection: Selection) -> Records:
    """Yields many lines at once, with their own line ends."""
    first_line = 1
    passage = ""
    for number, fragment in file.fragments(keeps_line_ends=True):
        if "\0" in fragment:
            require_encoding_for_nul(f"Line {number} of {file.name}", selection)
        if len(passage) >= _PASSAGE_CHARACTERS:
            yield f"The passage from line {first_line} of {file.name}", passage
            first_line = number
            passage = ""
        passage += fragment
    if passage:
        yield f"The passage from line {first_line} of {file.name}", passage
