"""What every request passes: the key, the limits, the metrics, and errors in OpenAI's shape."""

import asyncio
import hmac
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tfexport.gateway.errors import ApiError, as_api_error

KEY_VARIABLE = "TFEXPORT_API_KEY"
# How long a caller may take to send a body, or to take a part of a stream.
PEER_SECONDS = 30


@dataclass(frozen=True)
class DoorLimits:
    max_body_bytes: int = 4 * 2**20
    # Each choice of a request counts as one.
    max_in_flight: int = 64
    api_key: str | None = None


class Door:
    def __init__(self, limits: DoorLimits) -> None:
        self.limits, self.registry, self._in_flight = limits, CollectorRegistry(), 0
        own: dict[str, Any] = {"namespace": "tfexport_gateway", "registry": self.registry}
        self._requests = Counter("requests", "Those that ended.", ["route", "status"], **own)
        buckets = [0.005 * 2**power for power in range(17)]
        self._seconds = Histogram(
            "request_seconds", "Their time.", ["route"], buckets=buckets, **own
        )
        self.tokens = Counter("tokens", "Those of usage.", ["model", "kind"], **own)
        Gauge("in_flight", "Requests under way.", **own).set_function(lambda: self._in_flight)

    @contextmanager
    def admitted(self, count: int = 1) -> Iterator[None]:
        if self._in_flight + count > self.limits.max_in_flight:
            message = "Too many requests are under way. Try again."
            raise ApiError(message, code="rate_limit_exceeded", status=429)
        self._in_flight += count
        try:
            yield
        finally:
            self._in_flight -= count

    @web.middleware
    async def guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        resource = request.match_info.route.resource
        # 499 is the usual number for a caller who hung up.
        route, status, start = resource.canonical if resource else "other", 499, time.monotonic()
        try:
            self._require_key(request)
            response = await handler(request)
            status = response.status
        except Exception as error:
            if isinstance(error, web.HTTPException):
                error = ApiError(
                    f"{request.method} {request.path}: {error.reason}.", status=error.status
                )
            status = (failure := as_api_error(error)).status
            headers = {"Retry-After": "1"} if status in (429, 503) else {}
            response = web.json_response(failure.body(), status=status, headers=headers)
        finally:
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.monotonic() - start)
        return response

    def _require_key(self, request: web.Request) -> None:
        if not self.limits.api_key or request.path == "/health":
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        keys = (
            key.encode(errors="surrogateescape") for key in (given.strip(), self.limits.api_key)
        )
        if not (hmac.compare_digest(*keys) and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, code="invalid_api_key", status=401)

    async def json(self, request: web.Request) -> Any:
        most = self.limits.max_body_bytes
        try:
            if (size := request.content_length or 0) > most:
                raise web.HTTPRequestEntityTooLarge(most, size)
            return json.loads(await asyncio.wait_for(request.read(), PEER_SECONDS))
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(f"The body has more than {most} bytes. Send less.", status=413) from None
        except (TimeoutError, web.RequestPayloadError, ConnectionError):
            raise ApiError("The body did not arrive whole. Send it again.", status=408) from None
        except (ValueError, RecursionError):
            raise ApiError("The body is not valid JSON. Correct it.") from None
