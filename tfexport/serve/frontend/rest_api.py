"""Serves TF-Serving's REST API for `serve`."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from tensorflow_serving.apis import model_pb2

from tfexport.client.address import foreign_header
from tfexport.errors import ServerError
from tfexport.serve.frontend.json_tensors import invalid, parse_body, read_inputs, write_outputs
from tfexport.serve.frontend.service import MAX_REQUEST_BYTES, Service

METRICS_PATH = "/monitoring/prometheus/metrics"

# The groups are the model's name, its version, its label, and the action, which may be empty.
_ROUTE = re.compile(
    r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?(:predict|/metadata|)"
)
_HTTP_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "NOT_FOUND": 404,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class _Handlers:
    """Answers the status, metadata, predict and metrics routes."""

    def __init__(self, service: Service, timeout: float) -> None:
        self._service = service
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(service.max_in_flight)

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._service.metrics)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def models(self, request: web.Request) -> web.Response:
        try:
            return await self._route(request)
        except ServerError as error:
            return web.json_response(
                {"error": error.message}, status=_HTTP_STATUS.get(error.code, 500)
            )
        except web.HTTPRequestEntityTooLarge:
            message = f"The request is larger than {MAX_REQUEST_BYTES} bytes. Send smaller batches."
            return web.json_response({"error": message}, status=413)

    async def _route(self, request: web.Request) -> web.Response:
        match = None if request.query_string else _ROUTE.fullmatch(request.path)
        if not match or request.method != ("POST" if match[4] == ":predict" else "GET"):
            raise invalid(f"Malformed request: {request.method} {request.raw_path}")
        name, version, label, action = match.groups()
        spec = model_pb2.ModelSpec(name=name, version_label=label)
        if version:
            spec.version.value = int(version)
        if action == "/metadata":
            reply = _as_dict(self._service.metadata(spec))
            del reply["metadata"]["signature_def"]["@type"]
            return web.json_response(reply)
        if not action:
            return web.json_response(_as_dict(self._service.store(spec).status(spec)))

        if (size := request.content_length or 0) > MAX_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, size)
        with self._service.admitted(spec, "REST"):
            try:
                body = await asyncio.wait_for(request.read(), self._timeout)
            except (TimeoutError, web.RequestPayloadError) as error:
                raise invalid(
                    "The body did not arrive whole, or its encoding is broken."
                ) from error
            loop = asyncio.get_running_loop()
            reply_json = await loop.run_in_executor(self._threads, self._predict, spec, body)
            return web.json_response(body=reply_json)

    def _predict(self, spec: Any, body: bytes) -> bytes:
        _, model = self._service.store(spec).find_for_request(spec)
        request = parse_body(body)
        name = request.get("signature_name") or "serving_default"
        if name not in model.signatures:
            raise invalid(f'Serving signature name: "{name}" not found in signature def')
        tensors = read_inputs(request, model.signatures[name].inputs)
        outputs = model.call(name, tensors, timeout=self._timeout)
        return write_outputs(outputs, as_rows="instances" in request)


def _as_dict(message: Any) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


@web.middleware
async def _refuse_other_hosts(request: web.Request, handler: Any) -> web.StreamResponse:
    if header := foreign_header(request.headers):
        message = f"This server is on loopback, and the request's {header} names another machine."
        return web.json_response({"error": message}, status=403)
    return await handler(request)


def application(service: Service, timeout: float, is_loopback: bool) -> web.Application:
    """Returns the REST application. On loopback, it refuses requests that name another host."""
    handlers = _Handlers(service, timeout)
    middlewares = [_refuse_other_hosts] if is_loopback else []
    app = web.Application(middlewares=middlewares, client_max_size=MAX_REQUEST_BYTES)
    app.router.add_get(METRICS_PATH, handlers.metrics)
    app.router.add_route("*", "/v1/{rest:.*}", handlers.models)
    return app
