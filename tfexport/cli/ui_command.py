"""Defines `tfexport ui`, which runs the web app."""

import json
import logging
import signal
import threading
from contextlib import suppress
from typing import Annotated

from typer import Option

from tfexport import extras
from tfexport.cli.terminal import Json, Verbose, say, working
from tfexport.progress import log


def run(
    host: Annotated[
        str,
        Option(help="The address to listen on."),
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 7860,
    student: Annotated[
        str, Option(help="Fill in this tokenizer as the student, and let any visitor use it.")
    ] = "",
    teacher: Annotated[
        str, Option(help="Fill in this tokenizer as the teacher, and let any visitor use it.")
    ] = "",
    dataset: Annotated[str, Option(help="Fill in this dataset, and let any visitor use it.")] = "",
    encoder: Annotated[
        str, Option(help="Fill in this model as the one to inspect, and let any visitor use it.")
    ] = "",
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compare tokenizers and inspect encoders in a web app, until stopped."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with working(verbose), suppress(KeyboardInterrupt):
        extras.require("gradio", "ui", "The web app")
        from tfexport.tools.ui import app
        from tfexport.tools.ui.access import Settings

        # The page shows each visitor's progress.
        log.setLevel(logging.INFO if verbose else logging.WARNING)
        with app.running(Settings(host, student, teacher, dataset, encoder), port) as url:
            if as_json:
                print(json.dumps({"url": url}), flush=True)
            else:
                say(f"The app is at {url}", "bold")
                say("Whoever has that token may open any path on this machine. Ctrl-C stops it.")
            threading.Event().wait()
