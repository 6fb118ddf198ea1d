"""What a dataset's name stands for: files, on any file system, or a Hugging Face dataset."""

import io
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from tfexport.data.readers import arrow_file, csv_file, hub, json_file, text_file
from tfexport.data.readers.decoding import TextFile
from tfexport.data.readers.selection import Notify, Records, Selection, listed
from tfexport.errors import InputError, TfexportError, brief
from tfexport.files import file_system
from tfexport.progress import count

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_JSON_READERS = {
    ".json": json_file.read,
    ".jsonl": json_file.read_lines,
    ".ndjson": json_file.read_lines,
}
_COLUMNAR = (".parquet", ".arrow")
_DATA_SUFFIXES = (*_JSON_READERS, *_COLUMNAR, ".csv", ".tsv", ".txt")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
_FOREIGN = {b"PK\3\4": "a workbook or a ZIP archive", b"\xd0\xcf\x11\xe0": "an Office file"}
# `datasets` saves these beside its data.
_METADATA = re.compile(r"(^|/)(dataset_infos?|dataset_dict|state)\.json$")


@dataclass(frozen=True)
class DataSource:
    # What records and messages call it.
    name: str
    location: str
    # In bytes. A pipe has 0, and a Hugging Face dataset none.
    size: int | None
    hub_only: bool = False

    @property
    def is_columnar(self) -> bool:
        """Tells whether its rows come through Arrow, as all those of `datasets` do."""
        return self.size is None or _suffix(self.location) in _COLUMNAR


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
        with ExitStack() as stack:
            try:
                raw = stack.enter_context(_opened(source.location))
                suffix, magic = _suffix(source.location), raw.peek(8)[:8]
                if kind := _FOREIGN.get(magic[:4]):
                    raise InputError(f"{name} is {kind}. Unpack it, or save it as CSV.")
                if suffix in _COLUMNAR or magic.startswith(b"PAR1\x15"):
                    records = arrow_file.read(raw, name, selection, suffix != ".arrow")
                else:
                    records = self._of_text(TextFile(raw, name, selection.encoding), suffix)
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

    def _of_text(self, file: TextFile, suffix: str) -> Records:
        selection = self._selection
        if suffix == ".tsv":
            selection = replace(selection, delimiter=selection.delimiter or "\t")
        is_table = suffix == ".csv" or selection.delimiter
        read = _JSON_READERS.get(suffix, csv_file.read if is_table else text_file.read)
        return read(file, selection, self._notify)


def _opened(location: str) -> Any:
    if "://" not in location:
        return open(location, "rb")  # noqa: PTH123
    files, path = file_system(location)
    return io.BufferedReader(files.open(path, "rb"))


def _suffix(location: str) -> str:
    return PurePosixPath(_COMPRESSED.sub("", location.lower())).suffix


def _is_data(location: str) -> bool:
    return _suffix(location) in _DATA_SUFFIXES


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

    has_parts = selection.config or selection.split
    if files.isdir(path) and has_parts and not is_remote:
        found = hub.files_of_split(path, dataset, selection)
    elif selection.config or selection.split not in (None, "train"):
        raise InputError(f"{dataset} has no configs or splits. Leave those out.")
    elif files.isdir(path):
        found = _data_files(files.find(path), path, dataset, notify)
    elif files.exists(path):
        return [source(path, files.size(path) or 0, dataset)]
    else:
        found = sorted(files.glob(path)) if re.search(r"[*?[]", path) else []
    return [source(x, files.size(x)) for x in found if not files.isdir(x)]


def _data_files(paths: list[str], root: str, dataset: str, notify: Notify) -> list[str]:
    """Returns those of a folder's `paths` that hold rows, in the order of their names."""
    inside = {path.removeprefix(root).lstrip("/"): path for path in sorted(paths)}
    visible = [name for name in inside if not re.search(r"(^|/)\.", name)]
    # Spark and our own jobs keep their notes under names that start with `_`.
    data = [x for x in visible if _is_data(x) and not re.search("(^|/)_", x)]
    data = [name for name in data if not _METADATA.search(name)]
    if not data:
        raise InputError(
            f"{dataset} holds no file whose name ends in {', '.join(_DATA_SUFFIXES)}. Name the "
            "files themselves, or give a glob."
        )
    if (skipped := sorted(set(visible) - set(data))) and "_job.json" not in inside:
        notify(f"Left out {count(len(skipped), 'file')} that may hold no rows: {listed(skipped)}.")
    return [inside[name] for name in data]
