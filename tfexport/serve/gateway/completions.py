"""`/v1/completions` and `/v1/chat/completions`, whole or as a stream of events."""

import asyncio
import json
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web

from tfexport.serve.gateway import bodies, connections
from tfexport.serve.gateway.choices import Choice
from tfexport.serve.gateway.errors import as_api_error
from tfexport.serve.gateway.middleware import RECORD
from tfexport.serve.gateway.threads import Work

_END = object()


async def complete(
    request: web.Request, work: Work, choices: list[Choice], threads: int
) -> dict[str, Any] | web.StreamResponse:
    """Returns the whole reply, or a stream that has ended. It runs `threads` choices at once."""
    body, version = choices[0].body, choices[0].version
    kind, prefix = "text_completion", "cmpl"
    if isinstance(body, bodies.ChatCompletion):
        kind, prefix = "chat.completion.chunk" if body.stream else "chat.completion", "chatcmpl"
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    head |= version.names
    async with aclosing(_entries(work, [choice.steps() for choice in choices], threads)) as entries:
        if body.stream:
            return await _stream(request, head, entries, choices)
        found = sorted([entry async for entry in entries], key=lambda x: x["index"])
    return head | {"choices": found, "usage": _usage(choices)}


async def _entries(
    work: Work, choices: Sequence[Iterator[Any]], threads: int
) -> AsyncGenerator[dict[str, Any], None]:
    """Yields what the choices give besides None, as it comes."""
    waiting, running = deque(choices), dict[asyncio.Future[Any], Iterator[Any]]()
    try:
        while waiting or running:
            while waiting and len(running) < threads:
                running[work.run(next, waiting[0], _END)] = waiting[0]
                waiting.popleft()
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for step in done:
                choice = running.pop(step)
                if (result := step.result()) is not _END:
                    # It goes on before a new one starts, since the server still has its cache.
                    running[work.run(next, choice, _END)] = choice
                    if result is not None:
                        yield result
    finally:
        for step in running:
            if not step.cancel():
                step.exception()


async def _stream(
    request: web.Request,
    head: dict[str, Any],
    entries: AsyncGenerator[dict[str, Any], None],
    choices: list[Choice],
) -> web.StreamResponse:
    # What is refused in the first stretch still gets its own status.
    first, with_usage = await anext(entries), choices[0].body.stream_options.include_usage
    head, record = head | ({"usage": None} if with_usage else {}), RECORD.get()
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers | {"X-Accel-Buffering": "no"} | record.headers)

    async def send(event: Any) -> None:
        text = event if isinstance(event, str) else json.dumps(event)
        await connections.write(request, response, f"data: {text}\n\n".encode())

    with suppress(ConnectionError):
        await send(head | {"choices": [first]})
        try:
            async for entry in entries:
                await send(head | {"choices": [entry]})
        except ConnectionError:
            raise
        except Exception as error:
            record.status = (failure := as_api_error(error)).status
            await send(failure.body())
            return response
        usage = _usage(choices)
        if with_usage:
            await send(head | {"choices": [], "usage": usage})
        record.status = 200
        await send("[DONE]")
    return response


def _usage(choices: list[Choice]) -> dict[str, int]:
    """A prompt counts once, however many choices it has."""
    counts = RECORD.get().tokens = {
        "prompt": sum(len(choice.prompt.ids) for choice in choices[:: choices[0].body.n]),
        "completion": sum(choice.tokens for choice in choices),
    }
    return {f"{kind}_tokens": n for kind, n in counts.items()} | {
        "total_tokens": sum(counts.values())
    }
