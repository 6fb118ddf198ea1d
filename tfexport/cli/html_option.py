"""Checks and writes the file that `--html` names."""

from collections.abc import Iterable
from pathlib import Path

from tfexport.errors import InputError
from tfexport.progress import log


def check(page: Path, inputs: Iterable[str | Path], role: str) -> None:
    """Refuses a `page` that cannot be written, or that would overwrite one of the `inputs`.

    Call it before the work, which may take long. `role` names the inputs, as "the dataset".
    """
    if page.is_dir() or not page.absolute().parent.is_dir():
        raise InputError(f"Cannot write {page}. Give --html a file in a folder that exists.")
    if any(page.resolve() == Path(path).resolve() for path in inputs):
        raise InputError(f"{page} is {role}. Give --html another file.")


def write(page: Path, html: str) -> None:
    try:
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {page}: {error.strerror}. Choose another file.") from error
    log.info("Wrote %s", page)
