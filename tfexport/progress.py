"""Progress and warnings go to the `tfexport` logger, which the command line renders."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("tfexport")


def step(message: str, *, draws_its_own_bar: bool = False) -> None:
    """Announce work that lasts until the next step."""
    log.info("%s", message, extra={"spinner": not draws_its_own_bar})


@contextmanager
def progress_bar(work: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """A step that takes the bytes as they are done: a bar on a terminal, or else a few lines."""
    from tqdm import tqdm

    step(f"{work} ({total_bytes / 1e6:,.0f} MB)", draws_its_own_bar=True)
    # A caller that listens to no steps gets no bar.
    is_off = None if log.isEnabledFor(logging.INFO) else True
    done, told = 0, time.monotonic()
    with tqdm(total=total_bytes, unit="B", unit_scale=True, leave=False, disable=is_off) as bar:

        def advance(size: int) -> None:
            nonlocal done, told
            done += size
            if not bar.update(size) and bar.disable and time.monotonic() > told + 5:
                told = time.monotonic()
                log.info("%s: %d%%", work, 100 * done // total_bytes)

        yield advance


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
