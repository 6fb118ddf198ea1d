"""A name, a path or an address as something to inspect."""

from pathlib import Path

from tfexport.client.api import Client
from tfexport.diff.opening import is_address, is_export
from tfexport.errors import InputError
from tfexport.inspection.inspector import LOCAL_BATCH_ROWS, Inspector
from tfexport.options import Match
from tfexport.progress import step


def open_inspector(name: str, match: Match | None = None, ca_cert: Path | None = None) -> Inspector:
    if is_address(name) or is_export(name):
        return _exported(name, match, ca_cert)
    if ca_cert:
        raise InputError("--ca-cert needs a grpcs:// or https:// address.")
    step("Starting TensorFlow")
    from tfexport.inspection.compiled import inspector_of
    from tfexport.sources.opening import open_source

    return inspector_of(name, open_source(name, with_weights=True), match)


def _exported(name: str, match: Match | None, ca_cert: Path | None) -> Inspector:
    client = Client(name, ca_cert=ca_cert)
    if "inspect" not in client.signatures():
        raise InputError(
            f"{name} has no encoder. Export the model again, without --tokenizer-only or "
            "--cache track."
        )
    manifest = client.info()
    if match not in (None, manifest["match"]):
        raise InputError(
            f"{name} was exported with the match {manifest['match']}. Leave out --match, or "
            "inspect its source."
        )
    if is_address(name):
        return Inspector(name, manifest["encoder"], client._transport.call)
    return Inspector(name, manifest["encoder"], client._transport.call, LOCAL_BATCH_ROWS)
