"""Progress and warnings go to the `tfexport` logger, which the command line renders."""

import logging

log = logging.getLogger("tfexport")


def step(message: str, *, draws_its_own_bar: bool = False) -> None:
    """Announce work that lasts until the next step."""
    log.info("%s", message, extra={"spinner": not draws_its_own_bar})


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
