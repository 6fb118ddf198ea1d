"""Calls an export's folder, which is loaded in this process on first use."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from tfexport.client.transport import Transport
from tfexport.errors import ServerError
from tfexport.format.manifest import Manifest
from tfexport.format.payloads import Tensors
from tfexport.format.versions import find_version
from tfexport.progress import step

if TYPE_CHECKING:
    from tfexport.client.runtime.session import ModelSession


class LocalTransport(Transport):
    """This runs an export's folder in this process, with no server."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._folder = find_version(path)
        self._timeout = timeout
        self.manifest = self.local_manifest = Manifest.read(self._folder)
        # The version's number, if the folder is named for one.
        self.number = int(self._folder.name) if self._folder.name.isdecimal() else None
        self._model: ModelSession | None = None
        self._lock = threading.Lock()

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        """Runs a signature. Its inputs and outputs are `[rows, ...]`."""
        if signature not in self.manifest.signatures:
            raise ServerError("FAILED_PRECONDITION", f"The signature {signature} is not found.")
        return self.model().call(signature, tensors, timeout=self._timeout)

    def model(self) -> "ModelSession":
        """Returns the model's session, and loads it on the first call."""
        with self._lock:
            if self._model is None:
                step(f"Loading {self._folder}")
                from tfexport.client.runtime.session import ModelSession

                self._model = ModelSession(self._folder)
            return self._model

    def signatures(self) -> list[str]:
        return self.manifest.signatures

    def close(self) -> None:
        self._model = None
