"""Records each request of the gateway in Prometheus's metrics and in the access log."""

import json
import os
import queue
import re
import sys
import threading
import time
import uuid
from collections import Counter as Tally
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_UNLOGGED_ROUTES = ("/health", "/metrics")
# The access log drops lines while this many wait to be written.
_MAX_QUEUED_LINES = 10_000
# These go from 5 ms to about five minutes.
_SECONDS_BUCKETS = [0.005 * 2**power for power in range(17)]


@dataclass
class RequestRecord:
    """Collects the facts of one request as it goes on. It holds none of the caller's text."""

    id: str
    route: str
    # 499 is the usual number for a caller who hung up.
    status: int = 499
    model: str | None = None
    version: int | None = None
    # This counts tokens by their kind, which is "prompt" or "completion".
    tokens: dict[str, int] = field(default_factory=dict)
    # This counts rows by the code of their error.
    failed_rows: Tally[str] = field(default_factory=Tally)
    start: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, request: web.Request) -> "RequestRecord":
        """Starts a record, under the caller's `X-Request-Id` if that is safe to log."""
        request_id = request.headers.get("X-Request-Id", "")
        if not _VALID_REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex
        resource = request.match_info.route.resource
        return cls(request_id, resource.canonical if resource else "other")

    @property
    def headers(self) -> dict[str, str]:
        """Returns the headers that the reply carries."""
        headers = {"X-Request-Id": self.id}
        if self.version is not None:
            headers["X-Model-Version"] = str(self.version)
        return headers


class RequestRecorder:
    """Counts and logs each request that has ended, and serves `/metrics`."""

    def __init__(self, in_flight: Callable[[], float]) -> None:
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "tfexport_gateway", "registry": self._registry}
        timed: dict[str, Any] = common | {"buckets": _SECONDS_BUCKETS}
        self._requests = Counter("requests", "Requests that ended.", ["route", "status"], **common)
        self._seconds = Histogram("request_seconds", "The time of requests.", ["route"], **timed)
        model_labels = ["model", "version"]
        self._by_model = Counter(
            "model_requests", "Requests by model.", [*model_labels, "status"], **common
        )
        self._model_seconds = Histogram(
            "model_seconds", "The time by model.", model_labels, **timed
        )
        self._failed = Counter(
            "failed_rows", "Rows with an error.", [*model_labels, "code"], **common
        )
        self._tokens = Counter("tokens", "The tokens of usage.", ["model", "kind"], **common)
        Gauge("in_flight", "Requests whose work has not ended.", **common).set_function(in_flight)
        # A reader of the log that stalls must not stall the gateway.
        self._lines = queue.Queue[str](_MAX_QUEUED_LINES)
        threading.Thread(target=self._write_lines, daemon=True).start()

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def add(self, request: web.Request, record: RequestRecord) -> None:
        seconds = time.monotonic() - record.start
        self._requests.labels(record.route, record.status).inc()
        self._seconds.labels(record.route).observe(seconds)
        if record.model:
            model_labels = record.model, record.version
            self._by_model.labels(*model_labels, record.status).inc()
            self._model_seconds.labels(*model_labels).observe(seconds)
            # This is a copy, since the request's threads may still be adding to the counts.
            for code, rows in dict(record.failed_rows).items():
                self._failed.labels(*model_labels, code).inc(rows)
            for kind, tokens in record.tokens.items():
                self._tokens.labels(record.model, kind).inc(tokens)
        if record.route not in _UNLOGGED_ROUTES:
            line = {
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "request_id": record.id,
                "client": request.remote,
                "method": request.method,
                "route": record.route,
                "status": record.status,
                "model": record.model,
                "version": record.version,
                "seconds": round(seconds, 3),
                **{f"{kind}_tokens": tokens for kind, tokens in record.tokens.items()},
            }
            with suppress(queue.Full):
                self._lines.put_nowait(json.dumps(line) + "\n")

    def _write_lines(self) -> None:
        # A stalled write to `sys.stderr` itself would hold its lock, and so block every warning.
        with suppress(OSError), os.fdopen(os.dup(sys.stderr.fileno()), "wb", 0) as file:
            while True:
                file.write(self._lines.get().encode())
