"""Reads bodies and writes replies, and drops the callers that do neither."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.settings import Settings
from tfexport.serve.gateway.threads import too_many_requests

# A caller has this long to begin its first request, to send a body, or to take a part of a reply.
PEER_SECONDS = 30
# A load balancer usually closes an idle connection after 60 s, and must be the one to do so.
_KEEP_ALIVE_SECONDS = 75
_PART_BYTES = 2**16


class Connections:
    def __init__(self, settings: Settings) -> None:
        self._most = settings.max_body_bytes
        # A body that is still on its way takes no slot, so its bytes are bounded here.
        self._room = settings.max_in_flight * settings.max_body_bytes
        # For each connection, when it is dropped unless a request is under way by then.
        self._deadlines: dict[Any, float] = {}

    async def drop_idle(self, server: web.Server) -> None:
        while True:
            await asyncio.sleep(PEER_SECONDS / 30)
            now = time.monotonic()
            self._deadlines = {
                one: self._deadlines.get(one, now + PEER_SECONDS) for one in server.connections
            }
            for connection, deadline in self._deadlines.items():
                if deadline < now and connection.transport:
                    connection.transport.abort()

    @contextmanager
    def in_use(self, request: web.Request) -> Iterator[None]:
        self._deadlines[request.protocol] = float("inf")
        try:
            yield
        finally:
            self._deadlines[request.protocol] = time.monotonic() + _KEEP_ALIVE_SECONDS

    async def read(self, request: web.Request) -> bytes:
        body = bytearray()
        too_large = ApiError(f"The body has more than {self._most} bytes. Send less.", status=413)
        if (request.content_length or 0) > self._most:
            raise too_large
        try:
            async with asyncio.timeout(PEER_SECONDS):
                async for part in request.content.iter_chunked(_PART_BYTES):
                    body += part
                    self._room -= len(part)
                    if len(body) > self._most:
                        raise too_large
                    if self._room < 0:
                        raise too_many_requests()
        except (TimeoutError, web.RequestPayloadError, ConnectionError):
            raise ApiError("The body did not arrive whole. Send it again.", status=408) from None
        finally:
            self._room += len(body)
        return bytes(body)


async def write(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """Raises `ConnectionError` if the caller has gone, or takes too long over a part."""
    await response.prepare(request)
    for start in range(0, len(data), _PART_BYTES):
        try:
            await asyncio.wait_for(response.write(data[start : start + _PART_BYTES]), PEER_SECONDS)
        except TimeoutError:
            # Closing would wait for the buffer to drain.
            if request.transport:
                request.transport.abort()
            raise ConnectionError("The caller does not read.") from None
