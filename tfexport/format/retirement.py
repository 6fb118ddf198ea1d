"""Takes versions out of service. Their numbers stay taken."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tfexport.errors import InputError
from tfexport.format.versions import DELETED, RETIRED, retired, staging, versions


@contextmanager
def _reporting_os_errors(base: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot change {error.filename or base}: {error.strerror}. Check its permissions."
        ) from error


def retire(base: Path, number: int) -> None:
    """Renames a version's folder so that servers unload it."""
    if number not in (live := versions(base)):
        raise InputError(f"{base} has no version {number} in service. It has {sorted(live)}.")
    if len(live) == 1:
        raise InputError(
            f"Version {number} is the only one in {base}, so a server would be left with no model. "
            "Export or restore another first."
        )
    with _reporting_os_errors(base):
        live[number].rename(base / f"{RETIRED}{number}")


def restore(base: Path, number: int) -> None:
    """Puts a retired version back in service."""
    if number not in (retired_versions := retired(base)):
        raise InputError(
            f"{base} has no retired version {number}. It has {sorted(retired_versions)}."
        )
    with _reporting_os_errors(base):
        retired_versions[number].rename(base / str(number))


def prune(base: Path, keep: int) -> list[int]:
    """Deletes what is older than the newest `keep` versions in service, and gives its numbers."""
    live = versions(base)
    oldest_kept = min(sorted(live)[-keep:], default=0)
    old = {number: path for number, path in (retired(base) | live).items() if number < oldest_kept}
    for number, folder in old.items():
        # The folder is moved first, so that no server ever sees half a version.
        with _reporting_os_errors(base), staging(base) as trash:
            (base / f"{DELETED}{number}").touch()
            folder.rename(trash / "version")
            shutil.rmtree(trash)
    return sorted(old)
