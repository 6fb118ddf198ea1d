"""Puts the commands together as the `tfexport` program."""

import atexit
import difflib
import gc
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from tfexport.cli import (
    apply_command,
    bundle_command,
    call_command,
    compare_command,
    diff_command,
    distill_command,
    export_command,
    gateway_command,
    inspect_command,
    job_options,
    serve_command,
    show_command,
    ui_command,
    verify_command,
    versions_command,
)
from tfexport.version import VERSION

COMMANDS: dict[str, Callable[..., None]] = {
    "export": export_command.run,
    "verify": verify_command.run,
    "show": show_command.run,
    "serve": serve_command.run,
    "gateway": gateway_command.run,
    "bundle": bundle_command.run,
    "versions": versions_command.run,
    "compare": compare_command.run,
    "call": call_command.run,
    "apply": apply_command.run,
    "distill": distill_command.run,
    "diff": diff_command.run,
    "inspect": inspect_command.run,
    "ui": ui_command.run,
}

# A first word at least this similar to a command, from 0 to 1, is taken for a typo of it.
_TYPO_SIMILARITY = 0.7
_TYPO_LETTERS = 2
# By the shell's convention, this is 128 plus the signal's number.
_TERMINATED_EXIT_CODE = 143

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for _name, _run in COMMANDS.items():
    _context = job_options.CONTEXT if _name in ("apply", "distill") else None
    app.command(_name, no_args_is_help=_name != "ui", context_settings=_context)(_run)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tfexport {VERSION}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Export a KerasHub text model as a verified SavedModel for stock TF-Serving.

    Keras and Hugging Face text models can be exported too.

    If you name no command, export runs, as in: tfexport gpt2_base_en out/
    """


def with_default_command(arguments: list[str]) -> list[str]:
    """Puts `export` in front of arguments that name no command."""
    if not arguments or arguments[0] in (*COMMANDS, "--help", "-h", "--version"):
        return arguments
    word = arguments[0]
    # A mistyped command is passed on, so that the parser suggests the right one.
    similar_commands = difflib.get_close_matches(word.lower(), COMMANDS, cutoff=_TYPO_SIMILARITY)
    # A slip of the hand changes a word's length little, unlike a name such as distilgpt2.
    is_slip = any(abs(len(word) - len(name)) <= _TYPO_LETTERS for name in similar_commands)
    if is_slip and word.isalpha() and not Path(word).exists():
        return [word.lower(), *arguments[1:]]
    return ["export", *arguments]


def main() -> None:
    # TensorFlow and vocabularies are millions of objects, which the collector would keep walking.
    gc.set_threshold(50_000, 20, 100)
    # Exiting by an exception lets a stopped export remove its unpublished folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED_EXIT_CODE))
    # A last garbage collection on the way out would take seconds.
    atexit.register(gc.freeze)
    app(with_default_command(sys.argv[1:]), prog_name="tfexport")
