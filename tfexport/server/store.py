"""Keeps the right versions of one model loaded. One thread refreshes; any number may read."""

import gc
from pathlib import Path
from typing import Any

from tensorflow_serving.apis import get_model_status_pb2

from tfexport.contract.versions import versions
from tfexport.errors import ServerError, TfexportError
from tfexport.progress import log
from tfexport.runtime.session import ModelSession
from tfexport.server.engines import FALLING_BACK

Status = get_model_status_pb2.ModelVersionStatus


class Store:
    def __init__(self, config: Any, session_config: Any) -> None:
        """`config` is TF-Serving's `ModelConfig`."""
        self.name, self._session_config = config.name, session_config
        self._base, self._policy = Path(config.base_path), config.model_version_policy
        self._labels = dict(config.version_labels)
        # Replaced whole and never changed, so readers need no lock.
        self.loaded: dict[int, ModelSession] = {}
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
            if number not in self.loaded and self._failed.get(number) != _listing(found[number]):
                self._load(number, found[number])
            good += [number] * (number in self.loaded)
            if len(good) == most:
                break
        if good and good[0] != wanted[0] and good[0] not in before:
            log.warning(FALLING_BACK, self.name, good[0])

        # Old versions serve until one that is wanted does.
        retiring = self.loaded.keys() - good
        if retiring and (good or not wanted):
            self.loaded = {n: model for n, model in self.loaded.items() if n not in retiring}
            self._statuses = self._statuses | {n: _status(n, "END") for n in retiring}
            gc.collect()

    def _load(self, number: int, folder: Path) -> None:
        self._statuses = self._statuses | {number: _status(number, "LOADING")}
        listing = _listing(folder)
        try:
            model = ModelSession(folder, self._session_config)
            model.warm_up()
        except TfexportError as error:
            self._failed[number] = listing
            status = _status(number, "END", error_code="UNKNOWN", error_message=str(error))
            log.warning("Version %d of %s is not served. %s", number, self.name, error)
        else:
            self.loaded = self.loaded | {number: model}
            status = _status(number, "AVAILABLE")
            log.info("Version %d of %s is available", number, self.name)
        self._statuses = self._statuses | {number: status}

    def find(self, spec: Any) -> tuple[int, ModelSession]:
        """The version that a `ModelSpec` names. It stays usable for as long as it is held."""
        if not spec.name:
            raise ServerError("INVALID_ARGUMENT", "ModelSpec has no name specified.")
        loaded = self.loaded if spec.name == self.name else {}
        number = spec.version.value if spec.HasField("version") else None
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
