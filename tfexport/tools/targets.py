"""What a name opens: an export, served or in its folder, or else a source."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from tfexport.client.address import is_address
from tfexport.client.api import Client
from tfexport.contract.versions import versions
from tfexport.errors import InputError
from tfexport.options import Match
from tfexport.progress import step
from tfexport.tools.diff import exported
from tfexport.tools.diff.side import Side
from tfexport.tools.inspection.inspector import LOCAL_BATCH_ROWS, Inspector

if TYPE_CHECKING:
    from tfexport.loaders.source import Source


def is_export(name: str) -> bool:
    path = Path(os.path.expanduser(name))  # noqa: PTH111, since Path raises for an unknown user
    try:
        folders = (path, *versions(path).values()) if name else ()
        return any((one / "saved_model.pb").is_file() for one in folders)
    except OSError:
        return False


def _open(
    name: str, match: Match | None, ca_cert: Path | None, signature: str
) -> "Client | Source":
    """An export must have `signature`, and can give only its own match."""
    if not (is_address(name) or is_export(name)):
        step(f"Loading {name}")
        from tfexport.loaders.opening import open_source

        return open_source(name, with_weights=signature == "inspect")
    client = Client(name, ca_cert=ca_cert)
    if signature not in client.signatures():
        flags = "--tokenizer-only or " * (signature == "inspect") + "--cache track"
        raise InputError(
            f"{name} has no signature {signature}. Give its source, or an export made "
            f"without {flags}."
        )
    if match not in (None, own := client.info()["match"]):
        raise InputError(
            f"{name} was exported with the match {own}, and cannot give {match}. Leave the match "
            "out, or give the export's source."
        )
    return client


def open_side(name: str, match: Match | None = None, ca_cert: Path | None = None) -> Side:
    # One certificate serves both sides, and only one of them may need it.
    target = _open(
        name, match, ca_cert if name.startswith(("grpcs:", "https:")) else None, "offsets"
    )
    if isinstance(target, Client):
        return exported.side_of(name, target)
    from tfexport.tools.diff import compiled

    return compiled.side_of(name, target, match)


def open_inspector(name: str, match: Match | None = None, ca_cert: Path | None = None) -> Inspector:
    if ca_cert and not is_address(name):
        raise InputError("--ca-cert needs a grpcs:// or https:// address.")
    if isinstance(target := _open(name, match, ca_cert, "inspect"), Client):
        rows = {} if is_address(name) else {"batch_rows": LOCAL_BATCH_ROWS}
        return Inspector(name, target.info()["encoder"], target._transport.call, **rows)
    from tfexport.tools.inspection.compiled import inspector_of

    return inspector_of(name, target, match)
