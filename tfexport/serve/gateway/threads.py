"""Requests work in threads. That holds their slots, and stops when the caller has gone."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tfexport.client.transport import Transport, is_busy
from tfexport.errors import ServerError
from tfexport.format.signatures import Tensors
from tfexport.serve.gateway.errors import ApiError

Result = TypeVar("Result")

# One request runs at most this many of its choices at once.
_MOST_THREADS = 16
_PATIENCE_SECONDS, _RETRY_SECONDS = 300, 0.2
# `Client` sends rows with these errors again, in smaller batches.
_SPLIT_CODES = ("request_too_large", "output_too_large")
_UNQUEUED = ("info", "tokenize", "tokenize_plain", "detokenize", "offsets", "pieces")


class Work:
    """This is all that one request does outside the event loop."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool, self.pending = pool, set[Future[Any]]()
        self.has_ended = threading.Event()
        # Once the model has taken a part of the request, the rest waits for a full queue.
        self.has_begun = False
        self.spare_threads = 0
        # This counts rows by the code of their error.
        self.failed_rows = Counter[str]()

    def run(self, function: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        def in_thread() -> Result:
            _CURRENT.set(self)
            return function(*arguments)

        self.pending = {future for future in self.pending if not future.done()}
        self.pending.add(future := self._pool.submit(in_thread))
        return asyncio.wrap_future(future)


_CURRENT: ContextVar[Work | None] = ContextVar("work", default=None)


class Slots:
    """Each request takes one slot. Its other choices borrow threads that no slot needs."""

    def __init__(self, most: int) -> None:
        self.taken, self._most, self._spare = 0, most, most // 2
        self._pool = ThreadPoolExecutor(most + self._spare)

    @contextmanager
    def admitted(self) -> Iterator[Work]:
        if self.taken >= self._most:
            raise too_many_requests()
        self.taken += 1
        work = Work(self._pool)
        try:
            yield work
        finally:
            work.has_ended.set()
            # A thread cannot be stopped, so the slot is free only once each has returned.
            if running := [asyncio.wrap_future(x) for x in work.pending if not x.done()]:
                ended = asyncio.gather(*running, return_exceptions=True)
                ended.add_done_callback(lambda _: self._release(work))
            else:
                self._release(work)

    def threads_for(self, work: Work, choices: int) -> int:
        """Returns how many of its choices `work` may run at once."""
        borrowed = min(min(choices, _MOST_THREADS) - 1, self._spare)
        self._spare -= borrowed
        work.spare_threads += borrowed
        return 1 + borrowed

    def _release(self, work: Work) -> None:
        self.taken -= 1
        self._spare += work.spare_threads


def too_many_requests() -> ApiError:
    message = "Too many requests are under way. Try again."
    return ApiError(message, code="rate_limit_exceeded", status=429)


class WorkTransport(Transport):
    """This carries the calls of whichever `Work` runs in the calling thread."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        if not (work := _CURRENT.get()):
            return self._transport.call(signature, tensors)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not work.has_ended.is_set():
            try:
                reply = self._transport.call(signature, tensors)
            except ServerError as error:
                if not (work.has_begun and is_busy(error) and time.monotonic() < deadline):
                    raise
                work.has_ended.wait(_RETRY_SECONDS)
            else:
                codes = [bytes(x).partition(b":")[0].decode() for x in reply.get("error", ())]
                is_split = len(codes) > 1 and any(code in _SPLIT_CODES for code in codes)
                work.failed_rows.update(() if is_split else filter(None, codes))
                # A tokenizer has no queue, so its answer says nothing of the model's.
                work.has_begun |= signature not in _UNQUEUED
                return reply
        raise ApiError("The caller has gone.", status=499)

    def signatures(self) -> list[str]:
        return self._transport.signatures()

    def close(self) -> None:
        self._transport.close()
