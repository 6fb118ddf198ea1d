"""Plain text, with a text on each line."""

from tfexport.corpus.decoding import TextFile
from tfexport.corpus.selection import Notify, Records, Selection, Unreadable
from tfexport.errors import InputError

NUL = Unreadable(
    "holds a NUL byte, so this is not plain text. Save it as UTF-8, or as JSON Lines if the NUL "
    "belongs there."
)
_PASSAGE = 2**16


def read(file: TextFile, selection: Selection, notify: Notify) -> Records:
    if selection.column is not None or selection.others:
        raise InputError(
            f"{file.name} is read as plain text, which has no columns. Leave out --column and "
            "other column options, or end the file's name in .csv, .jsonl or .json."
        )
    if file.head.startswith(('{"', '[{"')):
        notify(f"{file.name} is read as plain text. If it is JSON, end its name in .jsonl.")
    if selection.takes_all:
        stream, number = file.stream(keeps_line_ends=True), 1
        while passage := stream.read(_PASSAGE) + stream.readline(_PASSAGE):
            yield f"The passage from line {number} of {file.name}", passage
            number += passage.count("\n")
        return
    for number, line in enumerate(file.lines(), 1):
        yield f"Line {number} of {file.name}", NUL if "\0" in line else line.removesuffix("\n")
