"""Progress and warnings go to the `tfexport` logger, which the command line renders."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("tfexport")
# Where no bar can be drawn, a line is logged this often.
_LINE_SECONDS = 15


def step(message: str, *, draws_its_own_bar: bool = False) -> None:
    """Announces work that lasts until the next step."""
    log.info("%s", message, extra={"spinner": not draws_its_own_bar})


@contextmanager
def progress(work: str) -> Iterator[Callable[[str, float | None], None]]:
    """Announces a step that has a bar on a terminal, and otherwise logs a line now and then.

    It yields a function that takes how much is done, in words and as a fraction. The fraction is
    None if the total is unknown.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    step(work, draws_its_own_bar=True)
    console = Console(stderr=True)
    last_logged = time.monotonic()
    # A caller that listens to no steps gets no bar.
    has_bar = console.is_terminal and log.isEnabledFor(logging.INFO)
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(*columns, console=console, disable=not has_bar) as bar:
        task = bar.add_task("", total=None)

        def update(done: str, fraction: float | None) -> None:
            nonlocal last_logged
            total = None if fraction is None else 1
            bar.update(task, description=done, completed=fraction, total=total)
            if not has_bar and time.monotonic() > last_logged + _LINE_SECONDS:
                last_logged = time.monotonic()
                log.info("%s%s", done, "" if fraction is None else f" ({fraction:.0%})")

        yield update
        bar.update(task, completed=1, total=1)


@contextmanager
def progress_bar(work: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Does what `progress` does, with a function that takes the bytes as they are done."""
    done = 0
    with progress(f"{work} ({total_bytes / 1e6:,.0f} MB)") as update:

        def advance(size: int) -> None:
            nonlocal done
            done += size
            update(f"{done / 1e6:,.0f} MB", done / max(total_bytes, 1))

        yield advance


def count(number: int, noun: str) -> str:
    """Returns the number with its noun, as in "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
