"""A text file's bytes as lines, however it was compressed and encoded."""

import codecs
import io
from collections.abc import Iterator
from typing import IO, Any

import chardet
from xopen import xopen

from tfexport.corpus.selection import Notify
from tfexport.errors import InputError

# The longest row in characters, so that a file with no line ends cannot fill the memory.
LONGEST_ROW = 2**25
_SAMPLE_BYTES = 2**17
# Their bytes are all ASCII, so UTF-8 that quotes one of their escapes would pass for them.
_SEVEN_BIT = (
    "ascii",
    "utf-7",
    "hz",
    "iso2022_kr",
    "iso2022_jp_2",
    "iso2022_jp_2004",
    "iso2022_jp_ext",
)

# A strict decoder fails a whole block. A lone surrogate fails just the row that holds it.
_MARK = "tfexport.mark"
codecs.register_error(_MARK, lambda error: ("\udfff", getattr(error, "end", 0)))


class TextFile:
    def __init__(self, raw: IO[bytes], name: str, encoding: str | None, notify: Notify) -> None:
        self.name = name
        self._file: Any = xopen(raw, "rb", threads=0)
        self._sample = self._file.read(_SAMPLE_BYTES)
        guess = chardet.detect(
            self._sample,
            prefer_superset=True,
            exclude_encodings=_SEVEN_BIT,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
        )
        self._encoding = (
            encoding or ("utf-8" if _is_ascii(self._sample) else guess["encoding"]) or "utf-8"
        )
        try:
            # The start of the text.
            self.head = self._sample.decode(self._encoding, _MARK).lstrip("\ufeff")
        except LookupError:
            raise InputError(
                f"There is no encoding {encoding!r}. Give one such as cp1252."
            ) from None
        if not (encoding or self._encoding.lower().startswith("utf")):
            notify(
                f"{name} is not UTF-8, and is read as {self._encoding}. If that is wrong, name "
                "its encoding with --encoding."
            )

    def stream(self, keeps_line_ends: bool = False) -> IO[str]:
        whole = io.BufferedReader(_Joined(self._sample, self._file))
        return io.TextIOWrapper(whole, self._encoding, _MARK, "" if keeps_line_ends else None)

    def lines(self) -> Iterator[str]:
        """Each with its end as `\\n`."""
        stream = self.stream()
        for number, line in enumerate(iter(lambda: stream.readline(LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise InputError(
                    f"Line {number} of {self.name} has over {LONGEST_ROW:,} characters. "
                    "Split it into shorter rows."
                )
            # Files that were joined have a byte-order mark at each seam.
            yield line.lstrip("\ufeff")


def _is_ascii(sample: bytes) -> bool:
    return sample.isascii() and b"\0" not in sample


class _Joined(io.RawIOBase):
    """A file with what was read of it put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: Any) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or self._rest.readinto(buffer)
