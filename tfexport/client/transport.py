"""Transports carry tensors to a model. They are thread-safe, and raise `ServerError`."""

import copy
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from tfexport.client.address import Address
from tfexport.errors import InputError, ServerError
from tfexport.format.manifest import Manifest
from tfexport.format.payloads import Tensors

Result = TypeVar("Result")

_ADVICE = {
    "UNAVAILABLE": "Check that the server runs there, and that the scheme fits the port.",
    "NOT_FOUND": "Check the model's name and version.",
    "DEADLINE_EXCEEDED": "Raise the timeout, or send less at once.",
}
_BUSY = "The model's queue is full. Send fewer requests at once, or add servers."
# These are the words of an export's queue, of `serve`, of gRPC's thread pool, and our own.
_SIGNS_OF_BUSY = ("batch scheduling queue", "server is busy", "Threadpool Exhausted", _BUSY)
# The pause before a retry doubles from the first to the longest, and then gets random jitter.
_FIRST_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 2
_MAX_DOUBLINGS = 5
_MAX_JITTER = 1.5
_MIN_TIMEOUT_SECONDS = 0.001


@dataclass(frozen=True)
class Tls:
    """These are the PEM files of a TLS connection. The client's two are for mutual TLS."""

    ca_cert: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None

    def __post_init__(self) -> None:
        if (self.client_cert is None) != (self.client_key is None):
            raise InputError("Give client_cert and client_key together.")
        for path in (self.ca_cert, self.client_cert, self.client_key):
            if path and not path.is_file():
                raise InputError(f"There is no file {path}. Give the path of a PEM file.")


class Transport(ABC):
    """This carries a request's tensors to a model, and brings back the reply's."""

    # The manifest, where the export is a folder on this machine and need not be asked for it.
    local_manifest: Manifest | None = None

    @abstractmethod
    def call(self, signature: str, tensors: Tensors) -> Tensors:
        """Sends one batch to a signature. Its inputs and outputs are `[rows, ...]`."""

    @abstractmethod
    def signatures(self) -> list[str]: ...

    @abstractmethod
    def close(self) -> None: ...

    def pinned(self, version: int | None) -> tuple["Transport", int | None]:
        """Returns a transport that stays on one version, and that version's number.

        With None, it is the version that answers now. A folder has only one, and gives no number.
        """
        return self, None


class RemoteTransport(Transport):
    """This is what gRPC and REST share: versions, deadlines and retries."""

    def __init__(self, address: Address, timeout: float, retries: int) -> None:
        self._address, self._timeout, self._retries = address, timeout, retries

    @abstractmethod
    def _metadata(self) -> tuple[list[str], int]:
        """Returns the names of the signatures, and the version that has them."""

    def signatures(self) -> list[str]:
        return sorted(name for name in self._metadata()[0] if not name.startswith("__"))

    def pinned(self, version: int | None) -> tuple[Transport, int | None]:
        clone = copy.copy(self)
        version = self._metadata()[1] if version is None else version
        clone._address = replace(self._address, version=version, label=None)
        return clone, version

    def version_of(self, version: int | None = None, label: str | None = None) -> int:
        """Returns the number of the version that the server has under this number or label."""
        clone = copy.copy(self)
        clone._address = replace(self._address, version=version, label=label)
        return clone._metadata()[1]

    def _with_retries(self, send: Callable[[float], Result]) -> Result:
        """Calls `send` with the seconds that are left, and again after a transient error.

        No signature has side effects, so a repeat is always safe.
        """
        deadline = time.monotonic() + self._timeout
        failures = 0
        while True:
            try:
                return send(max(deadline - time.monotonic(), _MIN_TIMEOUT_SECONDS))
            except ServerError as error:
                backoff = _FIRST_PAUSE_SECONDS * 2 ** min(failures, _MAX_DOUBLINGS)
                pause = min(backoff, _MAX_PAUSE_SECONDS) * random.uniform(1, _MAX_JITTER)
                failures += 1
                in_time = time.monotonic() + pause < deadline
                # A full queue is waited for as a slow reply would be.
                may_retry = failures <= self._retries or (is_busy(error) and self._retries)
                if not (may_retry and in_time and _is_transient(error)):
                    detail = f"{error.message.rstrip('. ')}. {_ADVICE.get(error.code, '')}".strip()
                    detail = _BUSY if is_busy(error) else detail
                    message = f"{self._address.text} gave {error.code}: {detail}"
                    raise ServerError(error.code, message) from error.__cause__
            time.sleep(pause)


def is_busy(error: ServerError) -> bool:
    """Tells whether the server is there, and refused only because it is full."""
    return any(sign in error.message for sign in _SIGNS_OF_BUSY)


def _is_transient(error: ServerError) -> bool:
    too_large = "larger than" in error.message
    return error.code == "UNAVAILABLE" or (error.code == "RESOURCE_EXHAUSTED" and not too_large)
