"""Opens a target of the gateway, and the versions of it that requests may name."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Never

from tfexport.client.address import certificate_for, is_address, parse_address
from tfexport.client.api import Client
from tfexport.client.chat import ChatPrompter
from tfexport.client.in_process import LocalTransport
from tfexport.client.model import PinnedModel, open_model
from tfexport.client.streaming import Streamer
from tfexport.client.transport import RemoteTransport, Tls, is_busy
from tfexport.errors import ServerError, TfexportError
from tfexport.format.manifest import Manifest
from tfexport.format.manifest_sections import (
    ClassifierInfo,
    EncoderInfo,
    LanguageModelInfo,
    PredictorInfo,
)
from tfexport.progress import log
from tfexport.serve.gateway.admission import WorkTransport
from tfexport.serve.gateway.errors import ApiError

_TIMEOUT_SECONDS = 300
# This is the timeout for asking a server which versions it has.
_STATUS_TIMEOUT_SECONDS = 10
_MAX_OPEN_VERSIONS = 16
# A server gives its newest version to a caller who names none, and that may be a canary.
_DEFAULT_LABEL = "stable"
# A refusal points the caller to the route that serves the model's task.
_ROUTES = {
    "generate": "/v1/completions",
    "encode": "/v1/embeddings",
    "encode_sparse": "/embed_sparse",
    "classify": "/classify",
    "rerank": "/v1/rerank",
    "tag": "/entities",
    "answer": "/answer",
    "fill_mask": "/fill_mask",
    "predict": "/predict",
}


@dataclass(frozen=True)
class ModelVersion:
    """This is one version of a model, under the `name` that callers know it by."""

    name: str
    number: int | None
    model: PinnedModel

    @cached_property
    def client(self) -> Client[Never]:
        return Client(self.model)

    @property
    def manifest(self) -> Manifest:
        return self.model.manifest()

    # A route reads each of the next four sections only after it has required a task that has it.

    @property
    def language_model(self) -> LanguageModelInfo:
        assert self.manifest.model
        return self.manifest.model

    @property
    def encoder(self) -> EncoderInfo:
        assert self.manifest.encoder
        return self.manifest.encoder

    @property
    def classifier(self) -> ClassifierInfo:
        assert self.manifest.classifier
        return self.manifest.classifier

    @property
    def predictor(self) -> PredictorInfo:
        assert self.manifest.predictor
        return self.manifest.predictor

    @cached_property
    def tasks(self) -> list[str]:
        """Returns the keys of `_ROUTES` that the model was made for, its main one first."""
        manifest = self.manifest
        if manifest.classifier and manifest.task in ("classify", "predict"):
            has_one_label = len(manifest.classifier.labels) == 1
            is_reranker = has_one_label and "classify_pair" in manifest.signatures
            tasks = ["rerank", "classify"] if is_reranker else ["classify"]
            if manifest.predictor:
                tasks.append("predict")
            return tasks
        if manifest.task == "embed" and (encoder := manifest.encoder):
            # sentence-transformers, too, gives the mean of an encoder that never had a head.
            is_bare = not (manifest.left_out or encoder.is_decoder)
            return ["encode"] if is_bare or encoder.sentence_pooling else []
        return [manifest.task] if manifest.task in _ROUTES else []

    @property
    def reply_fields(self) -> dict[str, Any]:
        """Returns the fields of a reply that say which model and version answered."""
        return {"model": self.name, "model_version": self.number}

    @property
    def route(self) -> str:
        """Returns the route that serves the model's main task."""
        return _ROUTES[self.tasks[0]] if self.tasks else "/tokenize"

    @cached_property
    def streamer(self) -> Streamer:
        self.require_task("generate", "generate text")
        if "complete_ids" not in self.manifest.signatures:
            self.require_signature("generate_ids", "generate text")
        return self.model.streamer

    @cached_property
    def prompter(self) -> ChatPrompter:
        if not self.manifest.chat:
            raise ApiError(f"{self.name} has no chat template. Use {self.route}.", "model")
        return self.model.prompter

    def require_task(self, task: str, purpose: str) -> None:
        """Raises unless the model was made for `task`. `purpose` is a verb, such as "embed"."""
        if task not in self.tasks:
            message = f"{self.name} was not made to {purpose}. Use {self.route}."
            raise ApiError(message, "model", "unsupported_model")

    def require_signature(self, signature: str, purpose: str, param: str = "model") -> None:
        """Raises unless the export has `signature`, which the request's field `param` needs."""
        if signature not in self.manifest.signatures:
            message = f"{self.name} cannot {purpose}: its export has no signature {signature}."
            raise ApiError(message, param, "unsupported_parameter")


class Backend:
    """Follows one target, which is a local export or a model on a server.

    A server may start after the gateway, and may move on to new versions.
    """

    def __init__(self, target: str, name: str | None, ca_cert: Path | None) -> None:
        ca_cert = certificate_for(target, ca_cert)
        # Callers retry by themselves, and must not be kept waiting for a server that is full.
        self._model = open_model(target, _TIMEOUT_SECONDS, retries=0, tls=Tls(ca_cert))
        # `_status_transport` asks a server about its versions. A local export has none.
        self._status_transport: RemoteTransport | None = None
        # `_pin` holds the version and the label that the target names, if it names either.
        self._pin: tuple[int | None, str | None]
        if is_address(target):
            address = parse_address(target)
            self.name = name or address.name
            self._pin = (address.version, address.label)
            watcher = open_model(
                target, _STATUS_TIMEOUT_SECONDS, retries=0, tls=Tls(ca_cert)
            ).transport
            assert isinstance(watcher, RemoteTransport)
            self._status_transport = watcher
        else:
            transport = self._model.transport
            assert isinstance(transport, LocalTransport)
            self.name = name or transport.manifest.name
            self._pin = (transport.number, None)
            transport.model().warm_up()
        self.created = int(time.time())
        self.is_ready = False
        self._has_warned = False
        self._default: ModelVersion | None = None
        self._default_label: str | None = None
        self._open_cached = lru_cache(maxsize=_MAX_OPEN_VERSIONS)(self._open_version)

    @property
    def _is_pinned(self) -> bool:
        return self._pin != (None, None)

    def refresh(self) -> None:
        """Finds the default version anew, and updates `is_ready`. An outage is logged only once."""
        try:
            if not self.is_ready:
                # A server that was away may be back with another export under the same number.
                self._open_cached.cache_clear()
            self._default = self._open_cached(self._default_number())
            self.is_ready = True
            self._has_warned = False
        except TfexportError as error:
            # A server that is only busy goes on answering.
            if not (isinstance(error, ServerError) and _is_overloaded(error)):
                self.is_ready = False
            if not self._has_warned:
                log.warning("%s", error)
            self._has_warned = True

    def _default_number(self) -> int | None:
        """Returns the pinned version, or else the one labelled "stable", or else the newest."""
        pinned_number, pinned_label = self._pin
        if not self._status_transport:
            return pinned_number
        if self._is_pinned:
            return self._status_transport.version_of(pinned_number, pinned_label)
        if not (self.is_ready and self._default_label):
            newest = self._status_transport.version_of()
            # The server counts each question about a label that it lacks as an error.
            if self.is_ready and newest == self.default.number:
                return newest
        self._default_label = None
        with suppress(_NoSuchVersionError):
            number = self._number_of(_DEFAULT_LABEL)
            self._default_label = _DEFAULT_LABEL
            return number
        return self._status_transport.version_of()

    def _number_of(self, version_or_label: str) -> int:
        assert self._status_transport
        try:
            if version_or_label.isdecimal():
                return self._status_transport.version_of(version=int(version_or_label))
            return self._status_transport.version_of(label=version_or_label)
        except ServerError as error:
            # A label that the server knows is NOT_FOUND while its version is still loading.
            code_if_unknown = "NOT_FOUND" if version_or_label.isdecimal() else "INVALID_ARGUMENT"
            if error.code == code_if_unknown:
                raise _NoSuchVersionError(self.name, version_or_label) from None
            raise

    def _open_version(self, number: int | None) -> ModelVersion:
        model = self._model.pinned(number)
        # This refuses an export that has no manifest.
        model.manifest()
        return ModelVersion(
            self.name, number, replace(model, transport=WorkTransport(model.transport))
        )

    @property
    def default(self) -> ModelVersion:
        """Returns the version that answers a request which names none."""
        if self._default is None:
            raise ApiError(f"{self.name} is not ready. Try again.", code="unavailable", status=503)
        return self._default

    def version(self, version_or_label: str | None) -> ModelVersion:
        """Returns the version that has this number or label. It may have to ask the server."""
        default = self.default
        _, pinned_label = self._pin
        if version_or_label in (None, str(default.number), pinned_label):
            return default
        assert version_or_label
        # Whoever pinned the target did not offer its other versions.
        if not self._status_transport or self._is_pinned:
            raise _NoSuchVersionError(self.name, version_or_label)
        return self._open_cached(self._number_of(version_or_label))


class _NoSuchVersionError(ApiError):
    def __init__(self, name: str, version_or_label: str) -> None:
        message = (
            f"{name} has no version or label {version_or_label!r}. "
            "Leave it out for the default one."
        )
        super().__init__(message, "model", "model_not_found", 404)


def _is_overloaded(error: ServerError) -> bool:
    return is_busy(error) or error.code == "RESOURCE_EXHAUSTED"
