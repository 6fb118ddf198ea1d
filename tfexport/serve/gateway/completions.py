"""Answers `/v1/completions` and `/v1/chat/completions`, whole or as a stream of events."""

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
from tfexport.serve.gateway.admission import RequestWork
from tfexport.serve.gateway.choices import Choice
from tfexport.serve.gateway.errors import as_api_error
from tfexport.serve.gateway.middleware import RECORD

# `next` gives this for a choice that has finished.
_END = object()


async def complete(
    request: web.Request, work: RequestWork, choices: list[Choice], num_threads: int
) -> dict[str, Any] | web.StreamResponse:
    """Returns the whole reply, or a stream that has ended. Each thread runs one choice."""
    body, version = choices[0].body, choices[0].version
    if isinstance(body, bodies.ChatCompletion):
        id_prefix = "chatcmpl"
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
    else:
        id_prefix = "cmpl"
        kind = "text_completion"
    envelope = {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        **version.reply_fields,
    }
    steps = [choice.steps() for choice in choices]
    async with aclosing(_run_choices(work, steps, num_threads)) as entries:
        if body.stream:
            return await _stream(request, envelope, entries, choices)
        finished = [entry async for entry in entries]
    finished.sort(key=lambda entry: entry["index"])
    return envelope | {"choices": finished, "usage": _record_usage(choices)}


async def _run_choices(
    work: RequestWork, choices: Sequence[Iterator[Any]], num_threads: int
) -> AsyncGenerator[dict[str, Any], None]:
    """Advances each `Choice.steps` in threads, and yields their entries as they come."""
    waiting = deque(choices)
    running: dict[asyncio.Future[Any], Iterator[Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < num_threads:
                choice = waiting.popleft()
                running[work.run(next, choice, _END)] = choice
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
                # asyncio would log an exception that nobody has retrieved.
                step.exception()


async def _stream(
    request: web.Request,
    envelope: dict[str, Any],
    entries: AsyncGenerator[dict[str, Any], None],
    choices: list[Choice],
) -> web.StreamResponse:
    """Sends each entry as a server-sent event, with the fields of `envelope` around it."""
    # The headers wait for the first chunk, so that a refusal of it still gets its own HTTP status.
    first = await anext(entries)
    with_usage = choices[0].body.stream_options.include_usage
    if with_usage:
        envelope = envelope | {"usage": None}
    record = RECORD.get()
    headers = {
        "Content-Type": "text/event-stream",
        "Cache-Control": "no-cache",
        "X-Accel-Buffering": "no",
    }
    response = web.StreamResponse(headers=headers | record.headers)

    async def send(event: Any) -> None:
        text = event if isinstance(event, str) else json.dumps(event)
        await connections.write(request, response, f"data: {text}\n\n".encode())

    with suppress(ConnectionError):
        await send(envelope | {"choices": [first]})
        try:
            async for entry in entries:
                await send(envelope | {"choices": [entry]})
        except ConnectionError:
            raise
        except Exception as error:
            failure = as_api_error(error)
            record.status = failure.status
            await send(failure.body())
            return response
        usage = _record_usage(choices)
        if with_usage:
            await send(envelope | {"choices": [], "usage": usage})
        record.status = 200
        await send("[DONE]")
    return response


def _record_usage(choices: list[Choice]) -> dict[str, int]:
    """Returns the reply's `usage`, and notes it in the request's record."""
    # A prompt counts once, however many choices it has.
    first_of_each_prompt = choices[:: choices[0].body.n]
    prompt_tokens = sum(len(choice.prompt.ids) for choice in first_of_each_prompt)
    completion_tokens = sum(choice.num_completion_tokens for choice in choices)
    RECORD.get().tokens = {"prompt": prompt_tokens, "completion": completion_tokens}
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
