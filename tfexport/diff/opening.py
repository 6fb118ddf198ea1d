"""A name, a path or an address as one side of a diff."""

import os
from pathlib import Path

from tfexport.archive.versions import versions
from tfexport.diff.side import Side
from tfexport.options import Match
from tfexport.progress import step


def is_address(name: str) -> bool:
    scheme, separator, _ = name.partition("://")
    return bool(separator) and scheme in ("grpc", "grpcs", "http", "https")


def is_export(name: str) -> bool:
    path = Path(os.path.expanduser(name))  # noqa: PTH111, since Path raises for an unknown user
    try:
        folders = (path, *versions(path).values()) if name else ()
        return any((one / "saved_model.pb").is_file() for one in folders)
    except OSError:
        return False


def open_side(name: str, match: Match | None = None, ca_cert: Path | None = None) -> Side:
    if is_address(name) or is_export(name):
        from tfexport.diff import exported

        return exported.side_of(name, match, ca_cert)
    step(f"Loading {name}")
    from tfexport.diff import compiled
    from tfexport.sources.opening import open_source

    return compiled.side_of(name, open_source(name), match)
