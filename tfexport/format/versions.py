"""Finds, stages and publishes the numbered version folders under a base path.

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
# This goes before the number of a retired version's folder, so that servers do not see it.
RETIRED = "retired-"
# This goes before the number of a deleted version, in the name of a file that marks it as taken.
DELETED = ".deleted-"
_SAVED_MODEL_PARTS = ("saved_model.pb", "fingerprint.pb", "variables")


def versions(base: Path, prefix: str = "") -> dict[int, Path]:
    """Returns the paths that are named `prefix` and a number, by that number.

    As in TF-Serving, every name that is a number counts, so `007` is 7.
    """
    children = sorted(base.iterdir()) if base.is_dir() else []
    matches = (re.fullmatch(f"{re.escape(prefix)}([0-9]{{1,19}})", path.name) for path in children)
    return {int(match[1]): base / match[0] for match in matches if match}


def retired(base: Path) -> dict[int, Path]:
    """Returns the folders of the retired versions, by number."""
    return versions(base, RETIRED)


def _taken_numbers(base: Path) -> set[int]:
    """Returns every number that was ever published, none of which may be used again.

    A server does not load a number again, and a client may have pinned it.
    """
    return {number for prefix in ("", RETIRED, DELETED) for number in versions(base, prefix)}


def find_version(path: Path) -> Path:
    """Returns the newest version under a base path, or the path itself if it is a version."""
    if (path / "saved_model.pb").is_file():
        return path
    if folders := versions(path):
        return folders[max(folders)]
    refuse_part_of_version(path)
    problem = "holds no numbered version" if path.is_dir() else "is not a folder"
    raise InputError(f"{path} {problem}. Write one with `tfexport export SOURCE {path}`.")


def refuse_part_of_version(path: Path) -> None:
    """Raises if `path` is the graph or the weights of a SavedModel, and not its folder."""
    for folder in path.parents:
        is_part = path.relative_to(folder).parts[0] in _SAVED_MODEL_PARTS
        if is_part and os.path.isfile(folder / "saved_model.pb"):  # noqa: PTH113, it never raises
            raise InputError(f"{path} is only a part of a SavedModel. Give its folder, {folder}.")


def _check_target(base: Path, number: int | None) -> None:
    if base.exists() and not base.is_dir():
        raise InputError(f"{base} is a file. Give a folder to hold the numbered versions.")
    if (base / "saved_model.pb").exists():
        raise InputError(f"{base} is itself a SavedModel. Give the folder that holds the versions.")
    if number in _taken_numbers(base):
        state = "already exists in" if number in versions(base) else "was once published in"
        raise InputError(
            f"Version {number} {state} {base}, and is never overwritten. "
            "Leave out --model-version to take the next number."
        )


@contextmanager
def staging(base: Path, number: int | None = None) -> Iterator[Path]:
    """Yields an empty folder to write a version in. Whatever is not published is removed."""
    created_dirs: list[Path] = []
    staging_dir = base / f"{_STAGING}{uuid.uuid4().hex[:12]}"
    lock = FileLock(staging_dir / "lock")
    try:
        try:
            _check_target(base, number)
            created_dirs += [path for path in (base, *base.parents) if not path.exists()]
            _clear_abandoned(base)
            while not _claim(staging_dir, lock):
                lock.release()
        except OSError as error:
            raise InputError(
                f"Cannot write in {base}: {error.strerror}. Choose another folder."
            ) from error
        yield staging_dir / "model"
    finally:
        shutil.rmtree(staging_dir, ignore_errors=True)
        lock.release()
        for path in created_dirs:
            with suppress(OSError):
                path.rmdir()


def _claim(staging_dir: Path, lock: BaseFileLock) -> bool:
    """Creates and locks a staging folder, and tells whether that worked.

    It fails if another export took the folder for abandoned in the moment before it was locked.
    """
    staging_dir.parent.mkdir(parents=True, exist_ok=True)
    # Even with `exist_ok`, `mkdir` raises FileExistsError for a folder that goes while it looks.
    with suppress(FileNotFoundError, FileExistsError):
        staging_dir.mkdir(exist_ok=True)
        lock.acquire()
        (staging_dir / "model").mkdir()
        return True
    return False


def _clear_abandoned(base: Path) -> None:
    """Removes what killed exports left. A live export holds its lock."""
    for staging_dir in base.glob(f"{_STAGING}*"):
        with suppress(Timeout, OSError), FileLock(staging_dir / "lock", timeout=0):
            shutil.rmtree(staging_dir)


def publish(folder: Path, base: Path, number: int | None) -> Path:
    """Renames a staged folder to `number`, or to the next number, and returns its new path."""
    # Without this, a power cut could leave a numbered folder whose files never reached the disk.
    for path in (*folder.rglob("*"), folder):
        _flush(path)
    while True:
        _check_target(base, number)
        target = base / str(max(_taken_numbers(base), default=0) + 1 if number is None else number)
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
