"""`tfexport verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tfexport
from tfexport.cli import summary
from tfexport.cli.terminal import Json, Verbose, working


def run(
    out: Annotated[Path, Argument(help="A base path, for its newest version, or one version.")],
    corpus: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A text file to compare ids on too. May be repeated."),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check an export against the reference that is stored with it."""
    with working(verbose):
        report = tfexport.verify(out, corpus or ())
    summary.print_report(report, as_json)
