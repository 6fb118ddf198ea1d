"""Declares the routes, and takes each POST through a slot, its body, its model and its reply."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from tfexport.errors import ServerError
from tfexport.serve.gateway import bodies, connections, heads, retrieval, tokens
from tfexport.serve.gateway.admission import RequestSlots, RequestWork
from tfexport.serve.gateway.backend import Backend, ModelVersion
from tfexport.serve.gateway.choices import make_choices
from tfexport.serve.gateway.completions import complete
from tfexport.serve.gateway.connections import Connections
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.metrics import RequestRecorder
from tfexport.serve.gateway.middleware import RECORD, Middleware
from tfexport.serve.gateway.rows import ReplyBudget
from tfexport.serve.gateway.settings import Settings

# A handler runs in a thread. It takes its route's kind of body, and returns the reply's JSON. The
# two routes that generate return their choices instead, which `complete` then runs.
Handler = Callable[[ModelVersion, Any, ReplyBudget], Any]

# Each is served with and without `/v1` before it.
_POST_ROUTES: dict[str, tuple[type[bodies.Body], Handler]] = {
    "/chat/completions": (bodies.ChatCompletion, make_choices),
    "/completions": (bodies.Completion, make_choices),
    "/embeddings": (bodies.Embeddings, retrieval.embeddings),
    "/embed_sparse": (bodies.EmbedSparse, retrieval.embed_sparse),
    "/zero_shot": (bodies.ZeroShot, heads.zero_shot),
    "/rerank": (bodies.Rerank, retrieval.rerank),
    "/classify": (bodies.Classify, heads.classify),
    "/predict": (bodies.Predict, heads.predict),
    "/entities": (bodies.Entities, heads.entities),
    "/answer": (bodies.Answer, heads.answer),
    "/fill_mask": (bodies.FillMask, heads.fill_mask),
    "/tokenize": (bodies.Tokenize, tokens.tokenize),
    "/detokenize": (bodies.Detokenize, tokens.detokenize),
    "/align": (bodies.Align, tokens.align),
}
# A request's `model` may be NAME:VERSION, NAME:LABEL, NAME/versions/VERSION or NAME/labels/LABEL.
_MODEL_WITH_VERSION = re.compile(
    r"(.+)(?::|/versions/|/labels/)([0-9]{1,18}|[A-Za-z_]\w{0,99})", re.ASCII
)
# Only this much of a request's `model` is matched against that pattern.
_MAX_MODEL_CHARACTERS = 1000
_REFRESH_SECONDS = 2


class Gateway:
    """Routes each request to the backend that it names."""

    def __init__(self, backends: Sequence[Backend], settings: Settings) -> None:
        self._backends = {backend.name: backend for backend in backends}
        self._settings = settings
        self._slots = RequestSlots(settings.max_in_flight)
        self.connections = Connections(settings)
        self.recorder = RequestRecorder(lambda: self._slots.in_flight)

    def application(self) -> web.Application:
        middleware = Middleware(self._settings, self.connections, self.recorder)
        app = web.Application(middlewares=[middleware.handle])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self.recorder.metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        for path, (body_class, handler) in _POST_ROUTES.items():
            for prefix in ("", "/v1"):
                app.router.add_post(prefix + path, partial(self._post, body_class, handler))
        app.router.add_post("/v2/rerank", partial(self._post, *_POST_ROUTES["/rerank"]))
        app.cleanup_ctx.append(self._watch_backends)
        return app

    async def _watch_backends(self, _: web.Application) -> AsyncIterator[None]:
        """Refreshes each backend before the application starts, and then for as long as it runs."""

        async def watch(backend: Backend) -> None:
            while True:
                await asyncio.sleep(_REFRESH_SECONDS)
                await asyncio.to_thread(backend.refresh)

        await asyncio.gather(*(asyncio.to_thread(x.refresh) for x in self._backends.values()))
        tasks = [asyncio.create_task(watch(backend)) for backend in self._backends.values()]
        yield
        for task in tasks:
            task.cancel()

    async def _health(self, _: web.Request) -> web.Response:
        is_ready = all(backend.is_ready for backend in self._backends.values())
        return web.json_response({"ready": is_ready}, status=200 if is_ready else 503)

    async def _models(self, request: web.Request) -> web.Response:
        def card(backend: Backend) -> dict[str, Any]:
            return {
                "id": backend.name,
                "object": "model",
                "created": backend.created,
                "owned_by": "tfexport",
            }

        if name := request.match_info.get("name"):
            backend, _ = self._find_backend(name)
            return web.json_response(card(backend))
        cards = list(map(card, self._backends.values()))
        return web.json_response({"object": "list", "data": cards})

    def _find_backend(self, model: str | None) -> tuple[Backend, str | None]:
        """Returns the backend that `model` names, and the version or label after that name."""
        if model is None and len(self._backends) == 1:
            (model,) = self._backends
        fix = f"Choose {', '.join(self._backends)}."
        if model is None:
            raise ApiError(f"model is missing. {fix}", "model", "invalid_value")
        if model in self._backends:
            return self._backends[model], None
        if match := _MODEL_WITH_VERSION.fullmatch(model[:_MAX_MODEL_CHARACTERS]):
            name, version_or_label = match.groups()
            if name in self._backends:
                return self._backends[name], version_or_label
        message = f"There is no model {model[:100]!r}. {fix}"
        raise ApiError(message, "model", "model_not_found", 404)

    async def _post(
        self, body_class: type[bodies.Body], handler: Handler, request: web.Request
    ) -> web.StreamResponse:
        data = await self.connections.read(request)
        record = RECORD.get()
        with self._slots.admitted() as work:
            record.failed_rows = work.failed_rows
            body = await work.run(self._parse_body, body_class, data)
            backend, version_or_label = self._find_backend(body.model)
            try:
                reply = await self._answer(request, work, handler, body, backend, version_or_label)
            except ServerError as error:
                if error.code != "NOT_FOUND":
                    raise
                # The server has moved on to another version, and nothing has gone out yet.
                await work.run(backend.refresh)
                reply = await self._answer(request, work, handler, body, backend, version_or_label)
            if isinstance(reply, web.StreamResponse):
                return reply
            # The slot also bounds how many replies are held for slow readers.
            text = await work.run(json.dumps, reply)
            response = web.StreamResponse(headers=record.headers)
            response.content_type = "application/json"
            response.content_length = len(text)
            with suppress(ConnectionError):
                await connections.write(request, response, text.encode())
                record.status = 200
            return response

    def _parse_body(self, body_class: type[bodies.Body], data: bytes) -> bodies.Body:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            raise ApiError("The body is not valid JSON. Correct it.") from None
        body = body_class.model_validate(fields)
        if isinstance(body, bodies.TruncatingBody) and "truncate" not in body.model_fields_set:
            body.truncate = self._settings.truncate
        return body

    async def _answer(
        self,
        request: web.Request,
        work: RequestWork,
        handler: Handler,
        body: bodies.Body,
        backend: Backend,
        version_or_label: str | None,
    ) -> Any:
        """Returns the reply's JSON, or a stream that has already been sent."""
        record = RECORD.get()
        if version_or_label:
            version = await work.run(backend.version, version_or_label)
        else:
            version = backend.default
        record.model, record.version = version.name, version.number
        budget = ReplyBudget(self._settings.max_reply_bytes)
        try:
            reply = await work.run(handler, version, body, budget)
        except ApiError as error:
            if error.code == "context_length_exceeded":
                record.failed_rows[error.code] += 1
            raise
        if isinstance(body, bodies.GenerationBody):
            choices = reply
            num_threads = self._slots.threads_for(work, len(choices))
            return await complete(request, work, choices, num_threads)
        if not isinstance(reply, dict):
            return reply
        if "usage" in reply:
            record.tokens = {"prompt": reply["usage"]["total_tokens"]}
        return reply | version.reply_fields
