"""Manages a job's output folder, on any file system. A file appears in it whole or not at all.

Readers of Parquet pass over names that start with `_` or a dot, so the job's own files have those.
"""

import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tfexport.errors import InputError, TfexportError, brief
from tfexport.files import file_system

# This file holds the settings of the job that has claimed the folder.
_JOB = "_job.json"
# A file is written in this folder, and moved to its place once it is whole.
_SCRATCH = "_scratch"
# An error message quotes at most this many characters of a setting.
_MAX_SHOWN_CHARACTERS = 200


class OutputFolder:
    """This is the folder that `--out` names. Its methods take file names relative to it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._files, self._path = file_system(name)
        # This is true once this run, and not an earlier one, has created the job's file.
        self._claimed_here = False

    def stored_job(self) -> dict[str, Any] | None:
        """Returns the settings of the job that has begun here, if one has."""
        return self.read_json(_JOB) if self.has(_JOB) else None

    def claim(self, job: Mapping[str, Any]) -> None:
        """Takes the folder for a new job, or checks that `job` is the one that began here."""
        with self._writing():
            if self._files.isfile(self._path):
                raise InputError(f"{self.name} is a file. Give --out a folder.")
            if not self.has(_JOB):
                present = self.names()
                if present - {_SCRATCH} and _JOB not in present:
                    raise InputError(
                        f"{self.name} holds other files. Give --out an empty or new folder."
                    )
                self._files.makedirs(self._path, exist_ok=True)
                # Of two jobs that start at once, only one can create this file.
                path = f"{self._path}/{_JOB}"
                with suppress(FileExistsError), self._files.open(path, "xb") as file:
                    file.write(json.dumps(job).encode() + b"\n")
                    self._claimed_here = True
        # The trip through JSON turns tuples into lists, as they are in the stored settings.
        if changed := _changes(self.read_json(_JOB), json.loads(json.dumps(job))):
            raise InputError(
                f"{self.name} holds a job with {changed}. Give --out another folder, or run that "
                "job again to finish it. If it has ended and you do not need it, delete the folder."
            )

    def release(self) -> None:
        """Frees the folder for another job, if this run claimed it and wrote no shard."""
        if self._claimed_here and not any(name.startswith("part-") for name in self.names()):
            for name in self.names():
                if name.startswith(("_", ".huggingface")):
                    self.remove(name)

    def names(self, inside: str = "") -> set[str]:
        """Returns the names in the folder, or in its subfolder `inside`. A missing one has none."""
        self._files.invalidate_cache()
        with suppress(FileNotFoundError):
            paths = self._files.ls(f"{self._path}/{inside}".rstrip("/"), detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in paths}
        return set()

    def has(self, name: str) -> bool:
        self._files.invalidate_cache()
        return self._files.exists(f"{self._path}/{name}")

    def holds(self, location: str) -> bool:
        """Tells whether a path or a URL lies inside the folder."""
        return file_system(location)[1].startswith(f"{self._path}/")

    def read(self, name: str) -> bytes:
        return self._files.cat_file(f"{self._path}/{name}")

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.name}/{name} is missing or damaged. Give --out another folder."
            ) from error

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, lambda file: file.write_text(json.dumps(value) + "\n"))

    def write(self, name: str, write_to: Callable[[Path], object]) -> None:
        """Calls `write_to` with a local path to write, and then moves that file to `name`."""
        files = self._files
        target = f"{self._path}/{name}"
        partial = f"{self._path}/{_SCRATCH}/{uuid.uuid4().hex}"
        with self._writing():
            for path in (target, partial):
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
            if "file" in files.protocol:
                write_to(Path(partial))
                with Path(partial).open("rb") as written:
                    os.fsync(written.fileno())
            else:
                with tempfile.TemporaryDirectory() as directory:
                    file = Path(directory, "file")
                    write_to(file)
                    files.put_file(str(file), partial)
            files.mv(partial, target)

    def remove(self, name: str) -> None:
        """Deletes a file or a whole subfolder, if it exists."""
        path = f"{self._path}/{name}"
        with suppress(FileNotFoundError), self._writing():
            if self._files.exists(path):
                self._files.rm(path, recursive=True)

    def remove_scratch(self) -> None:
        """Deletes the subfolder of partly written files."""
        self.remove(_SCRATCH)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turns an `OSError` into an error that names the folder and the fix."""
        try:
            yield
        except OSError as error:
            raise TfexportError(
                f"Cannot write in {self.name}: {error.strerror or brief(error)}. Correct that, and "
                "run the same command to go on."
            ) from error


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Returns a phrase that lists the settings that differ, or "" if none does."""

    def shown(value: Any) -> str:
        text = json.dumps(value)
        return text if len(text) < _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}…"

    return "; ".join(
        f"the {key} {shown(old.get(key))}, not {shown(new.get(key))}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    )
