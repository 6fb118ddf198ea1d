"""Keeps the texts of one comparison and their tokens on disk, so that any can be shown."""

import sqlite3
import weakref

import numpy as np

from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff.comparison import Comparison

# With its tokens, a text takes about seven times its own size.
_MOST_BYTES = 2**30


class Archive:
    """Holds texts 1 to `size`. It takes no more once it is full, or the disk is."""

    def __init__(self) -> None:
        self.size = self._bytes = 0
        # A database with no name is a temporary file, which no exit leaves behind.
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.execute("CREATE TABLE texts (number INTEGER PRIMARY KEY, data, student, teacher)")
        weakref.finalize(self, self._db.close)

    def add(self, row: Comparison) -> None:
        """Stores the next text, if there is room."""
        if self._bytes >= _MOST_BYTES:
            return
        blobs = row.data, _packed(row.student), _packed(row.teacher)
        try:
            self._db.execute("INSERT INTO texts VALUES (?, ?, ?, ?)", (row.number, *blobs))
        except (sqlite3.OperationalError, sqlite3.DataError):
            self._bytes = _MOST_BYTES
        else:
            self.size = row.number
            self._bytes += sum(map(len, blobs))

    def get(self, number: int) -> Comparison:
        """Returns the comparison of text `number`, which is from 1 to `size`."""
        query = "SELECT data, student, teacher FROM texts WHERE number = ?"
        data, student, teacher = self._db.execute(query, (number,)).fetchone()
        return Comparison.of(number, data.decode(), _unpacked(student), _unpacked(teacher))


def _packed(tokens: TokenSpans) -> bytes:
    return np.array([tokens.ids, tokens.start, tokens.end], np.int32).tobytes()


def _unpacked(blob: bytes) -> TokenSpans:
    return TokenSpans(*np.frombuffer(blob, np.int32).reshape(3, -1).astype(np.int64))
