"""Reads a text file a line at a time, whether or not it is compressed."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

import webencodings
from xopen import xopen

from tfexport.errors import InputError

# A row may have this many characters, so that a file with no line ends cannot fill the memory.
LONGEST_ROW = 2**25
_CHUNK_BYTES = 2**16
# A strict decoder would fail a whole chunk. A lone surrogate fails just the row that holds it.
_MARK_BAD_BYTES = "tfexport.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udfff", getattr(error, "end", 0)))


def is_text(text: str) -> bool:
    """Tells whether `text` has no lone surrogate, which is what an undecodable byte becomes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class TextFile:
    """A file is in the encoding that its byte-order mark says, or else in `encoding` or UTF-8.

    A byte that is not UTF-8 could be damage, or the sign of another encoding. So it stops the
    reading until an encoding is named, and from then on fails only its own row.
    """

    def __init__(self, raw: IO[bytes], name: str, encoding: str | None) -> None:
        self.name = name
        self._has_named_encoding = encoding is not None
        decompressed = xopen(raw, "rb", threads=0)
        chunks = iter(partial(decompressed.read, _CHUNK_BYTES), b"")
        codec = codecs.lookup(encoding or "utf-8")
        # The byte-order mark of UTF-32 starts as that of UTF-16 does.
        if codec.name.startswith("utf-32"):
            self._chunks = codecs.iterdecode(chunks, codec.name, _MARK_BAD_BYTES)
        else:
            unmarked = webencodings.Encoding(codec.name, codec)
            self._chunks, _ = webencodings.iter_decode(chunks, unmarked, _MARK_BAD_BYTES)

    def fragments(self, keeps_line_ends: bool = False) -> Iterator[tuple[int, str]]:
        """Yields each line with its number, in several fragments if the line spans chunks."""
        newlines = io.IncrementalNewlineDecoder(None, translate=not keeps_line_ends)
        number = 1
        for chunk in chain(self._chunks, [""]):
            for fragment in io.StringIO(newlines.decode(chunk, final=not chunk), newline=""):
                if not (self._has_named_encoding or is_text(fragment)):
                    raise InputError(
                        f"Line {number} of {self.name} is not UTF-8. Name the file's encoding with "
                        "--encoding: Excel's plain CSV is cp1252 in Western Europe and the "
                        "Americas. If only that line is damaged, name utf-8."
                    )
                yield number, fragment
                if fragment.endswith(("\n", "\r")):
                    number += 1

    def lines(self) -> Iterator[str]:
        """Yields each whole line, with its end as `\\n`."""
        line = ""
        for number, fragment in self.fragments():
            line += fragment
            if len(line) > LONGEST_ROW:
                raise InputError(
                    f"Line {number} of {self.name} has over {LONGEST_ROW:,} characters. "
                    "Split it into shorter rows."
                )
            if fragment.endswith("\n"):
                # Files that were joined have a byte-order mark at each seam.
                yield line.lstrip("\ufeff")
                line = ""
        if line:
            yield line.lstrip("\ufeff")
