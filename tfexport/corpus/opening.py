"""Texts, a file, a folder or a dataset's id as a stream of texts."""

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

from tfexport.corpus import csv_file, decoding, hub, json_file, parquet_file
from tfexport.errors import InputError
from tfexport.progress import log

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_READERS = {
    ".csv": csv_file.read,
    ".tsv": csv_file.read,
    ".json": json_file.read,
    ".jsonl": json_file.read_lines,
    ".ndjson": json_file.read_lines,
}
_FILE_SUFFIXES = (*_READERS, ".txt", ".parquet", ".gz", ".xlsx")
_FOREIGN = {b"PK\3\4": "a workbook or a ZIP archive", b"\xd0\xcf\x11\xe0": "an Office file"}


@dataclass(frozen=True)
class Selection:
    """Which part of a dataset to read."""

    config: str | None = None
    split: str | None = None
    column: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Corpus:
    texts: Iterator[str]
    # From how many texts are done to the share of the whole, if that can be known.
    share_done: Callable[[int], float | None]


def of_texts(texts: Sequence[str], limit: int | None = None) -> Corpus:
    for number, text in enumerate(texts := texts[:limit], 1):
        if decoding.SURROGATE.search(text):
            raise InputError(f"Text {number} is not valid UTF-8. Convert it to UTF-8.")
    return Corpus(iter(texts), lambda done: done / len(texts))


@contextmanager
def open_dataset(
    dataset: str, selection: Selection, name: str | None = None, hub_only: bool = False
) -> Iterator[Corpus]:
    """Reads the first text at once, so that most bad input fails before a tokenizer loads.

    Blank rows are left out. `name` is what messages call a file. With `hub_only`, no path is
    opened.
    """
    name, limit = name or dataset, selection.limit and min(selection.limit, sys.maxsize)
    # Unlike `os.path`, `Path` raises for an unknown user, and for a name that is too long.
    path = os.path.expanduser(dataset)  # noqa: PTH111
    with ExitStack() as stack:
        if hub_only or not os.path.lexists(path):
            whole = _streamed(_on_the_hub(dataset), selection, hub_only)
        elif Path(path).is_dir():
            # To `datasets`, a bare `json` or `text` means all such files in the working folder.
            whole = _streamed(path if "/" in path else f"./{path}", selection, hub_only)
        else:
            whole = _from_file(Path(path), name, selection, stack)
        texts = islice((text for text in whole.texts if text.strip()), limit)
        if (first := next(texts, None)) is None:
            raise InputError(f"{name} holds no text. Give a file or a column that does.")

        def share_done(done: int) -> float | None:
            share = whole.share_done(done)
            return max(share or 0, done / limit) if limit else share

        yield Corpus(chain([first], texts), share_done)


def _on_the_hub(dataset: str) -> str:
    repository = dataset.removeprefix(hub.PREFIX)
    if not HUB_ID.fullmatch(repository) or dataset.lower().endswith(_FILE_SUFFIXES):
        raise InputError(
            f"There is no file or folder {dataset!r}. Give a path, or a Hugging Face dataset as "
            "org/name."
        )
    return hub.PREFIX + repository


def _streamed(location: str, selection: Selection, hub_only: bool) -> Corpus:
    split = selection.split or "train"
    return _counted(*hub.read(location, selection.config, split, selection.column, hub_only))


def _counted(texts: Iterator[str], rows: int | None) -> Corpus:
    return Corpus(texts, lambda done: done / rows if rows else None)


def _from_file(path: Path, name: str, selection: Selection, stack: ExitStack) -> Corpus:
    if selection.config or selection.split not in (None, "train"):
        raise InputError(f"{name} is one file, with no configs or splits. Leave those out.")
    with _readable(name):
        raw = stack.enter_context(path.open("rb"))
        magic, size = raw.peek(8)[:8], path.stat().st_size
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind := _FOREIGN.get(magic[:4]):
        raise InputError(f"{name} is {kind}. Unpack it, or save it as CSV.")
    if suffix == ".parquet" or magic.startswith(b"PAR1\x15"):
        return _counted(*parquet_file.read(raw, name, selection.column))
    file = cast(IO[bytes], gzip.GzipFile(fileobj=raw) if magic[:2] == b"\x1f\x8b" else raw)

    def texts() -> Iterator[str]:
        with _readable(name):
            yield from _READERS.get(suffix, _lines)(file, name, selection.column)

    # A pipe has no size, and a reader closes the file at its end.
    return Corpus(texts(), lambda _: 1 if raw.closed else raw.tell() / size if size else None)


def _lines(file: IO[bytes], name: str, column: str | None) -> Iterator[str]:
    if column is not None:
        raise InputError(
            f"{name} is read as plain text, which has no columns. Leave out --column, or end "
            "the file's name in .csv, .jsonl or .json."
        )
    for number, line in enumerate(decoding.lines(file, name)):
        if number == 0 and line.startswith(('{"', '[{"')):
            log.warning("%s is read as plain text. If it is JSON, end its name in .jsonl.", name)
        yield line.removesuffix("\n")


def whole_text(file: IO[bytes], name: str) -> str:
    return "".join(decoding.chunks(io.BytesIO(file.read()), name))


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file. Save or copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from error
