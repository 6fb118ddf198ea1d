"""`tfexport inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfexport.cli import pages
from tfexport.cli.terminal import CaCert, Json, Verbose, say_json, working
from tfexport.format.options import Match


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
    embedding: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A textual inversion in safetensors; repeat for more."),
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write one self-contained page, with heat maps.")
    ] = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show what words mean to a text encoder: their tokens, embeddings and distances."""
    with working(verbose):
        from tfexport.tools.targets import open_inspector

        if html:
            pages.check(html, embedding or [], "an embedding")
        report = open_inspector(source, match, ca_cert, embedding or []).inspect(words or [])
        if html:
            from tfexport.tools.inspection import markup

            pages.write(html, markup.page(report))
    if as_json:
        say_json(asdict(report))
    elif not html:
        from tfexport.cli.inspect_view import print_inspection

        print_inspection(report)
