"""Defines `tfexport show`, which describes an export or another SavedModel."""

from dataclasses import asdict
from pathlib import Path

import tfexport
from tfexport.cli.show_view import describe
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, say, say_json, working
from tfexport.client.address import is_folder
from tfexport.errors import InputError
from tfexport.files import user_path
from tfexport.format.manifest import has_manifest
from tfexport.format.versions import find_version


def run(
    target: Target, ca_cert: CaCert = None, as_json: Json = False, verbose: Verbose = False
) -> None:
    """Describe an export, a served model or any other SavedModel."""
    with working(verbose):
        folder = find_version(user_path(target)) if is_folder(target) else None
        if folder and not has_manifest(folder):
            return _show_saved_model(folder, as_json)
    with working(verbose), tfexport.Client(target, ca_cert=ca_cert) as client:
        signatures = client.signatures()
        # An export made with `--cache track` has no `info`, so a server gives only its signatures.
        manifest = client.model.find_manifest()
    if as_json:
        say_json(asdict(manifest) if manifest else {"signatures": signatures})
        return
    lines = describe(manifest) if manifest else {}
    for label, value in (lines | {"Signatures": ", ".join(signatures)}).items():
        say(f"{label:<16}{value}")


def _show_saved_model(folder: Path, as_json: bool) -> None:
    """Prints the inputs and outputs of a SavedModel that has no manifest."""
    from google.protobuf.message import DecodeError

    from tfexport.client.runtime.ports import ports_of

    try:
        ports = ports_of(folder)
    except (OSError, DecodeError, IndexError) as error:
        raise InputError(f"{folder} has no readable saved_model.pb. Save it again.") from error
    if as_json:
        say_json({"signatures": list(ports), "ports": ports})
        return
    say(f"{folder} is a SavedModel that tfexport did not write, and has not verified.")
    for name, sides in ports.items():
        say(name, "bold")
        for side, tensors in sides.items():
            listed = ", ".join(f"{tensor} {spec}" for tensor, spec in tensors.items())
            say(f"  {side.title():<9}{listed}")
