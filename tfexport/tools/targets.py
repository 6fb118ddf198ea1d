"""Opens what a user names for `diff` or `inspect`: an address, an export's folder, or a source."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tfexport.client.address import certificate_for, is_address, is_folder, missing_scheme_error
from tfexport.client.api import Client
from tfexport.errors import InputError
from tfexport.files import user_path
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.options import Match
from tfexport.format.versions import refuse_part_of_version, versions
from tfexport.progress import step
from tfexport.tools.diff import exported
from tfexport.tools.diff.side import Side
from tfexport.tools.inspection.inspector import LOCAL_BATCH_ROWS, Inspector

if TYPE_CHECKING:
    from tfexport.sources.locate import Location


def is_export(name: str) -> bool:
    """Tells whether `name` is the folder of a SavedModel, or of numbered versions of one."""
    path = user_path(name)
    try:
        folders = (path, *versions(path).values()) if name else ()
        return any((folder / "saved_model.pb").is_file() for folder in folders)
    except OSError:
        return False


def _is_source(name: str) -> bool:
    return not (is_address(name) or is_export(name))


def _locate(name: str, with_weights: bool) -> "Location":
    if "://" not in name and not is_folder(name):
        raise missing_scheme_error(name)
    refuse_part_of_version(user_path(name))
    step(f"Loading {name}")
    from tfexport.sources.locate import locate

    location = locate(name, "auto", with_weights)
    location.announce()
    return location


def _client(name: str, match: Match | None, ca_cert: Path | None, signature: str) -> Client:
    """Opens an export, which must have `signature` and, if `match` is given, that match."""
    client = Client(name, ca_cert=ca_cert)
    if signature not in client.signatures():
        flags = "--tokenizer-only or --cache track" if signature == "inspect" else "--cache track"
        raise InputError(
            f"{name} has no signature {signature}. Give its source, or an export made "
            f"without {flags}."
        )
    exported_match = client.model.manifest().match
    if match not in (None, exported_match):
        raise InputError(
            f"{name} was exported with the match {exported_match}, and cannot give {match}. "
            "Leave the match out, or give the export's source."
        )
    return client


def open_side(
    name: str,
    match: Match | None = None,
    ca_cert: Path | None = None,
    texts: Sequence[str] | None = None,
) -> Side:
    """Opens a tokenizer as one side of a diff.

    If `texts` is given, the side is good only for those, and may then open without TensorFlow.
    """
    if not _is_source(name):
        ca_cert = certificate_for(name, ca_cert)
        return exported.side_of(name, _client(name, match, ca_cert, "offsets"))
    location = _locate(name, with_weights=False)
    step(f"Reading the tokenizer of {name}")
    from tfexport.tools.diff import without_tensorflow

    if texts and (side := without_tensorflow.side_of(name, location, match, texts)):
        return side
    from tfexport.sources.opening import open_location
    from tfexport.tools.diff import compiled

    return compiled.side_of(name, open_location(name, location), match)


def open_inspector(
    name: str,
    match: Match | None = None,
    ca_cert: Path | None = None,
    embeddings: Sequence[Path] = (),
) -> Inspector:
    """Opens a model for `inspect`. `embeddings` are textual-inversion files."""
    if ca_cert and not is_address(name):
        raise InputError("--ca-cert needs a grpcs:// or https:// address.")
    if not _is_source(name):
        if embeddings:
            raise InputError(
                f"{name} is an export, which takes no new vectors. With --embedding, give the "
                "model that it was made from."
            )
        client = _client(name, match, ca_cert, "inspect")
        rows = BATCH_ROWS if is_address(name) else LOCAL_BATCH_ROWS
        manifest = client.model.manifest()
        assert manifest.encoder
        return Inspector(
            name, manifest.encoder, client.model.transport.call, rows, match=manifest.match
        )
    from tfexport.tools.inspection.textual_inversion import read_textual_inversion

    # A bad file is refused before the model is fetched.
    inversions = [read_textual_inversion(file) for file in dict.fromkeys(embeddings)]
    location = _locate(name, with_weights=True)
    from tfexport.sources.opening import open_location
    from tfexport.tools.inspection.in_process import inspector_of

    return inspector_of(name, open_location(name, location, with_weights=True), match, inversions)
