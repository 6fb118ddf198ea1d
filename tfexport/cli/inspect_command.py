"""Defines `tfexport inspect`, which shows how a text encoder reads words."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfexport.cli import html_option
from tfexport.cli.terminal import CaCert, Json, Verbose, say_json, working
from tfexport.format.options import Match


def run(
    source: Annotated[
        str,
        Argument(
            help="The model to inspect: a KerasHub preset, a Hugging Face id such as org/model, "
            "a Stable Diffusion folder, an export's folder or a served model's address."
        ),
    ],
    words: Annotated[
        list[str] | None,
        Argument(metavar="[WORD]...", help="The words, or longer texts, to inspect."),
    ] = None,
    match: Annotated[
        Match | None,
        Option(
            help="Which tokenization to use. See --match in tfexport export --help.",
            show_default="the one that export would choose",
        ),
    ] = None,
    embedding: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Add the token of this textual inversion, which is a safetensors file. It may "
            "be repeated.",
        ),
    ] = None,
    html: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write the result to FILE as a self-contained web page, with heat maps.",
        ),
    ] = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show what words mean to a text encoder: their tokens, embeddings and distances."""
    with working(verbose):
        from tfexport.tools.targets import open_inspector

        if html:
            html_option.check(html, embedding or [], "an embedding")
        report = open_inspector(source, match, ca_cert, embedding or []).inspect(words or [])
        if html:
            from tfexport.tools.inspection import markup

            html_option.write(html, markup.page(report))
    if as_json:
        say_json(asdict(report))
    elif not html:
        from tfexport.cli.inspect_view import print_inspection

        print_inspection(report)
