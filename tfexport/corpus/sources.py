"""What a dataset's name stands for: files, on any file system, or a Hugging Face dataset."""

import io
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from tfexport.corpus import csv_file, hub, json_file, parquet_file, text_file
from tfexport.corpus.decoding import TextFile
from tfexport.corpus.selection import Notify, Records, Selection
from tfexport.errors import InputError, TfexportError, brief
from tfexport.files import file_system
from tfexport.progress import count

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_READERS = {
    ".csv": csv_file.read,
    ".tsv": csv_file.read,
    ".json": json_file.read,
    ".jsonl": json_file.read_lines,
    ".ndjson": json_file.read_lines,
    ".txt": text_file.read,
}
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
_FOREIGN = {b"PK\3\4": "a workbook or a ZIP archive", b"\xd0\xcf\x11\xe0": "an Office file"}
# By these, `datasets` finds the configs and splits of a folder.
_LAYOUT = re.compile(
    r"^README\.md$|(^|[-._ 0-9/])"
    r"(train(ing)?|test(ing)?|eval(uation)?|val(id(ation)?)?|dev)[-._ 0-9/]"
)


@dataclass(frozen=True)
class DataSource:
    # What records and messages call it.
    name: str
    location: str
    # In bytes. A pipe has 0, and a Hugging Face dataset none.
    size: int | None
    hub_only: bool = False


class Reading:
    """One pass over a source."""

    def __init__(self, source: DataSource, selection: Selection, notify: Notify) -> None:
        self._source, self._selection, self._notify = source, selection, notify
        # How much of it is done, if that can be known.
        self.share: float | None = None

    def records(self) -> Records:
        source = self._source
        if source.size is not None:
            yield from self._of_file(source.size)
            return
        records, total = hub.read(source.location, self._selection, source.hub_only)
        for number, record in enumerate(records, 1):
            self.share = total and number / total
            yield record

    def _of_file(self, size: int) -> Records:
        source, selection, name = self._source, self._selection, self._source.name
        if selection.config or selection.split not in (None, "train"):
            raise InputError(f"{name} is one file, with no configs or splits. Leave those out.")
        with ExitStack() as stack:
            try:
                raw = stack.enter_context(_opened(source.location))
                suffix, magic = _suffix(source.location), raw.peek(8)[:8]
                if kind := _FOREIGN.get(magic[:4]):
                    raise InputError(f"{name} is {kind}. Unpack it, or save it as CSV.")
                if suffix == ".parquet" or magic.startswith(b"PAR1\x15"):
                    records = parquet_file.read(raw, name, selection)
                else:
                    file = TextFile(raw, name, selection.encoding, self._notify)
                    records = _READERS.get(suffix, text_file.read)(file, selection, self._notify)
                for number, record in enumerate(records):
                    if size and not number % 16:
                        self.share = 1 if raw.closed else raw.tell() / size
                    yield record
            except TfexportError:
                raise
            except Exception as error:
                # Each kind of compression and each file system has exceptions of its own.
                cause = getattr(error, "strerror", None) or brief(error).rstrip(".")
                raise InputError(f"Cannot read {name}: {cause}. Save or copy it again.") from error


def _opened(location: str) -> Any:
    if "://" not in location:
        return open(location, "rb")  # noqa: PTH123
    files, path = file_system(location)
    return io.BufferedReader(files.open(path, "rb"))


def _suffix(location: str) -> str:
    return PurePosixPath(_COMPRESSED.sub("", location.lower())).suffix


def _is_data(location: str) -> bool:
    return _suffix(location) in (*_READERS, ".parquet")


def sources_of(
    dataset: str, selection: Selection, notify: Notify, hub_only: bool = False
) -> list[DataSource]:
    """With `hub_only`, no path is opened."""
    repository = dataset.removeprefix(hub.PREFIX)
    is_file_name = _is_data(dataset) or dataset.lower().endswith((".gz", ".xlsx"))
    is_id = HUB_ID.fullmatch(repository) and not is_file_name
    # Unlike `os.path`, `Path` raises for an unknown user, and for a name that is too long.
    if is_id and (hub_only or not os.path.lexists(dataset)):
        return [DataSource(repository, hub.PREFIX + repository, None, hub_only)]
    if dataset and not hub_only and (found := _files(dataset, selection, notify)):
        return found
    raise InputError(
        f"There is no file or folder {dataset!r}. Give a path, a glob, or a Hugging Face dataset "
        "as org/name."
    )


def _files(dataset: str, selection: Selection, notify: Notify) -> list[DataSource]:
    files, path = file_system(dataset)
    is_remote = "://" in dataset

    def source(found: str, size: int, name: str | None = None) -> DataSource:
        location = files.unstrip_protocol(found) if is_remote else found
        is_relative = not (is_remote or dataset.startswith(("/", "~")))
        return DataSource(
            name or (os.path.relpath(found) if is_relative else location), location, size
        )

    if files.exists(path) and not files.isdir(path):
        return [source(path, files.size(path) or 0, dataset)]
    if not files.isdir(path):
        found = files.glob(path, detail=True) if re.search(r"[*?[]", path) else {}
        return [source(x, found[x]["size"]) for x in sorted(found) if not files.isdir(x)]
    inside = {x.removeprefix(path).lstrip("/"): x for x in files.find(path)}
    # A job keeps its own files under such names.
    inside = {name: inside[name] for name in sorted(inside) if not re.search("(^|/)[._]", name)}
    data = [found for found in inside.values() if _is_data(found)]
    has_layout = selection.config or selection.split or any(map(_LAYOUT.search, inside))
    if not is_remote and (has_layout or not data):
        if not selection.split:
            notify(f"{dataset} is read as a Hugging Face dataset, and so only its split train.")
        return [DataSource(dataset, path, None)]
    if skipped := [name for name in inside if not _is_data(name)]:
        notify(f"Left out {count(len(skipped), 'file')} of unknown kind, such as {skipped[0]}.")
    return [source(found, files.size(found)) for found in data]
