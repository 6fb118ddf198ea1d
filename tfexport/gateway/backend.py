"""A target behind the gateway, and the version of it that new requests get."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tfexport.client.address import certificate_for, is_address, parse_address
from tfexport.client.api import Client
from tfexport.client.chat import ChatPrompter
from tfexport.client.in_process import LocalTransport
from tfexport.client.streaming import Streamer
from tfexport.errors import ServerError, TfexportError
from tfexport.gateway.errors import ApiError
from tfexport.progress import log

_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Version:
    name: str
    client: Client
    manifest: dict[str, Any]

    @cached_property
    def streamer(self) -> Streamer:
        self.require("generate_ids", "generate text")
        return Streamer(self.client._sender, self.manifest)

    @cached_property
    def prompter(self) -> ChatPrompter:
        if not (self.manifest["chat"] and self.manifest["model"]):
            fix = " Use /v1/completions." * bool(self.manifest["model"])
            raise ApiError(f"{self.name} has no chat template, or no model.{fix}", "model")
        return ChatPrompter(self.client._sender, self.manifest["chat"])

    def require(self, signature: str, purpose: str, param: str = "model") -> None:
        if signature not in self.manifest["signatures"]:
            message = f"{self.name} cannot {purpose}: its export has no signature {signature}."
            raise ApiError(message, param, "unsupported_parameter")


class Backend:
    """A server may start after the gateway, and may move on to new versions."""

    def __init__(self, target: str, name: str | None, ca_cert: Path | None) -> None:
        ca_cert = certificate_for(target, ca_cert)
        # Callers retry by themselves, and must not be kept waiting for a server that is full.
        self._client = Client(target, timeout=_TIMEOUT_SECONDS, retries=0, ca_cert=ca_cert)
        self._watcher = self._client
        if is_address(target):
            self.name = name or parse_address(target).name
            self._watcher = Client(target, timeout=10, retries=0, ca_cert=ca_cert)
        else:
            self.name = name or self._client.info()["name"]
        if isinstance(transport := self._client._transport, LocalTransport):
            transport.model().warm_up()
        self.created, self.is_ready, self._has_warned = int(time.time()), False, False
        self._version: Version | None = None

    def refresh(self) -> None:
        try:
            number = self._watcher._pinned().version
            # A server that was away may be back with another export under the same number.
            if not (self.is_ready and self._version and self._version.client.version == number):
                client = self._client._pinned(number)
                self._version = Version(self.name, client, client.info())
            self.is_ready, self._has_warned = True, False
        except TfexportError as error:
            # A server that is only busy goes on answering.
            if not (isinstance(error, ServerError) and error.code == "RESOURCE_EXHAUSTED"):
                self.is_ready = False
            if not self._has_warned:
                log.warning("%s", error)
            self._has_warned = True

    @property
    def version(self) -> Version:
        if self._version is None:
            raise ApiError(f"{self.name} is not ready. Try again.", code="unavailable", status=503)
        return self._version
