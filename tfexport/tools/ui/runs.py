"""Does the work behind one click in a thread of its own, so that the page never waits on it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tfexport.client.address import is_address
from tfexport.errors import TfexportError, brief
from tfexport.progress import log
from tfexport.tools.ui.messages import for_page

if TYPE_CHECKING:
    from tfexport.tools.ui.diff_results import Pages

# Bounds how many runs compute at once, across all visitors.
_COMPUTING = threading.Semaphore(4)
# How often a run that waits checks whether it was stopped.
_CHECK_SECONDS = 0.1


class Progress(NamedTuple):
    """Says what a run is doing, and what share of it is done if that is known."""

    message: str
    share: float | None = None


@dataclass(frozen=True)
class Result:
    """Holds what a run that succeeded shows."""

    message: str
    # New values for the tab's components.
    values: dict[Any, Any]
    # The texts that later events page through.
    pages: "Pages | None" = None


class _StoppedError(Exception):
    """Ends the thread of a run that was stopped."""


class Run:
    """Does `work` in a new thread.

    A thread cannot be interrupted. A stopped run ends at its next step, and its outcome is ignored.
    """

    def __init__(self, work: Callable[["Run"], Result]) -> None:
        self.progress = Progress("Starting")
        # The result, or the message of a failure.
        self.outcome: Result | str | None = None
        self.is_stopped = False
        threading.Thread(target=self._run_work, args=[work], daemon=True).start()

    def stop(self) -> None:
        self.is_stopped = True

    def step(self, message: str, share: float | None = None) -> None:
        """Reports the progress, or ends the run here if it was stopped."""
        if self.is_stopped:
            raise _StoppedError
        self.progress = Progress(message, share)

    @contextmanager
    def acquire(self, semaphore: threading.Semaphore) -> Iterator[None]:
        """Holds `semaphore` for a block, and says so while it waits for it."""
        next_step = self.progress
        while not semaphore.acquire(timeout=_CHECK_SECONDS):
            self.step(f"Waiting for an earlier run. Next: {next_step.message}")
        try:
            self.step(*next_step)
            yield
        finally:
            semaphore.release()

    @contextmanager
    def computing(self, *models: str) -> Iterator[None]:
        """Counts a block against the limit on runs that compute, unless it calls a server.

        A server may never answer, so a run that calls one must not hold up the others.
        """
        if any(map(is_address, models)):
            yield
        else:
            with self.acquire(_COMPUTING):
                yield

    def _run_work(self, work: Callable[["Run"], Result]) -> None:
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
