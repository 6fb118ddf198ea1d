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
# loaded for those until none has named it for this long.
KEEP_REPLACED_SECONDS = 60
# At most this many replaced versions stay loaded.
_MAX_REPLACED = 2


class VersionStore:
    """Loads and unloads the versions of one model, as its TF-Serving version policy says."""

    def __init__(self, config: Any, load: Callable[[Path], Model]) -> None:
        """Takes TF-Serving's `ModelConfig`, and a function that loads a version's folder."""
        self.name = config.name
        self._load_folder = load
        self._base = Path(config.base_path)
        self._policy = config.model_version_policy
        self._labels = dict(config.version_labels)
        # This dict is replaced whole and never changed, so readers need no lock.
        self.loaded: dict[int, Model] = {}
        # These versions have been replaced, and only a request for their number gets them.
        self._replaced: dict[int, Model] = {}
        # This holds when a request last named each version by its number.
        self._last_requested: dict[int, float] = {}
        # These models were let go, but a request in flight may still hold them.
        self._unloading: list[weakref.ref[Model]] = []
        self._statuses: dict[int, Any] = {}
        # A folder that failed to load is tried again once it has changed, as when a copy finishes.
        self._failed_listings: dict[int, object] = {}

    def refresh(self) -> None:
        """Loads the versions that the policy wants now, and lets go of the others."""
        folders = versions(self._base)
        wanted = sorted(folders, reverse=True)
        if self._policy.HasField("specific"):
            wanted = [number for number in wanted if number in self._policy.specific.versions]
        max_loaded = self._policy.latest.num_versions or 1
        if self._policy.HasField("specific") or self._policy.HasField("all"):
            max_loaded = len(wanted)
        # A broken version gives its place to the next older one.
        serving: list[int] = []
        previously_loaded = self.loaded.keys()
        for number in wanted:
            if number in self._replaced:
                self.loaded = self.loaded | {number: self._replaced[number]}
            folder = folders[number]
            if number not in self.loaded and self._failed_listings.get(number) != _listing(folder):
                self._load(number, folder)
            if number in self.loaded:
                serving.append(number)
            if len(serving) == max_loaded:
                break
        if serving and serving[0] != wanted[0] and serving[0] not in previously_loaded:
            log.warning(
                "%s is served from version %d, its last good one. Retire the broken one with "
                "`tfexport versions`, or export again.",
                self.name,
                serving[0],
            )

        # Old versions serve until one that is wanted does.
        if serving or not wanted:
            self._keep_only(serving)
        # A model's graph is full of cycles, and outlives the model until they are collected.
        if any(model() is None for model in self._unloading):
            self._unloading = [model for model in self._unloading if model() is not None]
            return_freed_memory()

    def _keep_only(self, numbers: list[int]) -> None:
        """Serves just `numbers`, but keeps the replaced versions that requests still name."""
        models = self._replaced | self.loaded
        cutoff = time.monotonic() - KEEP_REPLACED_SECONDS
        unwanted = models.keys() - numbers
        in_use = [
            number for number in unwanted if self._last_requested.get(number, cutoff) > cutoff
        ]
        in_use.sort(key=lambda number: self._last_requested[number])
        self._replaced = {number: models[number] for number in in_use[-_MAX_REPLACED:]}
        self.loaded = {number: models[number] for number in numbers}
        if ended := unwanted - self._replaced.keys():
            self._statuses = self._statuses | {number: _status(number, "END") for number in ended}
            self._unloading += (weakref.ref(models[number]) for number in ended)

    def _load(self, number: int, folder: Path) -> None:
        self._statuses = self._statuses | {number: _status(number, "LOADING")}
        listing = _listing(folder)
        try:
            model = self._load_folder(folder)
        except TfexportError as error:
            self._failed_listings[number] = listing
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
            self._last_requested[number] = time.monotonic()
        return number, model

    def find(self, spec: Any) -> tuple[int, Model]:
        """Returns the number and the model that a `ModelSpec` names.

        The model stays usable for as long as it is held. The errors are TF-Serving's.
        """
        if not spec.name:
            raise ServerError("INVALID_ARGUMENT", "ModelSpec has no name specified.")
        loaded = self.loaded if spec.name == self.name else {}
        number = spec.version.value if spec.HasField("version") else None
        if number is not None and spec.name == self.name:
            loaded = self._replaced | loaded
        if spec.HasField("version_label"):
            if spec.name != self.name or spec.version_label not in self._labels:
                message = f"Unrecognized servable version label: {spec.version_label}"
                raise ServerError("INVALID_ARGUMENT", message)
            number = self._labels[spec.version_label]
        servable = f"Latest({spec.name})" if number is None else f"Specific({spec.name}, {number})"
        number = max(loaded, default=-1) if number is None else number
        if number not in loaded:
            raise ServerError("NOT_FOUND", f"Servable not found for request: {servable}")
        return number, loaded[number]

    def status(self, spec: Any) -> Any:
        """Returns the `GetModelStatusResponse` for a `ModelSpec`."""
        statuses = self._statuses if spec.name == self.name else {}
        numbers = sorted(statuses, reverse=True)
        missing = "any versions"
        if spec.HasField("version"):
            numbers = [number for number in numbers if number == spec.version.value]
            missing = f"version {spec.version.value}"
        if not numbers:
            raise ServerError("NOT_FOUND", f"Could not find {missing} of model {spec.name}")
        version_statuses = [statuses[number] for number in numbers]
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=version_statuses)


def _status(number: int, state: str, **error: str) -> Any:
    return Status(version=number, state=state, status=error)


def _listing(folder: Path) -> object:
    """Returns a value that changes whenever a file in `folder` does."""
    try:
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}
    except OSError:
        return {}
