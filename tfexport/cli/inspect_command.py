"""`tfexport inspect`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from tfexport.cli.terminal import CaCert, Json, Verbose, say_json, working
from tfexport.options import Match


def run(
    source: Annotated[
        str,
        Argument(help="A preset, org/model, a Stable Diffusion folder, an export or an address."),
    ],
    words: Annotated[
        list[str] | None, Argument(metavar="[WORD]...", help="Words, or longer texts.")
    ] = None,
    match: Annotated[
        Match | None,
        Option(help="Whose ids to give, as for export.", show_default="by source"),
    ] = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show what words mean to a text encoder: their tokens, embeddings and distances."""
    with working(verbose):
        from tfexport.tools.targets import open_inspector

        report = open_inspector(source, match, ca_cert).inspect(words or [])
    if as_json:
        say_json(asdict(report))
    else:
        from tfexport.cli.inspect_view import print_inspection

        print_inspection(report)
