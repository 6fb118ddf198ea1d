"""Reads small text files and standard input, and finds the file system of a path or URL."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import webencodings

from tfexport.errors import InputError, brief


def user_path(text: str | os.PathLike[str]) -> Path:
    """Returns the path with `~` expanded. As in a shell, `~name` stays if there is no such user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, since `Path.expanduser` would raise


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    return _decode(read_bytes(path), str(path))


def read_standard_input() -> str:
    return _decode(sys.stdin.buffer.read(), "standard input")


def _decode(data: bytes, name: str) -> str:
    """Decodes UTF-8, or what a byte-order mark says, and leaves line ends as they are."""
    try:
        return webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {name} is not UTF-8. Save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty dict if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Save or download it again."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Save or download it again.")
    return content


def file_system(location: str) -> tuple[Any, str]:
    """Returns the fsspec file system of a path or URL, and the path within it."""
    import fsspec

    if "://" not in location:
        return fsspec.filesystem("file"), os.path.abspath(user_path(location))  # noqa: PTH100
    try:
        return fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {brief(error)}.") from error
