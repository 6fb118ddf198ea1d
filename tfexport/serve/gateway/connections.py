"""Reads bodies and writes replies, and drops the callers that do neither."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from tfexport.serve.gateway.admission import too_many_requests
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.settings import Settings

# A caller has this long to begin its first request, to send a body, or to read a block of a reply.
PEER_SECONDS = 30
# A load balancer usually closes an idle connection after 60 s, and must be the one to do so.
_KEEP_ALIVE_SECONDS = 75
# Bodies are read, and replies are written, in blocks of this size.
_BLOCK_BYTES = 2**16
_IDLE_CHECKS_PER_TIMEOUT = 30


class Connections:
    """Bounds the time and the memory that slow or idle callers can take."""

    def __init__(self, settings: Settings) -> None:
        self._max_body_bytes = settings.max_body_bytes
        # A body that is still on its way takes no slot, so its bytes are bounded here.
        self._free_buffer_bytes = settings.max_in_flight * settings.max_body_bytes
        # Each connection is dropped at its deadline, unless a request is under way by then.
        self._deadlines: dict[web.RequestHandler, float] = {}

    async def drop_idle(self, server: web.Server) -> None:
        """Aborts each connection that has passed its deadline, until it is cancelled."""
        while True:
            await asyncio.sleep(PEER_SECONDS / _IDLE_CHECKS_PER_TIMEOUT)
            now = time.monotonic()
            self._deadlines = {
                connection: self._deadlines.get(connection, now + PEER_SECONDS)
                for connection in server.connections
            }
            for connection, deadline in self._deadlines.items():
                if deadline < now and connection.transport:
                    connection.transport.abort()

    @contextmanager
    def in_use(self, request: web.Request) -> Iterator[None]:
        """Keeps the request's connection from being dropped as idle."""
        self._deadlines[request.protocol] = float("inf")
        try:
            yield
        finally:
            self._deadlines[request.protocol] = time.monotonic() + _KEEP_ALIVE_SECONDS

    async def read(self, request: web.Request) -> bytes:
        """Returns the request's body, or raises if it is too large or too slow to arrive."""
        body = bytearray()
        too_large = ApiError(
            f"The body has more than {self._max_body_bytes} bytes. Send less.", status=413
        )
        if (request.content_length or 0) > self._max_body_bytes:
            raise too_large
        try:
            async with asyncio.timeout(PEER_SECONDS):
                async for block in request.content.iter_chunked(_BLOCK_BYTES):
                    body += block
                    self._free_buffer_bytes -= len(block)
                    if len(body) > self._max_body_bytes:
                        raise too_large
                    if self._free_buffer_bytes < 0:
                        raise too_many_requests()
        except (TimeoutError, web.RequestPayloadError, ConnectionError):
            raise ApiError("The body did not arrive whole. Send it again.", status=408) from None
        finally:
            self._free_buffer_bytes += len(body)
        return bytes(body)


async def write(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    """Writes `data`, or raises `ConnectionError` if the caller has gone or reads too slowly."""
    await response.prepare(request)
    for start in range(0, len(data), _BLOCK_BYTES):
        try:
            await asyncio.wait_for(response.write(data[start : start + _BLOCK_BYTES]), PEER_SECONDS)
        except TimeoutError:
            # Closing would wait for the buffer to drain.
            if request.transport:
                request.transport.abort()
            raise ConnectionError("The caller does not read.") from None
