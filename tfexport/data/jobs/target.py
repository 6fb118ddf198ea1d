"""A model that a job calls, held to one version and opened once in each process."""

import atexit
import copy
import hashlib
import json
import shutil
import tempfile
import threading
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from tfexport.client.address import certificate_for, is_address, parse_address
from tfexport.client.api import Client
from tfexport.errors import InputError, TfexportError
from tfexport.files import file_system
from tfexport.format.versions import find_version
from tfexport.progress import step

_TIMEOUT_SECONDS = 3600
_opening = threading.Lock()


@dataclass(frozen=True)
class PinnedModel:
    # As it was given, and one version of it as any worker can open it.
    name: str
    location: str
    ca_cert: Path | None
    # Empty where a server has none to give.
    manifest: dict[str, Any] = field(compare=False)
    signatures: list[str] = field(compare=False)

    @classmethod
    def open(cls, name: str, ca_cert: Path | None) -> Self:
        ca_cert = certificate_for(name, ca_cert)
        client = _client(location := _one_version(name, ca_cert), ca_cert)
        signatures = client.signatures()
        has_manifest = "info" in signatures or not is_address(name)
        return cls(name, location, ca_cert, client.info() if has_manifest else {}, signatures)

    @property
    def client(self) -> Client:
        with _opening:
            return _client(self.location, self.ca_cert)

    @property
    def lenient_client(self) -> Client:
        """This one gives a bad row's error in the place of its result."""
        client = copy.copy(self.client)
        client._sender = replace(client._sender, returns_errors=True)
        return client

    @property
    def identity(self) -> str:
        """The same for one version wherever it is kept or served."""
        files = json.dumps(self.manifest.get("files") or self.location, sort_keys=True)
        return hashlib.sha256(files.encode()).hexdigest()[:16]

    def require_unchanged(self) -> None:
        """A version's number does not name an export: a server may get another under it."""
        client = self.client
        has_manifest = not is_address(self.name) or "info" in client.signatures()
        if (client.info()["files"] if has_manifest else None) != self.manifest.get("files"):
            raise TfexportError(
                f"{self.location} is now another export than the one that this job began with. "
                "Nothing of it was written. Bring the first one back, and run the same command to "
                "go on."
            )

    def require(self, signature: str, fix: str = "") -> None:
        if signature not in self.signatures:
            known = ", ".join(self.signatures)
            raise InputError(
                f"{self.name} has no signature {signature}. {fix or f'It has {known}.'}"
            )


def _one_version(name: str, ca_cert: Path | None) -> str:
    if is_address(name):
        address = parse_address(name)
        with Client(name, ca_cert=ca_cert) as client:
            version = client._pinned().version
        return f"{address.scheme}://{address.endpoint}/{address.name}/versions/{version}"
    if "://" not in name:
        return str(find_version(Path(name).expanduser()).resolve())
    files, path = file_system(name)
    found = files.glob(f"{path}/saved_model.pb") or files.glob(f"{path}/[0-9]*/saved_model.pb")
    if not found:
        raise InputError(f"{name} holds no numbered version. Copy an export there.")
    newest = max((file.rpartition("/")[0] for file in found), key=lambda x: (len(x), x))
    return files.unstrip_protocol(newest)


@cache
def _client(location: str, ca_cert: Path | None) -> Client:
    if "://" in location and not is_address(location):
        step(f"Fetching {location}")
        files, path = file_system(location)
        location = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, location, ignore_errors=True)
        files.get(f"{path}/", location, recursive=True)
    return Client(location, timeout=_TIMEOUT_SECONDS, retries=20, ca_cert=ca_cert)
