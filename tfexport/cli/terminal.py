"""Puts every command's results on stdout and its progress on stderr, and hides libraries' logs."""

import json
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.status import Status
from rich.text import Text

from tfexport.errors import TfexportError, brief
from tfexport.progress import log

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show TensorFlow's log, and tracebacks.")
]
CaCert = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Trust the certificates in this PEM file, for grpcs:// and https://."
    ),
]
Target = Annotated[
    str,
    typer.Argument(
        help="The model to use: an export's folder, or an address such as "
        "grpc://HOST:PORT/NAME or http://HOST:PORT/NAME."
    ),
]

# By the shell's convention, this is 128 plus the number of SIGINT.
_INTERRUPTED_EXIT_CODE = 130
_STDERR_DESCRIPTOR = 2
# This matches lone surrogates, and every control character but the tab and the newline.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters, so that the text cannot send commands to the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def console(stderr: bool = False) -> Console:
    """Returns a Rich console that prints text as it is, with no markup or wrapping."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str = "", style: str = "") -> None:
    """Prints a line to stdout in a Rich `style`, with its control characters escaped."""
    console().print(Text(printable(text), style))


def say_result(text: str, end: str = "\n") -> None:
    """Prints a model's text: exactly to a pipe or a file, and escaped to a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


class _Progress(logging.Handler):
    """Prints each record, and on a terminal spins beside the latest step."""

    def __init__(self) -> None:
        super().__init__()
        self.console = console(stderr=True)
        self._status: Status | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.finish_step()
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            self.console.print(Text.assemble(("Warning: ", "yellow bold"), message))
        elif getattr(record, "spinner", False) and self.console.is_terminal:
            self._status = self.console.status(Text(message))
            self._status.start()
        else:
            self.console.print(Text(message, "dim"))

    def finish_step(self) -> None:
        if status := self._status:
            self._status = None
            status.stop()
            self.console.print(status.status, style="dim")


def end_step() -> None:
    """Stops the spinner, for a command that prints while it works."""
    for handler in log.handlers:
        if isinstance(handler, _Progress):
            handler.finish_step()


@contextmanager
def _hushed() -> Iterator[None]:
    """Hides the logs and warnings of other libraries.

    Native code writes to stderr's descriptor whatever the log level. So that descriptor is pointed
    at the null device, and Python's `sys.stderr` moves to a copy of it.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl", "kagglehub", "huggingface_hub", ""):
        logging.getLogger(name).addFilter(lambda _: False)
    python_stderr = sys.stderr
    with os.fdopen(
        os.dup(_STDERR_DESCRIPTOR), "w", buffering=1, errors="backslashreplace"
    ) as stderr_copy:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR_DESCRIPTOR)
        sys.stderr = stderr_copy
        try:
            yield
        finally:
            os.dup2(stderr_copy.fileno(), _STDERR_DESCRIPTOR)
            sys.stderr = python_stderr


@contextmanager
def working(verbose: bool) -> Iterator[None]:
    """Shows a command's progress, and turns its failure into a message and an exit code."""
    # Weights are the same on every backend, and only this one can trace text ops.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    progress = _Progress()
    log.addHandler(progress)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with nullcontext() if verbose else _hushed():
            try:
                yield
            finally:
                progress.finish_step()
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED_EXIT_CODE) from None
    except Exception as error:
        if verbose:
            traceback.print_exc()
        message = str(error)
        if not isinstance(error, TfexportError):
            message = f"{type(error).__name__}: {brief(error)}\nRun with --verbose for details."
        progress.console.print(Text.assemble(("Error: ", "red bold"), printable(message)))
        raise typer.Exit(getattr(error, "exit_code", 1)) from None
    finally:
        log.removeHandler(progress)
