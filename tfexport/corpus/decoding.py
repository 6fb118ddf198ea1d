"""A text file's bytes as lines, whichever Unicode encoding and line ends it was saved with."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO

from tfexport.errors import InputError

# The longest row in characters, so that a file with no line ends cannot fill the memory.
LONGEST_ROW = 2**25

SURROGATE = re.compile(r"[\ud800-\udfff]")

# A strict decoder fails a whole block ahead of the reader, which loses the line's number.
_MARK = "tfexport.mark"
codecs.register_error(_MARK, lambda error: ("\udfff", getattr(error, "end", 0)))


def chunks(file: IO[bytes], name: str, size: int = 2**16) -> Iterator[str]:
    """Each line with its end as `\\n`, and a long line in parts of `size` characters."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    with io.TextIOWrapper(buffered, encoding, _MARK) as text:
        line, at_start = 1, True
        while chunk := text.readline(size):
            if SURROGATE.search(chunk):
                kind = encoding.upper()[:6].rstrip("-")
                raise InputError(f"Line {line} of {name} is not valid {kind}. Save it as UTF-8.")
            if "\0" in chunk:
                raise InputError(
                    f"Line {line} of {name} holds a NUL byte, so this is not plain text. "
                    "Save it as UTF-8, or as JSON Lines if the NUL belongs there."
                )
            # Files that were joined have a byte-order mark at each seam.
            yield chunk.lstrip("\ufeff") if at_start else chunk
            at_start = chunk.endswith("\n")
            line += at_start


def lines(file: IO[bytes], name: str) -> Iterator[str]:
    for number, line in enumerate(chunks(file, name, LONGEST_ROW + 1), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"Line {number} of {name}")
        yield line


def too_long(where: str) -> InputError:
    return InputError(f"{where} has over {LONGEST_ROW:,} characters. Split it into shorter rows.")
