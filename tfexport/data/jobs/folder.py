"""A job's output folder, on any file system. A file appears in it whole or not at all.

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

_JOB, _SCRATCH = "_job.json", "_scratch"


class OutputFolder:
    def __init__(self, name: str) -> None:
        self.name = name
        self._files, self._path = file_system(name)
        self._is_new = False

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
                with suppress(FileExistsError), self._files.open(f"{self._path}/{_JOB}", "xb") as f:
                    f.write(json.dumps(job).encode() + b"\n")
                    self._is_new = True
        if changed := _changes(self.read_json(_JOB), json.loads(json.dumps(job))):
            raise InputError(
                f"{self.name} holds a job with {changed}. Give --out another folder, or run that "
                "job again to finish it. If it has ended and you do not need it, delete the folder."
            )

    def release(self) -> None:
        """Frees the folder for another job, if this run claimed it and wrote no shard."""
        if self._is_new and not any(name.startswith("part-") for name in self.names()):
            for name in self.names():
                if name.startswith(("_", ".huggingface")):
                    self.remove(name)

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
