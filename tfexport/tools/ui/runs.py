"""The work behind one click, in a thread of its own, so that the page never waits on it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfexport.client.address import is_address
from tfexport.errors import TfexportError, brief
from tfexport.progress import log
from tfexport.tools.ui.messages import for_page

_COMPUTING = threading.Semaphore(4)
_CHECK_SECONDS = 0.1


class Progress(NamedTuple):
    message: str
    share: float | None = None


@dataclass(frozen=True)
class Result:
    message: str
    # New values for the tab's components.
    values: dict[Any, Any]
    # What later events need, such as the texts to page through.
    kept: Any = None


class _StoppedError(Exception):
    pass


class Run:
    """A thread cannot be interrupted. A stopped one ends at its next step, and is not heard."""

    def __init__(self, work: Callable[["Run"], Result]) -> None:
        self.progress = Progress("Starting")
        # The result, or the message of a failure.
        self.outcome: Result | str | None = None
        self.is_stopped = False
        threading.Thread(target=self._do, args=[work], daemon=True).start()

    def stop(self) -> None:
        self.is_stopped = True

    def step(self, message: str, share: float | None = None) -> None:
        if self.is_stopped:
            raise _StoppedError
        self.progress = Progress(message, share)

    @contextmanager
    def turn(self, places: threading.Semaphore) -> Iterator[None]:
        """Holds one of the places, and says so while it waits for one."""
        wanted = self.progress
        while not places.acquire(timeout=_CHECK_SECONDS):
            self.step(f"Waiting for an earlier run. Next: {wanted.message}")
        try:
            self.step(*wanted)
            yield
        finally:
            places.release()

    @contextmanager
    def computing(self, *models: str) -> Iterator[None]:
        """A server may never answer, so a run that calls one holds no place that others need."""
        if any(map(is_address, models)):
            yield
        else:
            with self.turn(_COMPUTING):
                yield

    def _do(self, work: Callable[["Run"], Result]) -> None:
        try:
            self.outcome = work(self)
        except _StoppedError:
            pass
        except TfexportError as error:
            self.outcome = for_page(str(error))
        except BaseException as error:
            # A panic in a Rust library is no `Exception`, and the page would wait for ever.
            log.warning("%s: %s", type(error).__name__, brief(error))
            self.outcome = "The run failed. The server's terminal gives the cause."
