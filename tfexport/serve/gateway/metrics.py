"""What the gateway records of each request: Prometheus's metrics, and the access log."""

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

_CALLERS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_UNLOGGED = ("/health", "/metrics")
_WAITING_LINES = 10_000


@dataclass
class Record:
    """This is filled in as a request goes on. It holds none of the caller's text."""

    id: str
    route: str
    # 499 is the usual number for a caller who hung up.
    status: int = 499
    model: str | None = None
    version: int | None = None
    tokens: dict[str, int] = field(default_factory=dict)
    failed_rows: Tally[str] = field(default_factory=Tally)
    start: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, request: web.Request) -> "Record":
        given, resource = request.headers.get("X-Request-Id", ""), request.match_info.route.resource
        id_ = given if _CALLERS_ID.fullmatch(given) else uuid.uuid4().hex
        return cls(id_, resource.canonical if resource else "other")

    @property
    def headers(self) -> dict[str, str]:
        version = {} if self.version is None else {"X-Model-Version": str(self.version)}
        return {"X-Request-Id": self.id} | version


class Recorder:
    def __init__(self, in_flight: Callable[[], float]) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "tfexport_gateway", "registry": self._registry}
        timed: dict[str, Any] = own | {"buckets": [0.005 * 2**power for power in range(17)]}
        self._requests = Counter("requests", "Requests that ended.", ["route", "status"], **own)
        self._seconds = Histogram("request_seconds", "The time of requests.", ["route"], **timed)
        model = ["model", "version"]
        self._by_model = Counter("model_requests", "Requests by model.", [*model, "status"], **own)
        self._model_seconds = Histogram("model_seconds", "The time by model.", model, **timed)
        self._failed = Counter("failed_rows", "Rows with an error.", [*model, "code"], **own)
        self._tokens = Counter("tokens", "The tokens of usage.", ["model", "kind"], **own)
        Gauge("in_flight", "Requests whose work has not ended.", **own).set_function(in_flight)
        # A reader of the log that stalls must not stall the gateway.
        self._lines = queue.Queue[str](_WAITING_LINES)
        threading.Thread(target=self._write_lines, daemon=True).start()

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def add(self, request: web.Request, record: Record) -> None:
        seconds = time.monotonic() - record.start
        self._requests.labels(record.route, record.status).inc()
        self._seconds.labels(record.route).observe(seconds)
        if record.model:
            model = record.model, record.version
            self._by_model.labels(*model, record.status).inc()
            self._model_seconds.labels(*model).observe(seconds)
            for code, rows in dict(record.failed_rows).items():
                self._failed.labels(*model, code).inc(rows)
            for kind, tokens in record.tokens.items():
                self._tokens.labels(record.model, kind).inc(tokens)
        if record.route not in _UNLOGGED:
            line = {
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "request_id": record.id,
                "client": request.remote,
                "method": request.method,
                **{name: getattr(record, name) for name in ("route", "status", "model", "version")},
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
