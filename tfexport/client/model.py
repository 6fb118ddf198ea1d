"""These are what `Client`, the gateway and jobs call: an export, wherever it runs."""

import os
from dataclasses import dataclass
from functools import cached_property

from tfexport.client.address import is_folder, parse_address
from tfexport.client.chat import ChatPrompter
from tfexport.client.in_process import LocalTransport
from tfexport.client.sender import Sender
from tfexport.client.streaming import Streamer
from tfexport.client.transport import Tls, Transport
from tfexport.errors import InputError
from tfexport.files import user_path
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.manifest import Manifest


@dataclass(frozen=True)
class Model:
    """This is an export at an address or in a folder. A server may move on to a new version."""

    # The address or the folder, as it was given.
    name: str
    transport: Transport
    batch_size: int = BATCH_ROWS
    # The version that every request goes to, if the address names one.
    version: int | None = None

    def sender(self, returns_errors: bool = False) -> Sender:
        """Returns a sender that raises a bad row's error, or returns it with `returns_errors`."""
        return Sender(self.transport, self.name, self.batch_size, returns_errors)

    def signatures(self) -> list[str]:
        return self.transport.signatures()

    def find_manifest(self) -> Manifest | None:
        """Returns the manifest, or None for a served export that has no `info` signature."""
        if self.transport.local_manifest or "info" in self.signatures():
            return self.manifest()
        return None

    def manifest(self) -> Manifest:
        if self.transport.local_manifest:
            return self.transport.local_manifest
        (text,) = self.sender().each(lambda row: bytes(row["manifest"]), "info", [""])
        return Manifest.from_json(text, self.name)

    def manifest_with(self, signature: str) -> Manifest:
        """Returns the manifest, and refuses an export that lacks `signature`."""
        manifest = self.manifest()
        if signature not in manifest.signatures:
            raise self.sender().missing_signature_error(signature)
        return manifest

    def pinned(self, version: int | None = None) -> "PinnedModel":
        """Returns this model held to `version`, or to the version that answers now."""
        transport, version = self.transport.pinned(version)
        fixed = Model(self.name, transport, self.batch_size, version)
        names = fixed.signatures()
        manifest = fixed.manifest() if transport.local_manifest or "info" in names else None
        return PinnedModel(self.name, transport, self.batch_size, version, tuple(names), manifest)


@dataclass(frozen=True)
class PinnedModel(Model):
    """This is one version of an export, which never changes. Threads may share it."""

    signature_names: tuple[str, ...] = ()
    pinned_manifest: Manifest | None = None

    def signatures(self) -> list[str]:
        return list(self.signature_names)

    def manifest(self) -> Manifest:
        if self.pinned_manifest is None:
            raise self.sender().missing_signature_error("info")
        return self.pinned_manifest

    @cached_property
    def streamer(self) -> Streamer:
        return Streamer(self.sender(), self.manifest())

    @cached_property
    def prompter(self) -> ChatPrompter:
        return ChatPrompter(self.sender(), self.manifest())

    def reread(self) -> "PinnedModel":
        """Returns this version with its signatures and manifest read again.

        A server that restarts may have another export under the same number.
        """
        return Model(self.name, self.transport, self.batch_size).pinned(self.version)


def open_model(
    target: str | os.PathLike[str],
    timeout: float = 120,
    retries: int = 4,
    tls: Tls | None = None,
    batch_size: int = BATCH_ROWS,
) -> Model:
    """Returns the model at an address or in a folder. Nothing is sent or loaded yet."""
    name = os.fspath(target)
    tls = tls or Tls()
    address = None if is_folder(name) else parse_address(name)
    if tls != Tls() and not (address and address.uses_tls):
        raise InputError("Certificates need a grpcs:// or https:// address.")
    if address is None:
        return Model(name, LocalTransport(user_path(name), timeout), batch_size)
    transport: Transport
    if address.scheme.startswith("grpc"):
        from tfexport.client.over_grpc import GrpcTransport

        transport = GrpcTransport(address, timeout, retries, tls)
    else:
        from tfexport.client.over_rest import RestTransport

        transport = RestTransport(address, timeout, retries, tls)
    return Model(name, transport, batch_size, address.version)
