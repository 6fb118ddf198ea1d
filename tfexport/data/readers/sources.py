"""Finds what a dataset's name stands for: files on any file system, or a Hugging Face dataset."""

import io
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from tfexport.data.readers import arrow_file, csv_file, hub, json_file, text_file
from tfexport.data.readers.selection import Notify, Records, Selection, format_names
from tfexport.data.readers.text_decoding import TextFile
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
# A file's first bytes show its format, whatever its name says.
_MAGIC_BYTES = 8
_PARQUET_MAGIC = b"PAR1\x15"
_UNREADABLE_FORMATS = {
    b"PK\3\4": "a workbook or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Office file",
}
# The share of a file that has been read is updated once in this many records.
_PROGRESS_INTERVAL = 16
# `datasets` saves these beside its data.
_METADATA = re.compile(r"(^|/)(dataset_infos?|dataset_dict|state)\.json$")


@dataclass(frozen=True)
class DataSource:
    """A source is one file, or one Hugging Face dataset."""

    # What records and messages call the source.
    name: str
    # A path or a URL.
    location: str
    # The size in bytes. It is 0 for a pipe, and None for a Hugging Face dataset.
    size: int | None
    # Whether a Hugging Face dataset is read with no token, and may name only files on the Hub.
    hub_only: bool = False

    @property
    def is_columnar(self) -> bool:
        """Tells whether its rows come through Arrow, as all those of `datasets` do."""
        return self.size is None or _suffix(self.location) in _COLUMNAR


class SourceReader:
    """This reads one source once, with the reader for its format."""

    def __init__(self, source: DataSource, selection: Selection, notify: Notify) -> None:
        self._source = source
        self._selection = selection
        self._notify = notify
        # The share of the source that has been read, or None if that cannot be known.
        self.share: float | None = None

    def records(self) -> Records:
        """Yields the source's records, and keeps `share` up to date."""
        source = self._source
        if source.size is not None:
            yield from self._read_file(source.size)
            return
        records, total = hub.read(source.location, self._selection, source.hub_only)
        for number, record in enumerate(records, 1):
            self.share = number / total if total else None
            yield record

    def _read_file(self, size: int) -> Records:
        name = self._source.name
        location = self._source.location
        selection = self._selection
        with ExitStack() as stack:
            try:
                raw = stack.enter_context(_open(location))
                suffix = _suffix(location)
                magic = raw.peek(_MAGIC_BYTES)
                for prefix, kind in _UNREADABLE_FORMATS.items():
                    if magic.startswith(prefix):
                        raise InputError(f"{name} is {kind}. Unpack it, or save it as CSV.")
                if suffix in _COLUMNAR or magic.startswith(_PARQUET_MAGIC):
                    records = arrow_file.read(raw, name, selection, is_parquet=suffix != ".arrow")
                else:
                    records = self._read_text(TextFile(raw, name, selection.encoding), suffix)
                for number, record in enumerate(records):
                    if size and number % _PROGRESS_INTERVAL == 0:
                        self.share = 1 if raw.closed else raw.tell() / size
                    yield record
            except TfexportError:
                raise
            except UnicodeError as error:
                raise InputError(
                    f"{name} is not {selection.encoding or 'UTF-8'}: {brief(error)}. Name its "
                    "encoding with --encoding."
                ) from error
            except Exception as error:
                # Each kind of compression and each file system has exceptions of its own.
                cause = getattr(error, "strerror", None) or brief(error).rstrip(".")
                raise InputError(f"Cannot read {name}: {cause}. Save or copy it again.") from error

    def _read_text(self, file: TextFile, suffix: str) -> Records:
        selection = self._selection
        if suffix == ".tsv":
            selection = replace(selection, delimiter=selection.delimiter or "\t")
        is_table = suffix == ".csv" or selection.delimiter
        read = _JSON_READERS.get(suffix, csv_file.read if is_table else text_file.read)
        return read(file, selection, self._notify)


def _open(location: str) -> io.BufferedReader:
    if "://" not in location:
        return open(location, "rb")  # noqa: PTH123
    files, path = file_system(location)
    return io.BufferedReader(files.open(path, "rb"))


def _suffix(location: str) -> str:
    """Returns the suffix that names a file's format, which comes before any of compression."""
    return PurePosixPath(_COMPRESSED.sub("", location.lower())).suffix


def _is_data(location: str) -> bool:
    return _suffix(location) in _DATA_SUFFIXES


def sources_of(
    dataset: str, selection: Selection, notify: Notify, hub_only: bool = False
) -> list[DataSource]:
    """Returns the sources that a path, a glob or a Hugging Face dataset's id stands for.

    With `hub_only`, no path is opened.
    """
    repository = dataset.removeprefix(hub.PREFIX)
    is_file_name = _is_data(dataset) or dataset.lower().endswith((".gz", ".xlsx"))
    is_id = HUB_ID.fullmatch(repository) and not is_file_name
    # Unlike `os.path`, `Path` raises for an unknown user, and for a name that is too long.
    if is_id and (hub_only or not os.path.lexists(dataset)):
        return [DataSource(repository, hub.PREFIX + repository, None, hub_only)]
    if dataset and not hub_only:
        sources = _file_sources(dataset, selection, notify)
        if sources:
            return sources
    raise InputError(
        f"There is no file or folder {dataset!r}. Give a path, a glob, or a Hugging Face dataset "
        "as org/name."
    )


def _file_sources(dataset: str, selection: Selection, notify: Notify) -> list[DataSource]:
    """Returns a source for each file that a path, a folder or a glob stands for."""
    files, path = file_system(dataset)
    is_remote = "://" in dataset
    is_relative = not (is_remote or dataset.startswith(("/", "~")))

    def source(file: str, size: int, name: str | None = None) -> DataSource:
        location = files.unstrip_protocol(file) if is_remote else file
        if not name:
            name = os.path.relpath(file) if is_relative else location
        return DataSource(name, location, size)

    has_config_or_split = selection.config or selection.split
    if files.isdir(path) and has_config_or_split:
        if is_remote:
            raise InputError(f"{dataset} is no local folder. Name a split's files with a glob.")
        paths = hub.files_of_split(path, dataset, selection)
        names = format_names(os.path.relpath(file, path) for file in paths)
        notify(f"Of the files in {dataset}, only these are in the split: {names}.")
    elif selection.config or selection.split not in (None, "train"):
        raise InputError(f"{dataset} has no configs or splits. Leave those out.")
    elif files.isdir(path):
        paths = _data_files(files.find(path), path, dataset, notify)
    elif files.exists(path):
        return [source(path, files.size(path) or 0, dataset)]
    else:
        is_glob = re.search(r"[*?[]", path)
        paths = sorted(files.glob(path)) if is_glob else []
    return [source(file, files.size(file)) for file in paths if not files.isdir(file)]


def _data_files(paths: list[str], root: str, dataset: str, notify: Notify) -> list[str]:
    """Returns those of a folder's `paths` that hold rows, in the order of their names."""
    path_of = {path.removeprefix(root).lstrip("/"): path for path in sorted(paths)}
    visible = [name for name in path_of if not re.search(r"(^|/)\.", name)]
    # Spark and our own jobs keep their notes under names that start with `_`.
    data = [name for name in visible if _is_data(name) and not re.search("(^|/)_", name)]
    data = [name for name in data if not _METADATA.search(name)]
    if not data:
        raise InputError(
            f"{dataset} holds no file whose name ends in {', '.join(_DATA_SUFFIXES)}. Name the "
            "files themselves, or give a glob."
        )
    skipped = sorted(set(visible) - set(data))
    is_job_output = "_job.json" in path_of
    if skipped and not is_job_output:
        notify(
            f"Left out {count(len(skipped), 'file')} that may hold no rows: "
            f"{format_names(skipped)}."
        )
    return [path_of[name] for name in data]
