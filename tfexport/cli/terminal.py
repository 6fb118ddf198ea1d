"""What every command shares: results on stdout, progress on stderr, and no library noise."""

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
    typer.Option(metavar="FILE", help="PEM certificates to trust for grpcs and https."),
]
Target = Annotated[
    str,
    typer.Argument(help="An export's folder, or an address: grpc://HOST:PORT/NAME, or http://…"),
]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text that cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style))


def say_result(text: str, end: str = "\n") -> None:
    """A model's text: exact in a pipe or a file, and harmless on a terminal."""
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
    """Native code writes to descriptor 2 whatever the log level, so Python moves off it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl", "kagglehub", "huggingface_hub", ""):
        logging.getLogger(name).addFilter(lambda _: False)
    python_stderr = sys.stderr
    with os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as kept:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        sys.stderr = kept
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)
            sys.stderr = python_stderr


@contextmanager
def working(verbose: bool) -> Iterator[None]:
    """Run a command's work, and turn its failure into a message and an exit code."""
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
        raise typer.Exit(130) from None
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
