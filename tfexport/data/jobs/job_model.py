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
from tfexport.files import file_system
from tfexport.format.versions import find_version
from tfexport.progress import step

_TIMEOUT_SECONDS, _RETRIES = 3600, 20
_opening = threading.Lock()


@dataclass(frozen=True)
class JobModel:
    """This is pickled for workers, each of which opens its `pinned` model once."""

    # The model as it was given, and the address or folder of its one version.
    name: str
    location: str
    ca_cert: Path | None
    # This tells the export that the job began with from any other.
    identity: str

    @classmethod
    def open(cls, name: str, ca_cert: Path | None) -> Self:
        ca_cert = certificate_for(name, ca_cert)
        location = _one_version(name, ca_cert)
        return cls(name, location, ca_cert, _identity(_opened(location, ca_cert), location))

    @property
    def pinned(self) -> PinnedModel:
        with _opening:
            return _opened(self.location, self.ca_cert)

    def require_unchanged(self) -> None:
        """A version's number does not name an export: a server may get another under it."""
        if _identity(self.pinned.reread(), self.location) != self.identity:
            raise TfexportError(
                f"{self.location} is now another export than the one that this job began with. "
                "Nothing of it was written. Bring the first one back, and run the same command to "
                "go on."
            )

    def require(self, signature: str, fix: str = "") -> None:
        if signature not in (known := self.pinned.signatures()):
            fix = fix or f"It has {', '.join(known)}."
            raise InputError(f"{self.name} has no signature {signature}. {fix}")


def _identity(model: PinnedModel, location: str) -> str:
    """Returns a hash that is the same for one export wherever it is kept or served."""
    manifest = model.find_manifest()
    identity = json.dumps(
        manifest.files if manifest and manifest.files else location, sort_keys=True
    )
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _one_version(name: str, ca_cert: Path | None) -> str:
    """Returns the address or the folder of the version that `name` stands for now."""
    if is_address(name):
        address, model = parse_address(name), open_model(name, tls=Tls(ca_cert))
        with closing(model.transport):
            version = model.pinned().version
        return f"{address.scheme}://{address.endpoint}/{address.name}/versions/{version}"
    if "://" not in name:
        return str(find_version(Path(name).expanduser()).resolve())
    files, path = file_system(name)
    graphs = files.glob(f"{path}/saved_model.pb") or files.glob(f"{path}/[0-9]*/saved_model.pb")
    if not graphs:
        raise InputError(f"{name} holds no numbered version. Copy an export there.")
    newest = max((file.rpartition("/")[0] for file in graphs), key=lambda x: (len(x), x))
    return files.unstrip_protocol(newest)


@cache
def _opened(location: str, ca_cert: Path | None) -> PinnedModel:
    if "://" in location and not is_address(location):
        step(f"Fetching {location}")
        files, path = file_system(location)
        location = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, location, ignore_errors=True)
        files.get(f"{path}/", location, recursive=True)
    return open_model(location, _TIMEOUT_SECONDS, _RETRIES, Tls(ca_cert)).pinned()
