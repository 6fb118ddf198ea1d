"""This names one version of a model for a job, in a way that any worker can open."""

import atexit
import hashlib
import json
import shutil
import tempfile
import threading
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from tfexport.client.address import certificate_for, is_address, parse_address
from tfexport.client.model import PinnedModel, open_model
from tfexport.client.transport import Tls
from tfexport.errors import InputError, TfexportError
from tfexport.files import file_system, user_path
from tfexport.format.versions import find_version
from tfexport.progress import step

_TIMEOUT_SECONDS = 3600
_RETRIES = 20
# An identity has this many hexadecimal digits of a SHA-256 hash.
_IDENTITY_DIGITS = 16
# `cache` alone would let a worker's threads each open the same model.
_opening = threading.Lock()


@dataclass(frozen=True)
class JobModel:
    """This is a job's model. It is pickled for workers, each of which opens it once."""

    # This is the model as the user named it.
    name: str
    # This is the address or the folder of the one version that the job uses.
    location: str
    ca_cert: Path | None
    # This tells the export that the job began with from any other.
    identity: str

    @classmethod
    def open(cls, name: str, ca_cert: Path | None) -> Self:
        """Opens the version that a folder, a URL or a server's address stands for now."""
        ca_cert = certificate_for(name, ca_cert)
        location = _resolve_version(name, ca_cert)
        return cls(name, location, ca_cert, _identity(_open_once(location, ca_cert), location))

    @property
    def pinned(self) -> PinnedModel:
        """Returns the model, which is opened on its first use in each process."""
        with _opening:
            return _open_once(self.location, self.ca_cert)

    def require_unchanged(self) -> None:
        """Raises if the export is no longer the one that the job began with.

        A version's number does not name an export: a server may get another under it.
        """
        if _identity(self.pinned.reread(), self.location) != self.identity:
            raise TfexportError(
                f"{self.location} is now another export than the one that this job began with. "
                "Nothing of it was written. Bring the first one back, and run the same command to "
                "go on."
            )

    def require(self, signature: str, fix: str = "") -> None:
        """Raises if the model lacks the signature. With no `fix`, the error lists those it has."""
        if signature not in (known := self.pinned.signatures()):
            fix = fix or f"It has {', '.join(known)}."
            raise InputError(f"{self.name} has no signature {signature}. {fix}")


def _identity(model: PinnedModel, location: str) -> str:
    """Returns a hash that is the same for one export wherever it is kept or served."""
    manifest = model.find_manifest()
    identity = json.dumps(
        manifest.files if manifest and manifest.files else location, sort_keys=True
    )
    return hashlib.sha256(identity.encode()).hexdigest()[:_IDENTITY_DIGITS]


def _resolve_version(name: str, ca_cert: Path | None) -> str:
    """Returns the address or the folder of the version that `name` stands for now."""
    if is_address(name):
        address = parse_address(name)
        model = open_model(name, tls=Tls(ca_cert))
        with closing(model.transport):
            version = model.pinned().version
        return f"{address.scheme}://{address.endpoint}/{address.name}/versions/{version}"
    if "://" not in name:
        return str(find_version(user_path(name)).resolve())
    files, path = file_system(name)
    graphs = files.glob(f"{path}/saved_model.pb") or files.glob(f"{path}/[0-9]*/saved_model.pb")
    if not graphs:
        raise InputError(f"{name} holds no numbered version. Copy an export there.")
    folders = [file.rpartition("/")[0] for file in graphs]
    # Length comes first, so that version 10 is newer than version 9.
    newest = max(folders, key=lambda folder: (len(folder), folder))
    return files.unstrip_protocol(newest)


@cache
def _open_once(location: str, ca_cert: Path | None) -> PinnedModel:
    """Opens a model. One on a remote file system is first copied to a temporary folder."""
    if "://" in location and not is_address(location):
        step(f"Fetching {location}")
        files, path = file_system(location)
        location = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, location, ignore_errors=True)
        files.get(f"{path}/", location, recursive=True)
    return open_model(location, _TIMEOUT_SECONDS, _RETRIES, Tls(ca_cert)).pinned()
