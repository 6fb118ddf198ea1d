"""The numbered folders under a base path.

A server loads a number as soon as it appears. So a version is written under a name that is not
a number, and one rename publishes it whole. A numbered folder is never changed.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tfexport.errors import InputError, TfexportError

_STAGING = ".unpublished-"


def versions(base: Path) -> dict[int, Path]:
    """What TF-Serving takes for versions: every name that is a number, so `007` is 7."""
    children = sorted(base.iterdir()) if base.is_dir() else []
    return {int(path.name): path for path in children if re.fullmatch("[0-9]{1,19}", path.name)}


def find_version(path: Path) -> Path:
    """The newest version under a base path, or the path itself if it is a version."""
    if (path / "saved_model.pb").is_file():
        return path
    if found := versions(path):
        return found[max(found)]
    problem = "holds no numbered version" if path.is_dir() else "is not a folder"
    raise InputError(f"{path} {problem}. Write one with `tfexport export SOURCE {path}`.")


def check_target(base: Path, number: int | None) -> None:
    if base.exists() and not base.is_dir():
        raise InputError(f"{base} is a file. Give a folder to hold the numbered versions.")
    if (base / "saved_model.pb").exists():
        raise InputError(f"{base} is itself a SavedModel. Give the folder that holds the versions.")
    if number in versions(base):
        raise InputError(
            f"Version {number} already exists in {base}, and is never overwritten. "
            "Leave out --model-version to take the next number."
        )


@contextmanager
def staging(base: Path) -> Iterator[Path]:
    """An empty folder to write a version in. Whatever is not published is removed."""
    made = [path for path in (base, *base.parents) if not path.exists()]
    holder = base / f"{_STAGING}{uuid.uuid4().hex[:12]}"
    try:
        try:
            (holder / "model").mkdir(parents=True)
        except OSError as error:
            raise InputError(
                f"Cannot write in {base}: {error.strerror}. Choose another folder."
            ) from error
        with FileLock(holder / "lock"):
            (holder / "locked").touch()
            _clear_abandoned(base)
            yield holder / "model"
    finally:
        shutil.rmtree(holder, ignore_errors=True)
        for path in made:
            with suppress(OSError):
                path.rmdir()


def _clear_abandoned(base: Path) -> None:
    """Remove what killed exports left. A live export holds its lock."""
    for marker in base.glob(f"{_STAGING}*/locked"):
        with suppress(Timeout, OSError), FileLock(marker.with_name("lock"), timeout=0):
            shutil.rmtree(marker.parent)


def publish(folder: Path, base: Path, number: int | None) -> Path:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    while True:
        check_target(base, number)
        target = base / str(max(versions(base), default=0) + 1 if number is None else number)
        try:
            return folder.rename(target)
        except OSError as error:
            # If the target is there now, another export took that number first.
            if not target.exists():
                raise TfexportError(f"Cannot create {target}: {error.strerror}.") from error
