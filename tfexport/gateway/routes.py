"""The routes. Work runs in threads a step at a time, and no step follows a hang-up."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tfexport.errors import ServerError
from tfexport.gateway import bodies, retrieval
from tfexport.gateway.backend import Backend, Version
from tfexport.gateway.choices import Choice, choices_of, prompts_in
from tfexport.gateway.door import PEER_SECONDS, Door, DoorLimits
from tfexport.gateway.errors import ApiError, as_api_error

_END = object()
_REFRESH_SECONDS = 2


class Gateway:
    def __init__(self, backends: Sequence[Backend], limits: DoorLimits) -> None:
        self._backends, self._door = {x.name: x for x in backends}, Door(limits)
        # A step that outlives its request holds a thread until it ends.
        self._threads = ThreadPoolExecutor(2 * limits.max_in_flight)

    def application(self) -> web.Application:
        size = self._door.limits.max_body_bytes
        app = web.Application(middlewares=[self._door.guard], client_max_size=size + 1)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        for path, kind, answer in (
            ("/v1/chat/completions", bodies.ChatCompletion, self._generate),
            ("/v1/completions", bodies.Completion, self._generate),
            ("/v1/embeddings", bodies.Embeddings, partial(self._retrieve, retrieval.embeddings)),
            *(
                (f"/v{n}/rerank", bodies.Rerank, partial(self._retrieve, retrieval.rerank))
                for n in "12"
            ),
        ):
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

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._door.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, request: web.Request) -> web.Response:
        def card(x: Backend) -> dict[str, Any]:
            return {"id": x.name, "object": "model", "created": x.created, "owned_by": "tfexport"}

        if name := request.match_info.get("name"):
            return web.json_response(card(self._backend(name)))
        return web.json_response(
            {"object": "list", "data": list(map(card, self._backends.values()))}
        )

    def _backend(self, name: str) -> Backend:
        if name not in self._backends:
            message = f"There is no model {name[:100]!r}. Choose {', '.join(self._backends)}."
            raise ApiError(message, "model", "model_not_found", 404)
        return self._backends[name]

    async def _post(self, kind: Any, answer: Any, request: web.Request) -> web.StreamResponse:
        with self._door.admitted():
            body = kind.model_validate(await self._door.json(request))
            version = (backend := self._backend(body.model)).version
            try:
                return await answer(request, version, body)
            except ServerError as error:
                if error.code != "NOT_FOUND":
                    raise
            # The server has moved on to another version, and nothing has gone out yet.
            await self._in_thread(backend.refresh)
            return await answer(request, backend.version, body)

    def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _results(self, works: Sequence[Iterator[Any]]) -> Any:
        """What the works give besides None, as it comes. They run side by side."""
        running = {self._in_thread(next, work, _END): work for work in works}
        try:
            while running:
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for step in done:
                    work = running.pop(step)
                    if (result := step.result()) is not _END:
                        running[self._in_thread(next, work, _END)] = work
                        if result is not None:
                            yield result
        finally:
            for step in running:
                if not step.cancel():
                    step.exception()

    async def _retrieve(
        self, steps: Any, _: web.Request, version: Version, body: Any
    ) -> web.Response:
        work, reply = steps(version, body), None
        while reply is None:
            reply = await self._in_thread(next, work)
        self._door.tokens.labels(version.name, "prompt").inc(reply["usage"]["total_tokens"])
        return web.json_response(reply)

    async def _generate(
        self, request: web.Request, version: Version, body: Any
    ) -> web.StreamResponse:
        most = min(self._door.limits.max_in_flight, bodies.MOST_CHOICES)
        if (count := len(prompts_in(body)) * body.n) > most:
            raise ApiError(f"A request may have {most} choices, for all its prompts together.", "n")
        is_chat = isinstance(body, bodies.ChatCompletion)
        head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": version.name,
        }
        with self._door.admitted(count - 1):
            choices = await self._in_thread(choices_of, version, body)
            async with aclosing(self._results([choice.steps() for choice in choices])) as entries:
                if body.stream:
                    return await self._stream(request, head, entries, choices)
                found = sorted([entry async for entry in entries], key=lambda x: x["index"])
        return web.json_response(head | {"choices": found, "usage": self._usage(choices)})

    async def _stream(
        self, request: web.Request, head: dict[str, Any], entries: Any, choices: list[Choice]
    ) -> web.StreamResponse:
        # What is refused in the first stretch still gets its own status.
        first, with_usage = await anext(entries), choices[0].body.stream_options.include_usage
        head = head | ({"usage": None} if with_usage else {})
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers | {"X-Accel-Buffering": "no"})

        async def send(*events: Any) -> None:
            data = "".join(
                f"data: {x if isinstance(x, str) else json.dumps(x)}\n\n" for x in events
            )
            await asyncio.wait_for(response.write(data.encode()), PEER_SECONDS)

        with suppress(ConnectionError, TimeoutError):
            await response.prepare(request)
            try:
                await send(head | {"choices": [first]})
                async for entry in entries:
                    await send(head | {"choices": [entry]})
            except (ConnectionError, TimeoutError):
                raise
            except Exception as error:
                await send(as_api_error(error).body())
                return response
            usage = head | {"choices": [], "usage": self._usage(choices)}
            await send(*[usage] * with_usage, "[DONE]")
        return response

    def _usage(self, choices: list[Choice]) -> dict[str, int]:
        """A prompt counts once, however many choices it has."""
        counts = {
            "prompt": sum(len(choice.prompt.ids) for choice in choices[:: choices[0].body.n]),
            "completion": sum(choice.tokens for choice in choices),
        }
        for kind, count in counts.items():
            self._door.tokens.labels(choices[0].version.name, kind).inc(count)
        return {f"{kind}_tokens": n for kind, n in counts.items()} | {
            "total_tokens": sum(counts.values())
        }
