"""Texts, files or a dataset's id as a stream of texts."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row, rows_of
from tfexport.data.readers.selection import Selection
from tfexport.data.readers.sources import DataSource, Reading, sources_of
from tfexport.errors import InputError
from tfexport.progress import count, log


@dataclass(frozen=True)
class Corpus:
    texts: Iterator[str]
    # From how many texts are done to the share of the whole, if that can be known.
    share_done: Callable[[int], float | None]
    # What was left out or guessed. It is whole once the corpus is closed.
    notices: list[str] = field(default_factory=list)


def of_texts(texts: Sequence[str], limit: int | None = None) -> Corpus:
    for number, text in enumerate(texts := texts[:limit], 1):
        if any("\ud800" <= character <= "\udfff" for character in set(text)):
            raise InputError(f"Text {number} is not valid UTF-8. Convert it to UTF-8.")
    return Corpus(iter(texts), lambda done: done / len(texts))


class Pass:
    """One pass over several sources, or over `only` the one at that index."""

    def __init__(
        self,
        sources: Sequence[DataSource],
        selection: Selection,
        notify: Callable[[str], None],
        only: int | None = None,
    ) -> None:
        self._sources, self._selection, self.notify = sources, selection, notify
        self._index, self._only = 0, only
        self._reading: Reading | None = None

    def rows(self) -> Generator[tuple[int, Row], None, None]:
        """Each with the index of its source."""
        for index, source in enumerate(self._sources):
            if self._only not in (None, index):
                continue
            reading = Reading(source, self._selection, self.notify)
            self._index, self._reading = index, reading
            with closing(
                rows_of(reading.records(), self._selection, source.name, self.notify)
            ) as rows:
                if source.is_columnar:
                    yield from ((index, row._replace(is_columnar=True)) for row in rows)
                else:
                    yield from ((index, row) for row in rows)

    def share_done(self, done: int) -> float | None:
        sizes, share = [source.size or 1 for source in self._sources], None
        if self._reading and (own := self._reading.share) is not None:
            share = (sum(sizes[: self._index]) + own * sizes[self._index]) / sum(sizes)
        limit = self._selection.limit
        return max(share or 0, done / limit) if limit else share


@contextmanager
def open_dataset(
    dataset: str, selection: Selection, name: str | None = None, hub_only: bool = False
) -> Iterator[Corpus]:
    """Reads the first text at once, so that most bad input fails before a tokenizer loads.

    `name` is what messages call a file. With `hub_only`, no path is opened.
    """
    notices: list[str] = []

    def notify(message: str) -> None:
        notices.append(message)
        log.warning("%s", message)

    sources = sources_of(dataset, selection, notify, hub_only)
    reading = Pass([replace(x, name=name or x.name) for x in sources], selection, notify)
    with closing(_texts(reading, selection)) as every:
        texts = islice(every, selection.limit and min(selection.limit, sys.maxsize))
        if (first := next(texts, None)) is None:
            raise InputError(f"{name or dataset} holds no text. Give a file or a column that does.")
        yield Corpus(chain([first], texts), reading.share_done, notices)


def _texts(reading: Pass, selection: Selection) -> Generator[str, None, None]:
    blank = 0
    try:
        with closing(reading.rows()) as rows:
            for _, row in rows:
                if selection.takes_all and len(row.main) > 1:
                    found = [cells.whole(x, row.where) for x in _strings(row.main)]
                else:
                    found = [cells.text_in(row)]
                blank += not any(map(str.strip, found))
                yield from filter(str.strip, found)
    finally:
        if blank:
            reading.notify(f"Left out {count(blank, 'row')} whose messages or cells hold no text.")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value
