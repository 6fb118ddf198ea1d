"""What any runner does with one shard, and what a finished job reports."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tfexport.data.jobs import kept_columns
from tfexport.data.jobs.folder import OutputFolder
from tfexport.data.jobs.formats import WRITERS, count_true
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.jobs.shards import Shard, shards_of
from tfexport.data.readers.opening import Pass
from tfexport.data.readers.rows import Row
from tfexport.data.readers.selection import Notify, Selection
from tfexport.data.readers.sources import DataSource
from tfexport.errors import InputError

# Takes how many rows are done, and their share of the whole if that is known.
Progress = Callable[[int, float | None], None]
# The code of a row that never reached the model.
INVALID_ROW = "invalid_row"


class Work(Protocol):
    """It is pickled for workers."""

    shard_rows: int

    def selection(self, given: Selection) -> Selection:
        """With the columns that it needs."""

    def settings(self) -> dict[str, Any]:
        """All that decides its records."""

    def models(self) -> Sequence[JobModel]:
        """These are the models that it calls."""

    def files(self) -> dict[str, Callable[[], Any]]:
        """The JSON files that go beside the records."""

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        """One record for each row, with `error` as its last column."""


@dataclass
class JobSummary:
    rows: int = 0
    shards: int = 0
    # Of the rows, those that an earlier run wrote.
    resumed: int = 0
    # Of the rows, those whose text was cut to the model's window.
    truncated: int = 0
    # For each code, its count and its first message.
    errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def add(self, receipt: dict[str, Any], is_resumed: bool = False) -> None:
        self.rows, self.shards = self.rows + receipt["rows"], self.shards + 1
        self.resumed += receipt["rows"] * is_resumed
        self.truncated += receipt["truncated"]
        self.errors.update(receipt["errors"])
        self.examples = receipt["examples"] | self.examples


@dataclass(frozen=True)
class Job:
    work: Work
    sources: Sequence[DataSource]
    selection: Selection
    folder: OutputFolder
    format: str
    keep: tuple[str, ...]
    shard_rows: int
    # These two are known once the job has begun.
    kept_types: tuple[pa.DataType, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    def shards(self, reading: Pass) -> Iterator[Shard]:
        with closing(reading.rows()) as rows:
            limit = min(self.selection.limit or sys.maxsize, sys.maxsize)
            yield from shards_of(islice(rows, limit), self.shard_rows)

    def begun(self, shards: Iterator[Shard]) -> tuple["Job", Iterator[Shard]]:
        """Reads the first shard and claims the folder, so that most faults come before any work."""
        if (first := next(shards, None)) is None:
            raise InputError(
                f"{self.sources[0].name} holds no text. Give a file or a column that does."
            )
        types = tuple(
            kept_columns.type_of([row.others.get(x) for row in first.rows]) for x in self.keep
        )
        self.folder.claim(settings := self._settings())
        # `datasets` reads this file, and would otherwise take the job's own JSON for the data.
        card = {"configs": [{"config_name": "default", "data_files": f"part-*.{self.format}"}]}
        for name, make in (self.work.files() | {".huggingface.yaml": lambda: card}).items():
            if name not in self.folder.names():
                self.folder.write_json(name, make())
        return replace(self, kept_types=types, settings=settings), chain([first], shards)

    def _settings(self) -> dict[str, Any]:
        """Returns all that decides the records, as the folder stores it."""
        options = {"format": self.format, "kept columns": self.keep, "shard rows": self.shard_rows}
        reading = {k: v for k, v in asdict(self.selection).items() if k in _CHOICES}
        # A job that stopped at a byte that is not UTF-8 goes on once the encoding is named. The
        # digests show whether that reads the finished shards as they were.
        stored = self.folder.stored_job()
        if stored and stored.get("encoding") is None and self.finished():
            reading["encoding"] = None
        files = [(source.name, source.size) for source in self.sources]
        return self.work.settings() | options | reading | {"files and sizes": files}

    def finished(self) -> set[str]:
        """The names of the shards that are written."""
        ending = f".{self.format}"
        return {name.removesuffix(ending) for name in self.folder.names() if name.endswith(ending)}

    def receipt(self, name: str) -> dict[str, Any]:
        receipt = self.folder.read_json(f"_receipts/{name}.json")
        # A stored receipt may lack this count, which the records themselves then give.
        if "truncated" not in receipt:
            records = self.folder.read(f"{name}.{self.format}")
            receipt["truncated"] = count_true(records, self.format, "truncated")
        return receipt

    def checked_receipt(self, shard: Shard) -> dict[str, Any]:
        if (receipt := self.receipt(shard.name))["digest"] != shard.digest:
            raise InputError(
                f"{self.sources[shard.source].name} has changed since {self.folder.name} got its "
                f"rows from {shard.first:,} on. Restore it, or give --out another folder."
            )
        return receipt

    def records(self, shard: Shard) -> pa.Table:
        # A server may come back with another export at any time, so also midway through a shard.
        self._require_same_models()
        table, size = self.work(shard.rows), len(shard.rows)
        self._require_same_models()
        errors = table["error"].to_pylist()
        columns = {
            "file": pa.repeat(_printable(self.sources[shard.source].name), size),
            "row": np.arange(shard.first, shard.first + size),
        }
        for name, kind in zip(self.keep, self.kept_types, strict=True):
            if name in columns or name in table.column_names:
                raise InputError(
                    f"The records have a {name} of their own. Leave out --keep {name}."
                )
            columns[name], unfit = kept_columns.column_of(
                [x.others.get(name) for x in shard.rows], kind
            )
            for row in unfit:
                where = shard.rows[row].where
                problem = f"{where} has a {name!r} that is not {kind}, as in the first rows."
                errors[row] = errors[row] or row_error(problem)
        columns |= dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(columns | {"error": pa.array(errors, pa.string())})

    def _require_same_models(self) -> None:
        for model in self.work.models():
            model.require_unchanged()

    def write(self, shard: Shard, records: pa.Table) -> dict[str, Any]:
        """The receipt goes first, so that every shard has one."""
        errors: Counter[str] = Counter()
        examples: dict[str, str] = {}
        for row, error in zip(shard.rows, records["error"].to_pylist(), strict=True):
            if error:
                code, _, message = error.partition(": ")
                errors[code] += 1
                examples.setdefault(
                    code, message if code == INVALID_ROW else f"{row.where}: {message}"
                )
        is_counted = "truncated" in records.column_names and "truncated" not in self.keep
        receipt = {
            "rows": len(records),
            "truncated": sum(records["truncated"].to_pylist()) if is_counted else 0,
            "errors": errors,
            "examples": examples,
            "digest": shard.digest,
        }
        # The folder may have been emptied, and taken by another job, since this one began.
        self.folder.claim(self.settings)
        self.folder.write_json(f"_receipts/{shard.name}.json", receipt)
        self.folder.write(f"{shard.name}.{self.format}", lambda x: WRITERS[self.format](records, x))
        return receipt

    def reading(self, notify: Notify, only: int | None = None) -> Pass:
        return Pass(self.sources, self.selection, notify, only)


_CHOICES = ("config", "split", "column", "limit", "encoding", "delimiter", "has_header")


def row_error(message: object) -> str:
    return f"{INVALID_ROW}: {_printable(str(message))}"


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
