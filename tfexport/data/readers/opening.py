"""Opens a list of texts, files or a Hugging Face dataset as a stream of texts or of rows."""

import codecs
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row, rows_of
from tfexport.data.readers.selection import Notify, Selection
from tfexport.data.readers.sources import DataSource, SourceReader, sources_of
from tfexport.errors import InputError
from tfexport.progress import count, log


@dataclass(frozen=True)
class Corpus:
    """A corpus is a stream of texts, with a way to tell its progress."""

    texts: Iterator[str]
    # Given how many texts are done, this returns their share of the whole, or None if unknown.
    share_done: Callable[[int], float | None]
    # Messages about what was left out or guessed. The list is complete once the corpus is closed.
    notices: list[str] = field(default_factory=list)
    # Once the texts have been read, this tells whether a limit left anything unread.
    has_more: Callable[[], bool] = lambda: False


def corpus_of_texts(texts: Sequence[str], limit: int | None = None) -> Corpus:
    """Returns a corpus of the first `limit` of these texts."""
    texts = texts[:limit]
    for number, text in enumerate(texts, 1):
        if any("\ud800" <= character <= "\udfff" for character in set(text)):
            raise InputError(f"Text {number} is not valid UTF-8. Convert it to UTF-8.")
    return Corpus(iter(texts), lambda done: done / len(texts))


class RowReader:
    """This reads the rows of several sources once, or of `only` the source at that index."""

    def __init__(
        self,
        sources: Sequence[DataSource],
        selection: Selection,
        notify: Notify,
        only: int | None = None,
    ) -> None:
        self.notify = notify
        self._sources = sources
        self._selection = selection
        self._only = only
        # These are the index and the reader of the source that is being read.
        self._index = 0
        self._reader: SourceReader | None = None

    def rows(self) -> Generator[tuple[int, Row], None, None]:
        """Yields each row after the index of its source."""
        for index, source in enumerate(self._sources):
            if self._only not in (None, index):
                continue
            self._index = index
            self._reader = SourceReader(source, self._selection, self.notify)
            rows = rows_of(self._reader.records(), self._selection, source.name, self.notify)
            with closing(rows):
                if source.is_columnar:
                    yield from ((index, row._replace(is_columnar=True)) for row in rows)
                else:
                    with _naming_encoding(self._selection):
                        yield from ((index, row) for row in rows)

    def share_done(self, done: int) -> float | None:
        """Returns the share of the work that is behind once `done` rows are, or None if unknown."""
        share = None
        if self._reader and self._reader.share is not None:
            sizes = [source.size or 1 for source in self._sources]
            bytes_read = sum(sizes[: self._index]) + self._reader.share * sizes[self._index]
            share = bytes_read / sum(sizes)
        limit = self._selection.limit
        return max(share or 0, done / limit) if limit else share


@contextmanager
def open_dataset(
    dataset: str, selection: Selection, name: str | None = None, hub_only: bool = False
) -> Iterator[Corpus]:
    """Opens a path, a glob or a Hugging Face dataset's id as a corpus.

    It reads the first text at once, so that most bad input fails before a tokenizer loads.
    `name` is what messages call a file. With `hub_only`, no path is opened.
    """
    notices: list[str] = []

    def notify(message: str) -> None:
        notices.append(message)
        log.warning("%s", message)

    sources = sources_of(dataset, selection, notify, hub_only)
    if name:
        sources = [replace(source, name=name) for source in sources]
    reader = RowReader(sources, selection, notify)
    # `islice` takes no number above `sys.maxsize`.
    limit = None if selection.limit is None else min(selection.limit, sys.maxsize)
    with closing(_texts(reader, selection)) as all_texts:
        texts = islice(all_texts, limit)
        with _naming_encoding(selection):
            first = next(texts, None)
            if first is None:
                raise InputError(
                    f"{name or dataset} holds no text. Give a file or a column that does."
                )
        yield Corpus(
            chain([first], texts), reader.share_done, notices, partial(_has_any, all_texts)
        )


@contextmanager
def _naming_encoding(selection: Selection) -> Iterator[None]:
    """Adds the named encoding to an error, since a wrong one can make a file fail in any way."""
    try:
        yield
    except InputError as error:
        encoding = selection.encoding or "utf-8"
        if codecs.lookup(encoding).name.startswith("utf-8") or "--encoding" in str(error):
            raise
        raise InputError(
            f"The file was read as {encoding}. If that is not its encoding, name the right one "
            f"with --encoding. {error}"
        ) from error


def _has_any(texts: Iterator[str]) -> bool:
    """Reads on for one text, and tells whether there is any, or a row that cannot be read."""
    try:
        return next(texts, None) is not None
    except InputError:
        return True


def _texts(reader: RowReader, selection: Selection) -> Generator[str, None, None]:
    """Yields the rows' texts that are not blank, and at the end reports the rows with none."""
    num_blank = 0
    try:
        with closing(reader.rows()) as rows:
            for _, row in rows:
                if selection.reads_all_text and len(row.main) > 1:
                    texts = [cells.checked_text(text, row.where) for text in _strings(row.main)]
                else:
                    texts = [cells.text_of_row(row)]
                texts = [text for text in texts if text.strip()]
                if not texts:
                    num_blank += 1
                yield from texts
    finally:
        if num_blank:
            reader.notify(
                f"Left out {count(num_blank, 'row')} whose messages or cells hold no text."
            )


def _strings(value: Any) -> Iterator[str]:
    """Yields every string in a value, however deep it lies. Keys do not count."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value
