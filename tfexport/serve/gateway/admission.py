"""Runs requests' blocking work in threads, and limits how many requests are in flight.

A request holds its slot until all its threads have returned. It makes no more calls to the model
once its caller has gone.
"""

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
from tfexport.format.payloads import Tensors
from tfexport.serve.gateway.errors import ApiError

Result = TypeVar("Result")

# One request runs at most this many of its choices at once.
_MAX_THREADS_PER_REQUEST = 16
# A request that has begun keeps retrying a busy model for this long, with this pause between tries.
_BUSY_TIMEOUT_SECONDS = 300
_RETRY_SECONDS = 0.2
# `Client` sends rows with these errors again, in smaller batches.
_SPLIT_CODES = ("request_too_large", "output_too_large")
# A tokenizer's signatures have no queue, so their answers say nothing of the model's queue.
_UNQUEUED_SIGNATURES = ("info", "tokenize", "tokenize_plain", "detokenize", "offsets", "pieces")


class RequestWork:
    """Tracks all that one request does outside the event loop."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self.pending: set[Future[Any]] = set()
        self.has_ended = threading.Event()
        # Once the model has taken a part of the request, the rest waits if its queue is full.
        self.has_begun = False
        self.borrowed_threads = 0
        # This counts rows by the code of their error.
        self.failed_rows = Counter[str]()

    def run(self, function: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        """Runs `function` in a thread, where `WorkTransport` makes calls for this request."""

        def in_thread() -> Result:
            _CURRENT_WORK.set(self)
            return function(*arguments)

        self.pending = {future for future in self.pending if not future.done()}
        future = self._pool.submit(in_thread)
        self.pending.add(future)
        return asyncio.wrap_future(future)


_CURRENT_WORK: ContextVar[RequestWork | None] = ContextVar("work", default=None)


class RequestSlots:
    """Limits the number of requests in flight.

    Each request takes one slot, which comes with one thread. A request with several choices may
    also borrow spare threads, which no slot needs.
    """

    def __init__(self, max_in_flight: int) -> None:
        self.in_flight = 0
        self._max_in_flight = max_in_flight
        self._spare_threads = max_in_flight // 2
        self._pool = ThreadPoolExecutor(max_in_flight + self._spare_threads)

    @contextmanager
    def admitted(self) -> Iterator[RequestWork]:
        """Holds a slot for one request, or raises a 429 if none is free."""
        if self.in_flight >= self._max_in_flight:
            raise too_many_requests()
        self.in_flight += 1
        work = RequestWork(self._pool)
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

    def threads_for(self, work: RequestWork, num_choices: int) -> int:
        """Returns how many of its choices `work` may run at once."""
        borrowed = min(min(num_choices, _MAX_THREADS_PER_REQUEST) - 1, self._spare_threads)
        self._spare_threads -= borrowed
        work.borrowed_threads += borrowed
        return 1 + borrowed

    def _release(self, work: RequestWork) -> None:
        self.in_flight -= 1
        self._spare_threads += work.borrowed_threads


def too_many_requests() -> ApiError:
    message = "Too many requests are under way. Try again."
    return ApiError(message, code="rate_limit_exceeded", status=429)


def _final_error_codes(reply: Tensors) -> list[str]:
    """Returns the codes in `reply["error"]`, `[rows]`, unless the batch will be sent again."""
    codes = [bytes(error).partition(b":")[0].decode() for error in reply.get("error", ())]
    will_be_split = len(codes) > 1 and any(code in _SPLIT_CODES for code in codes)
    return [] if will_be_split else [code for code in codes if code]


class WorkTransport(Transport):
    """Makes calls on behalf of the `RequestWork` that runs in the calling thread."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        """Calls `signature` on its input tensors and returns its outputs, all shaped `[rows, ...]`.

        It waits for a busy model if the request has begun, and gives up once the caller has gone.
        """
        if not (work := _CURRENT_WORK.get()):
            return self._transport.call(signature, tensors)
        deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while not work.has_ended.is_set():
            try:
                reply = self._transport.call(signature, tensors)
            except ServerError as error:
                if not (work.has_begun and is_busy(error) and time.monotonic() < deadline):
                    raise
                work.has_ended.wait(_RETRY_SECONDS)
            else:
                work.failed_rows.update(_final_error_codes(reply))
                if signature not in _UNQUEUED_SIGNATURES:
                    work.has_begun = True
                return reply
        raise ApiError("The caller has gone.", status=499)

    def signatures(self) -> list[str]:
        return self._transport.signatures()

    def close(self) -> None:
        self._transport.close()
