"""The routes, and what every POST goes through: a slot, its body, its model and its reply."""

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
from tfexport.serve.gateway.backend import Backend, Version
from tfexport.serve.gateway.choices import choices_of
from tfexport.serve.gateway.completions import complete
from tfexport.serve.gateway.connections import Connections
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.metrics import Recorder
from tfexport.serve.gateway.middleware import RECORD, Middleware
from tfexport.serve.gateway.rows import ReplyBudget
from tfexport.serve.gateway.settings import Settings
from tfexport.serve.gateway.threads import Slots, Work

Answer = Callable[[Version, Any, ReplyBudget], Any]

# Each is served with and without `/v1` before it.
_POSTS: dict[str, tuple[type[bodies.Body], Answer]] = {
    "/chat/completions": (bodies.ChatCompletion, choices_of),
    "/completions": (bodies.Completion, choices_of),
    "/embeddings": (bodies.Embeddings, retrieval.embeddings),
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
_WITH_VERSION = re.compile(
    r"(.+)(?::|/versions/|/labels/)([0-9]{1,18}|[A-Za-z_]\w{0,99})", re.ASCII
)
_REFRESH_SECONDS = 2


class Gateway:
    def __init__(self, backends: Sequence[Backend], settings: Settings) -> None:
        self._backends, self._settings = {x.name: x for x in backends}, settings
        self._slots, self.connections = Slots(settings.max_in_flight), Connections(settings)
        self.recorder = Recorder(lambda: self._slots.taken)

    def application(self) -> web.Application:
        middleware = Middleware(self._settings, self.connections, self.recorder)
        app = web.Application(middlewares=[middleware.handle])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self.recorder.metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        posts = {prefix + path: x for path, x in _POSTS.items() for prefix in ("", "/v1")}
        for path, (kind, answer) in (posts | {"/v2/rerank": _POSTS["/rerank"]}).items():
            app.router.add_post(path, partial(self._post, kind, answer))
        app.cleanup_ctx.append(self._watching)
        return app

    async def _watching(self, _: web.Application) -> AsyncIterator[None]:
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
        def card(x: Backend) -> dict[str, Any]:
            return {"id": x.name, "object": "model", "created": x.created, "owned_by": "tfexport"}

        if name := request.match_info.get("name"):
            return web.json_response(card(self._backend(name)[0]))
        cards = list(map(card, self._backends.values()))
        return web.json_response({"object": "list", "data": cards})

    def _backend(self, model: str | None) -> tuple[Backend, str | None]:
        """Returns the backend that `model` names, and the version or label after that name."""
        if model is None and len(self._backends) == 1:
            (model,) = self._backends
        choices = f"Choose {', '.join(self._backends)}."
        if model is None:
            raise ApiError(f"model is missing. {choices}", "model", "invalid_value")
        if model in self._backends:
            return self._backends[model], None
        if (found := _WITH_VERSION.fullmatch(model[:1000])) and found[1] in self._backends:
            return self._backends[found[1]], found[2]
        message = f"There is no model {model[:100]!r}. {choices}"
        raise ApiError(message, "model", "model_not_found", 404)

    async def _post(
        self, kind: type[bodies.Body], answer: Answer, request: web.Request
    ) -> web.StreamResponse:
        data, record = await self.connections.read(request), RECORD.get()
        with self._slots.admitted() as work:
            record.failed_rows = work.failed_rows
            body = await work.run(self._parsed, kind, data)
            backend, choice = self._backend(body.model)
            try:
                reply = await self._answer(request, work, answer, body, backend, choice)
            except ServerError as error:
                if error.code != "NOT_FOUND":
                    raise
                # The server has moved on to another version, and nothing has gone out yet.
                await work.run(backend.refresh)
                reply = await self._answer(request, work, answer, body, backend, choice)
            if isinstance(reply, web.StreamResponse):
                return reply
            # The slot also bounds how many replies are held for slow readers.
            text = await work.run(json.dumps, reply)
            response = web.StreamResponse(headers=record.headers)
            response.content_type, response.content_length = "application/json", len(text)
            with suppress(ConnectionError):
                await connections.write(request, response, text.encode())
                record.status = 200
            return response

    def _parsed(self, kind: type[bodies.Body], data: bytes) -> bodies.Body:
        try:
            given = json.loads(data)
        except (ValueError, RecursionError):
            raise ApiError("The body is not valid JSON. Correct it.") from None
        body = kind.model_validate(given)
        if isinstance(body, bodies.Truncating) and "truncate" not in body.model_fields_set:
            body.truncate = self._settings.truncate
        return body

    async def _answer(
        self,
        request: web.Request,
        work: Work,
        answer: Answer,
        body: bodies.Body,
        backend: Backend,
        choice: str | None,
    ) -> Any:
        record = RECORD.get()
        version = await work.run(backend.version, choice) if choice else backend.default
        record.model, record.version = version.name, version.number
        try:
            reply = await work.run(
                answer, version, body, ReplyBudget(self._settings.max_reply_bytes)
            )
        except ApiError as error:
            if error.code == "context_length_exceeded":
                record.failed_rows[error.code] += 1
            raise
        if isinstance(body, bodies.Generating):
            return await complete(request, work, reply, self._slots.threads_for(work, len(reply)))
        if not isinstance(reply, dict):
            return reply
        if "usage" in reply:
            record.tokens = {"prompt": reply["usage"]["total_tokens"]}
        return reply | version.names
