"""Checks the origin and the API key of every request, and records how it ended."""

import hmac
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from aiohttp import web

from tfexport.client.address import foreign_header, is_loopback
from tfexport.serve.gateway.connections import Connections
from tfexport.serve.gateway.errors import ApiError, as_api_error
from tfexport.serve.gateway.metrics import RequestRecord, RequestRecorder
from tfexport.serve.gateway.settings import Settings

# This is the record of the request that the running task answers.
RECORD: ContextVar[RequestRecord] = ContextVar("record")


class Middleware:
    """Wraps every route, and turns whatever it raises into one of OpenAI's error replies."""

    def __init__(
        self, settings: Settings, connections: Connections, recorder: RequestRecorder
    ) -> None:
        self._settings = settings
        self._connections = connections
        self._recorder = recorder

    @web.middleware
    async def handle(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        record = RequestRecord.of(request)
        RECORD.set(record)
        try:
            with self._connections.in_use(request):
                self._require_own_origin(request)
                self._require_key(request)
                response = await handler(request)
            # A stream that broke off has said so in its record.
            if not response.prepared:
                record.status = response.status
        except Exception as error:
            if isinstance(error, web.HTTPException):
                message = f"{request.method} {request.path}: {error.reason}."
                error = ApiError(message, status=error.status)
            failure = as_api_error(error)
            record.status = failure.status
            headers = {"Retry-After": "1"} if record.status in (429, 503) else {}
            response = web.json_response(failure.body(), status=record.status, headers=headers)
        finally:
            self._recorder.add(request, record)
        if not response.prepared:
            response.headers.update(record.headers)
        return response

    def _require_own_origin(self, request: web.Request) -> None:
        header = foreign_header(request.headers, self._settings.allowed_hosts)
        if header and is_loopback(self._settings.host):
            message = (
                f"This gateway is on loopback, and the request's {header} names another machine. "
                "To let that name through, start it with --allowed-host."
            )
            raise ApiError(message, code="foreign_origin", status=403)

    def _require_key(self, request: web.Request) -> None:
        if not self._settings.api_key or request.path == "/health":
            return
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        sent_key = credentials.strip().encode(errors="surrogateescape")
        expected_key = self._settings.api_key.encode(errors="surrogateescape")
        if not (hmac.compare_digest(sent_key, expected_key) and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, code="invalid_api_key", status=401)
