"""Defines what any runner does with one shard, and what a finished job reports."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from typing import Any, Protocol, TypedDict

import numpy as np
import pyarrow as pa

from tfexport.data.jobs import kept_columns
from tfexport.data.jobs.folder import OutputFolder
from tfexport.data.jobs.formats import WRITERS, count_true
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.jobs.shards import Shard, shards_of
from tfexport.data.readers.opening import RowReader
from tfexport.data.readers.rows import Row
from tfexport.data.readers.selection import Notify, Selection
from tfexport.data.readers.sources import DataSource
from tfexport.errors import InputError

# This callback takes how many rows are done, and their share of the whole if that is known.
Progress = Callable[[int, float | None], None]
# This is the error code of a row that never reached the model.
INVALID_ROW = "invalid_row"
# These fields of `Selection` are the user's choices, which a job stores among its settings.
_STORED_SELECTION_FIELDS = (
    "config",
    "split",
    "column",
    "limit",
    "encoding",
    "delimiter",
    "has_header",
)


class Work(Protocol):
    """This turns a job's rows into records. It is pickled for workers."""

    # A shard has at most this many rows, unless the user chooses another number.
    shard_rows: int

    def selection(self, requested: Selection) -> Selection:
        """Returns the user's selection with the columns that this work needs."""

    def settings(self) -> dict[str, Any]:
        """Returns all that decides the records. A job resumes only with the same settings."""

    def models(self) -> Sequence[JobModel]:
        """Returns the models that this work calls."""

    def files(self) -> dict[str, Callable[[], Any]]:
        """Returns the JSON files that go beside the records, each as a function that makes it."""

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        """Returns one record for each row, with `error` as the last column."""


class Receipt(TypedDict):
    """This is stored for each shard, so that a later run can count it without its records."""

    rows: int
    # This many of the rows had their text cut to the model's window.
    truncated: int
    # These give each error code's count, and its first message.
    errors: dict[str, int]
    examples: dict[str, str]
    # This is the `Shard.digest` of the rows that the records were made from.
    digest: str


@dataclass
class JobSummary:
    """This sums up a job's shards. Its fields are the keys that `--json` prints."""

    rows: int = 0
    shards: int = 0
    # An earlier run wrote this many of the rows.
    resumed: int = 0
    # This many of the rows had their text cut to the model's window.
    truncated: int = 0
    # These give each error code's count, and its first message.
    errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def add(self, receipt: Receipt, is_resumed: bool = False) -> None:
        """Counts one shard. `is_resumed` says that an earlier run wrote it."""
        self.rows += receipt["rows"]
        self.shards += 1
        if is_resumed:
            self.resumed += receipt["rows"]
        self.truncated += receipt["truncated"]
        self.errors.update(receipt["errors"])
        self.examples = receipt["examples"] | self.examples


@dataclass(frozen=True)
class Job:
    """This is one `Work` over some sources, with the folder that gets its records."""

    work: Work
    sources: Sequence[DataSource]
    selection: Selection
    folder: OutputFolder
    # This is a key of `WRITERS`, and the extension of the shards' files.
    format: str
    # These columns are copied from the rows into the records.
    keep: tuple[str, ...]
    shard_rows: int
    # `begin` sets these: the type of each column in `keep`, and what the folder's `_job.json` has.
    kept_types: tuple[pa.DataType, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    def reader(self, notify: Notify, only: int | None = None) -> RowReader:
        """Returns a reader of all sources, or of `only` the one at that index."""
        return RowReader(self.sources, self.selection, notify, only)

    def shards(self, reader: RowReader) -> Iterator[Shard]:
        """Yields the reader's rows in shards, up to the selection's limit."""
        with closing(reader.rows()) as rows:
            # `islice` takes no larger number.
            limit = min(self.selection.limit or sys.maxsize, sys.maxsize)
            yield from shards_of(islice(rows, limit), self.shard_rows)

    def begin(self, shards: Iterator[Shard]) -> tuple["Job", Iterator[Shard]]:
        """Reads the first shard and claims the folder, so that most faults come before any work.

        Returns the job with its `kept_types` and `settings`, and all shards, with the first.
        """
        if (first := next(shards, None)) is None:
            raise InputError(
                f"{self.sources[0].name} holds no text. Give a file or a column that does."
            )
        types = tuple(
            kept_columns.type_of([row.others.get(name) for row in first.rows]) for name in self.keep
        )
        settings = self._settings()
        self.folder.claim(settings)
        # `datasets` reads this file, and would otherwise take the job's own JSON for the data.
        card = {"configs": [{"config_name": "default", "data_files": f"part-*.{self.format}"}]}
        for name, make in (self.work.files() | {".huggingface.yaml": lambda: card}).items():
            if name not in self.folder.names():
                self.folder.write_json(name, make())
        return replace(self, kept_types=types, settings=settings), chain([first], shards)

    def _settings(self) -> dict[str, Any]:
        """Returns all that decides the records, as the folder stores it."""
        options = {"format": self.format, "kept columns": self.keep, "shard rows": self.shard_rows}
        choices = {
            key: value
            for key, value in asdict(self.selection).items()
            if key in _STORED_SELECTION_FIELDS
        }
        # A job that stopped at a byte that is not UTF-8 goes on once the encoding is named. The
        # digests show whether that reads the finished shards as they were.
        stored = self.folder.stored_job()
        if stored and stored.get("encoding") is None and self.finished_shards():
            choices["encoding"] = None
        files = [(source.name, source.size) for source in self.sources]
        return self.work.settings() | options | choices | {"files and sizes": files}

    def finished_shards(self) -> set[str]:
        """Returns the names of the shards that are written."""
        suffix = f".{self.format}"
        return {name.removesuffix(suffix) for name in self.folder.names() if name.endswith(suffix)}

    def receipt(self, name: str) -> Receipt:
        """Returns the stored receipt of the shard with this name."""
        receipt = self.folder.read_json(f"_receipts/{name}.json")
        # A stored receipt may lack this count, which the records themselves then give.
        if "truncated" not in receipt:
            records = self.folder.read(f"{name}.{self.format}")
            receipt["truncated"] = count_true(records, self.format, "truncated")
        return receipt

    def checked_receipt(self, shard: Shard) -> Receipt:
        """Returns a finished shard's receipt, or raises if its rows have changed since."""
        receipt = self.receipt(shard.name)
        if receipt["digest"] != shard.digest:
            raise InputError(
                f"{self.sources[shard.source].name} has changed since {self.folder.name} got its "
                f"rows from {shard.first_row:,} on, or another tfexport read it otherwise. Restore "
                "it, or give --out another folder."
            )
        return receipt

    def records(self, shard: Shard) -> pa.Table:
        """Does the work, and returns its records after `file`, `row` and the kept columns."""
        # A server may come back with another export at any time, so also midway through a shard.
        self._require_same_models()
        table = self.work(shard.rows)
        self._require_same_models()
        size = len(shard.rows)
        errors = table["error"].to_pylist()
        columns = {
            "file": pa.repeat(_printable(self.sources[shard.source].name), size),
            "row": np.arange(shard.first_row, shard.first_row + size),
        }
        for name, kind in zip(self.keep, self.kept_types, strict=True):
            if name in columns or name in table.column_names:
                raise InputError(
                    f"The records have a {name} of their own. Leave out --keep {name}."
                )
            values = [row.others.get(name) for row in shard.rows]
            columns[name], mistyped = kept_columns.column_of(values, kind)
            for index in mistyped:
                where = shard.rows[index].where
                problem = f"{where} has a {name!r} that is not {kind}, as in the first rows."
                errors[index] = errors[index] or row_error(problem)
        columns |= dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(columns | {"error": pa.array(errors, pa.string())})

    def _require_same_models(self) -> None:
        for model in self.work.models():
            model.require_unchanged()

    def write(self, shard: Shard, records: pa.Table) -> Receipt:
        """Writes a shard's records and its receipt, and returns the receipt."""
        errors: Counter[str] = Counter()
        examples: dict[str, str] = {}
        for row, error in zip(shard.rows, records["error"].to_pylist(), strict=True):
            if error:
                code, _, message = error.partition(": ")
                errors[code] += 1
                examples.setdefault(
                    code, message if code == INVALID_ROW else f"{row.where}: {message}"
                )
        # A kept column of that name is the dataset's, and says nothing about the model's window.
        is_counted = "truncated" in records.column_names and "truncated" not in self.keep
        receipt: Receipt = {
            "rows": len(records),
            "truncated": sum(records["truncated"].to_pylist()) if is_counted else 0,
            "errors": errors,
            "examples": examples,
            "digest": shard.digest,
        }
        # The folder may have been emptied, and taken by another job, since this one began.
        self.folder.claim(self.settings)
        # The receipt goes first, so that every shard has one.
        self.folder.write_json(f"_receipts/{shard.name}.json", receipt)
        self.folder.write(
            f"{shard.name}.{self.format}", lambda file: WRITERS[self.format](records, file)
        )
        return receipt


def row_error(message: object) -> str:
    """Returns what the `error` column holds for a row that never reached the model."""
    return f"{INVALID_ROW}: {_printable(str(message))}"


def _printable(text: str) -> str:
    """Escapes lone surrogates, which Arrow cannot store."""
    return text.encode(errors="backslashreplace").decode()
