"""The `tfexport` program."""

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

    With no command named, the command is export: tfexport gpt2_base_en out/
    """


def with_default_command(arguments: list[str]) -> list[str]:
    if not arguments or arguments[0] in (*COMMANDS, "--help", "-h", "--version"):
        return arguments
    word = arguments[0]
    # Left as it is, a near miss gets the parser's suggestion.
    if difflib.get_close_matches(word.lower(), COMMANDS, cutoff=0.7) and not Path(word).exists():
        return [word.lower(), *arguments[1:]]
    return ["export", *arguments]


def main() -> None:
    # TensorFlow and vocabularies are millions of objects, which the collector would keep walking.
    gc.set_threshold(50_000, 20, 100)
    # So that a stopped export still removes its unpublished folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    # Walking them once more on the way out would take seconds.
    atexit.register(gc.freeze)
    app(with_default_command(sys.argv[1:]), prog_name="tfexport")
