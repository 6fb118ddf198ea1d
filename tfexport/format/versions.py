"""The numbered folders under a base path.

A server loads a number as soon as it appears. So a version is written under a name that is not
a number, and one rename publishes it whole. A numbered folder is never changed.
"""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tfexport.errors import InputError

_STAGING = ".unpublished-"
# These go before a number: of a folder that servers must not see, or of a deleted one's marker.
RETIRED, DELETED = "retired-", ".deleted-"


def versions(base: Path, prefix: str = "") -> dict[int, Path]:
    """What TF-Serving takes for versions: every name that is a number, so `007` is 7."""
    children = sorted(base.iterdir()) if base.is_dir() else []
    named = (re.fullmatch(f"{re.escape(prefix)}([0-9]{{1,19}})", path.name) for path in children)
    return {int(found[1]): base / found[0] for found in named if found}


def retired(base: Path) -> dict[int, Path]:
    return versions(base, RETIRED)


def _taken(base: Path) -> set[int]:
    """A server does not load a number again, and a client may have pinned it."""
    return {number for prefix in ("", RETIRED, DELETED) for number in versions(base, prefix)}


def find_version(path: Path) -> Path:
    """The newest version under a base path, or the path itself if it is a version."""
    if (path / "saved_model.pb").is_file():
        return path
    if found := versions(path):
        return found[max(found)]
    problem = "holds no numbered version" if path.is_dir() else "is not a folder"
    raise InputError(f"{path} {problem}. Write one with `tfexport export SOURCE {path}`.")


def _check_target(base: Path, number: int | None) -> None:
    if base.exists() and not base.is_dir():
        raise InputError(f"{base} is a file. Give a folder to hold the numbered versions.")
    if (base / "saved_model.pb").exists():
        raise InputError(f"{base} is itself a SavedModel. Give the folder that holds the versions.")
    if number in _taken(base):
        state = "already exists in" if number in versions(base) else "was once published in"
        raise InputError(
            f"Version {number} {state} {base}, and is never overwritten. "
            "Leave out --model-version to take the next number."
        )


@contextmanager
def staging(base: Path, number: int | None = None) -> Iterator[Path]:
    """An empty folder to write a version in. Whatever is not published is removed."""
    made: list[Path] = []
    holder = base / f"{_STAGING}{uuid.uuid4().hex[:12]}"
    lock = FileLock(holder / "lock")
    try:
        try:
            _check_target(base, number)
            made += [path for path in (base, *base.parents) if not path.exists()]
            _clear_abandoned(base)
            while not _claim(holder, lock):
                lock.release()
        except OSError as error:
            raise InputError(
                f"Cannot write in {base}: {error.strerror}. Choose another folder."
            ) from error
        yield holder / "model"
    finally:
        shutil.rmtree(holder, ignore_errors=True)
        lock.release()
        for path in made:
            with suppress(OSError):
                path.rmdir()


def _claim(holder: Path, lock: BaseFileLock) -> bool:
    """False if another export took the folder for abandoned in the moment before it was locked."""
    holder.parent.mkdir(parents=True, exist_ok=True)
    # `mkdir` raises the second, `exist_ok` or not, for a folder that goes while it looks.
    with suppress(FileNotFoundError, FileExistsError):
        holder.mkdir(exist_ok=True)
        lock.acquire()
        (holder / "model").mkdir()
        return True
    return False


def _clear_abandoned(base: Path) -> None:
    """Remove what killed exports left. A live export holds its lock."""
    for holder in base.glob(f"{_STAGING}*"):
        with suppress(Timeout, OSError), FileLock(holder / "lock", timeout=0):
            shutil.rmtree(holder)


def publish(folder: Path, base: Path, number: int | None) -> Path:
    # Or a power cut could leave a numbered folder whose files never reached the disk.
    for path in (*folder.rglob("*"), folder):
        _flush(path)
    while True:
        _check_target(base, number)
        target = base / str(max(_taken(base), default=0) + 1 if number is None else number)
        try:
            folder.rename(target)
        except OSError:
            # If the target is there now, another export took that number first.
            if not target.exists():
                raise
        else:
            with suppress(OSError):
                _flush(base)
            return target


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
