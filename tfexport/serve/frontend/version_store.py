"""Keeps the right versions of one model loaded. One thread refreshes; any number may read."""

import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorflow_serving.apis import get_model_status_pb2

from tfexport.client.runtime.session import ModelSession
from tfexport.errors import ServerError, TfexportError
from tfexport.format.versions import versions
from tfexport.ops.buffers import return_freed_memory
from tfexport.progress import log
from tfexport.serve.frontend.upstream import UpstreamModel

Status = get_model_status_pb2.ModelVersionStatus
Model = ModelSession | UpstreamModel

# A stream or a job names its version in each request. So a version that has been replaced stays
# loaded for those until none has named it for this long. At most two stay.
LINGER_SECONDS, _MOST_LINGERING = 60, 2


class Store:
    def __init__(self, config: Any, load: Callable[[Path], Model]) -> None:
        """`config` is TF-Serving's `ModelConfig`."""
        self.name, self._load_folder = config.name, load
        self._base, self._policy = Path(config.base_path), config.model_version_policy
        self._labels = dict(config.version_labels)
        # Replaced whole and never changed, so readers need no lock.
        self.loaded: dict[int, Model] = {}
        # Those that have been replaced, and that only a request for their number gets.
        self._lingering: dict[int, Model] = {}
        self._last_named: dict[int, float] = {}
        # Those that were let go, and that a request in flight may still hold.
        self._ending: list[weakref.ref[Model]] = []
        self._statuses: dict[int, Any] = {}
        # What each failed folder looked like, to try again once a copy into it has finished.
        self._failed: dict[int, object] = {}

    def refresh(self) -> None:
        found = versions(self._base)
        wanted = sorted(found, reverse=True)
        if self._policy.HasField("specific"):
            wanted = [number for number in wanted if number in self._policy.specific.versions]
        most = self._policy.latest.num_versions or 1
        if self._policy.HasField("specific") or self._policy.HasField("all"):
            most = len(wanted)
        # A broken version gives its place to the next older one.
        good: list[int] = []
        before = self.loaded.keys()
        for number in wanted:
            if number in self._lingering:
                self.loaded = self.loaded | {number: self._lingering[number]}
            if number not in self.loaded and self._failed.get(number) != _listing(found[number]):
                self._load(number, found[number])
            good += [number] * (number in self.loaded)
            if len(good) == most:
                break
        if good and good[0] != wanted[0] and good[0] not in before:
            log.warning(
                "%s is served from version %d, its last good one. Retire the broken one with "
                "`tfexport versions`, or export again.",
                self.name,
                good[0],
            )

        # Old versions serve until one that is wanted does.
        if good or not wanted:
            self._keep_only(good)
        # A model's graph is full of cycles, and outlives the model until they are collected.
        if any(model() is None for model in self._ending):
            self._ending = [model for model in self._ending if model() is not None]
            return_freed_memory()

    def _keep_only(self, numbers: list[int]) -> None:
        held, since = self._lingering | self.loaded, time.monotonic() - LINGER_SECONDS
        named = {n: self._last_named.get(n, since) for n in held.keys() - numbers}
        in_use = sorted((n for n in named if named[n] > since), key=named.__getitem__)
        self._lingering = {number: held[number] for number in in_use[-_MOST_LINGERING:]}
        self.loaded = {number: held[number] for number in numbers}
        if ended := named.keys() - self._lingering:
            self._statuses = self._statuses | {n: _status(n, "END") for n in ended}
            self._ending += (weakref.ref(held[number]) for number in ended)

    def _load(self, number: int, folder: Path) -> None:
        self._statuses = self._statuses | {number: _status(number, "LOADING")}
        listing = _listing(folder)
        try:
            model = self._load_folder(folder)
        except TfexportError as error:
            self._failed[number] = listing
            status = _status(number, "END", error_code="UNKNOWN", error_message=str(error))
            log.warning("Version %d of %s is not served. %s", number, self.name, error)
        else:
            self.loaded = self.loaded | {number: model}
            status = _status(number, "AVAILABLE")
            log.info("Version %d of %s is available", number, self.name)
        self._statuses = self._statuses | {number: status}

    def find_for_request(self, spec: Any) -> tuple[int, Model]:
        """Does what `find` does, and notes that a version which is named is still in use."""
        number, model = self.find(spec)
        if spec.HasField("version"):
            self._last_named[number] = time.monotonic()
        return number, model

    def find(self, spec: Any) -> tuple[int, Model]:
        """The version that a `ModelSpec` names. It stays usable for as long as it is held."""
        if not spec.name:
            raise ServerError("INVALID_ARGUMENT", "ModelSpec has no name specified.")
        loaded = self.loaded if spec.name == self.name else {}
        number = spec.version.value if spec.HasField("version") else None
        if number is not None and spec.name == self.name:
            loaded = self._lingering | loaded
        if spec.HasField("version_label"):
            if spec.name != self.name or spec.version_label not in self._labels:
                message = f"Unrecognized servable version label: {spec.version_label}"
                raise ServerError("INVALID_ARGUMENT", message)
            number = self._labels[spec.version_label]
        asked = f"Latest({spec.name})" if number is None else f"Specific({spec.name}, {number})"
        number = max(loaded, default=-1) if number is None else number
        if number not in loaded:
            raise ServerError("NOT_FOUND", f"Servable not found for request: {asked}")
        return number, loaded[number]

    def status(self, spec: Any) -> Any:
        statuses = self._statuses if spec.name == self.name else {}
        numbers, missing = sorted(statuses, reverse=True), "any versions"
        if spec.HasField("version"):
            numbers = [number for number in numbers if number == spec.version.value]
            missing = f"version {spec.version.value}"
        if not numbers:
            raise ServerError("NOT_FOUND", f"Could not find {missing} of model {spec.name}")
        found = [statuses[number] for number in numbers]
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=found)


def _status(number: int, state: str, **error: str) -> Any:
    return Status(version=number, state=state, status=error)


def _listing(folder: Path) -> object:
    try:
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}
    except OSError:
        return {}
