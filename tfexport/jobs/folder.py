"""A job's output folder, on any file system. A file appears in it whole or not at all.

Readers of Parquet pass over names that start with `_`, so the job's own files have those.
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

_JOB, _SCRATCH = "_job.json", "_scratch"


class OutputFolder:
    def __init__(self, name: str) -> None:
        self.name = name
        self._files, self._path = file_system(name)

    def claim(self, job: Mapping[str, Any]) -> None:
        """For a new job, or for the one that began here."""
        job = json.loads(json.dumps(job))
        with self._writing():
            if self._files.isfile(self._path):
                raise InputError(f"{self.name} is a file. Give --out a folder.")
            present = self.names()
        if _JOB not in present:
            if present - {_SCRATCH}:
                raise InputError(
                    f"{self.name} holds other files. Give --out an empty or new folder."
                )
        elif changed := _changes(self.read_json(_JOB), job):
            # A job that failed before its first shard has nothing to mix with.
            if any(name.startswith("part-") for name in present):
                raise InputError(
                    f"{self.name} holds a job with {changed}. Run that job again to finish it, or "
                    "give --out another folder."
                )
            for name in present - {_JOB}:
                if name.startswith("_"):
                    self.remove(name)
        self.write_json(_JOB, job)

    def names(self, inside: str = "") -> set[str]:
        self._files.invalidate_cache()
        with suppress(FileNotFoundError):
            found = self._files.ls(f"{self._path}/{inside}".rstrip("/"), detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in found}
        return set()

    def has(self, name: str) -> bool:
        self._files.invalidate_cache()
        return self._files.exists(f"{self._path}/{name}")

    def holds(self, location: str) -> bool:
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

    def write(self, name: str, fill: Callable[[Path], object]) -> None:
        files, target = self._files, f"{self._path}/{name}"
        partial = f"{self._path}/{_SCRATCH}/{uuid.uuid4().hex}"
        with self._writing():
            for path in (target, partial):
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
            if "file" in files.protocol:
                fill(Path(partial))
                with Path(partial).open("rb") as written:
                    os.fsync(written.fileno())
            else:
                with tempfile.TemporaryDirectory() as home:
                    fill(file := Path(home, "file"))
                    files.put_file(str(file), partial)
            files.mv(partial, target)

    def remove(self, name: str = _SCRATCH) -> None:
        with suppress(FileNotFoundError), self._writing():
            if self._files.exists(path := f"{self._path}/{name}"):
                self._files.rm(path, recursive=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TfexportError(
                f"Cannot write in {self.name}: {error.strerror or brief(error)}. Correct that, and "
                "run the same command to go on."
            ) from error


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        return text if len(text := json.dumps(value)) < 200 else f"{text[:200]}…"

    return "; ".join(
        f"the {key} {shown(old.get(key))}, not {shown(new.get(key))}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    )
