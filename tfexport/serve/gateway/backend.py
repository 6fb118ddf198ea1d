"""A target behind the gateway, and the versions of it that requests may name."""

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
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.threads import WorkTransport

_TIMEOUT_SECONDS = 300
# A server gives its newest version to a caller who names none, and that may be a canary.
_DEFAULT_LABEL = "stable"
_ROUTES = {
    "generate": "/v1/completions",
    "encode": "/v1/embeddings",
    "classify": "/classify",
    "rerank": "/v1/rerank",
    "tag": "/entities",
    "answer": "/answer",
    "fill_mask": "/fill_mask",
    "predict": "/predict",
}


@dataclass(frozen=True)
class Version:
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

    # A route reads one of these four only once it has required the task that has it.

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
        """These are the keys of `_ROUTES` that the model was made for, its main one first."""
        manifest = self.manifest
        if manifest.classifier and manifest.task in ("classify", "predict"):
            scores_pairs = len(manifest.classifier.labels) == 1
            own = ["rerank"] if scores_pairs and "classify_pair" in manifest.signatures else []
            return [*own, "classify", *(["predict"] if manifest.predictor else [])]
        if manifest.task == "embed" and (encoder := manifest.encoder):
            # sentence-transformers, too, gives the mean of an encoder that never had a head.
            is_bare = not (manifest.left_out or encoder.is_decoder)
            return ["encode"] if is_bare or encoder.sentence_pooling else []
        return [manifest.task] if manifest.task in _ROUTES else []

    @property
    def names(self) -> dict[str, Any]:
        """These fields of a reply say who answered."""
        return {"model": self.name, "model_version": self.number}

    @property
    def route(self) -> str:
        return _ROUTES[self.tasks[0]] if self.tasks else "/tokenize"

    @cached_property
    def streamer(self) -> Streamer:
        self.require_task("generate", "generate text")
        self.require("generate_ids", "generate text")
        return self.model.streamer

    @cached_property
    def prompter(self) -> ChatPrompter:
        if not self.manifest.chat:
            raise ApiError(f"{self.name} has no chat template. Use {self.route}.", "model")
        return self.model.prompter

    def require_task(self, task: str, purpose: str) -> None:
        if task not in self.tasks:
            message = f"{self.name} was not made to {purpose}. Use {self.route}."
            raise ApiError(message, "model", "unsupported_model")

    def require(self, signature: str, purpose: str, param: str = "model") -> None:
        if signature not in self.manifest.signatures:
            message = f"{self.name} cannot {purpose}: its export has no signature {signature}."
            raise ApiError(message, param, "unsupported_parameter")


class Backend:
    """A server may start after the gateway, and may move on to new versions."""

    def __init__(self, target: str, name: str | None, ca_cert: Path | None) -> None:
        ca_cert = certificate_for(target, ca_cert)
        # Callers retry by themselves, and must not be kept waiting for a server that is full.
        self._model = open_model(target, _TIMEOUT_SECONDS, retries=0, tls=Tls(ca_cert))
        self._watcher: RemoteTransport | None = None
        if is_address(target):
            address = parse_address(target)
            self.name, self._pin = name or address.name, (address.version, address.label)
            watcher = open_model(target, timeout=10, retries=0, tls=Tls(ca_cert)).transport
            assert isinstance(watcher, RemoteTransport)
            self._watcher = watcher
        else:
            transport = self._model.transport
            assert isinstance(transport, LocalTransport)
            self.name, self._pin = name or transport.manifest.name, (transport.number, None)
            transport.model().warm_up()
        self.created, self.is_ready, self._has_warned = int(time.time()), False, False
        self._default: Version | None = None
        self._default_label: str | None = None
        self._open = lru_cache(maxsize=16)(self._open_version)

    def refresh(self) -> None:
        try:
            if not self.is_ready:
                # A server that was away may be back with another export under the same number.
                self._open.cache_clear()
            self._default = self._open(self._default_number())
            self.is_ready, self._has_warned = True, False
        except TfexportError as error:
            # A server that is only busy goes on answering.
            if not (isinstance(error, ServerError) and _is_full(error)):
                self.is_ready = False
            if not self._has_warned:
                log.warning("%s", error)
            self._has_warned = True

    def _default_number(self) -> int | None:
        if not self._watcher:
            return self._pin[0]
        if self._pin != (None, None):
            return self._watcher.version_of(*self._pin)
        if not (self.is_ready and self._default_label):
            newest = self._watcher.version_of()
            # The server counts each question about a label that it lacks as an error.
            if self.is_ready and newest == self.default.number:
                return newest
        self._default_label = None
        with suppress(_NoSuchVersion):
            number = self._number_of(_DEFAULT_LABEL)
            self._default_label = _DEFAULT_LABEL
            return number
        return self._watcher.version_of()

    def _number_of(self, choice: str) -> int:
        assert self._watcher
        try:
            if choice.isdecimal():
                return self._watcher.version_of(version=int(choice))
            return self._watcher.version_of(label=choice)
        except ServerError as error:
            # A label that the server knows is NOT_FOUND while its version is still loading.
            if error.code == ("NOT_FOUND" if choice.isdecimal() else "INVALID_ARGUMENT"):
                raise _NoSuchVersion(self.name, choice) from None
            raise

    def _open_version(self, number: int | None) -> Version:
        model = self._model.pinned(number)
        # This refuses an export that has no manifest.
        model.manifest()
        return Version(self.name, number, replace(model, transport=WorkTransport(model.transport)))

    @property
    def default(self) -> Version:
        if self._default is None:
            raise ApiError(f"{self.name} is not ready. Try again.", code="unavailable", status=503)
        return self._default

    def version(self, choice: str | None) -> Version:
        """Returns the version that has this number or label. It may have to ask the server."""
        default = self.default
        if choice in (None, str(default.number), self._pin[1]):
            return default
        assert choice
        # Whoever pinned the target did not offer its other versions.
        if not self._watcher or self._pin != (None, None):
            raise _NoSuchVersion(self.name, choice)
        return self._open(self._number_of(choice))


class _NoSuchVersion(ApiError):
    def __init__(self, name: str, choice: str) -> None:
        message = f"{name} has no version or label {choice!r}. Leave it out for the default one."
        super().__init__(message, "model", "model_not_found", 404)


def _is_full(error: ServerError) -> bool:
    return is_busy(error) or error.code == "RESOURCE_EXHAUSTED"
