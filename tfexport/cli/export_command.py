"""`tfexport export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tfexport
from tfexport.cli import summary
from tfexport.cli.terminal import Json, Verbose, working
from tfexport.options import (
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_MAX_TEXT_BYTES,
    Cache,
    Hub,
    Match,
    SpecialTokens,
)


def run(
    source: Annotated[
        str,
        Argument(help="A preset name, hf://…, kaggle://…, org/model, a folder or a .keras file."),
    ],
    out: Annotated[Path, Argument(help="TF-Serving's base path. The export goes to OUT/1/, …")],
    match: Annotated[
        Match | None,
        Option(
            help="Whose ids to give: KerasHub called from Python, KerasHub under tf.data (what "
            "fit() sees), or the publisher's tokenizer.",
            show_default="preset for a KerasHub source, original for a Hugging Face one",
        ),
    ] = None,
    teacher: Annotated[
        str | None,
        Option(metavar="SOURCE", help="The other side of align.", show_default="the same model"),
    ] = None,
    teacher_match: Annotated[Match | None, Option(help="--match for the teacher.")] = None,
    tokenizer_only: Annotated[
        bool, Option("--tokenizer-only", help="Leave the model out.")
    ] = False,
    cache: Annotated[
        Cache,
        Option(help="strip rebuilds the tokenizer without state. track keeps KerasHub's graph."),
    ] = "strip",
    special_tokens: Annotated[
        SpecialTokens, Option(help="text keeps <|endoftext|> in a user's text as plain text.")
    ] = "parse",
    sequence_length: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The width of preprocess, and the window of embed and classify.",
            show_default="the preset's",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int, Option(metavar="N", help="How many tokens serving_default generates.")
    ] = DEFAULT_MAX_NEW_TOKENS,
    max_text_bytes: Annotated[
        int, Option(metavar="N", help="A longer text gets an error.")
    ] = DEFAULT_MAX_TEXT_BYTES,
    hub: Annotated[Hub, Option(help="Where to get a preset that is named.")] = "auto",
    model_version: Annotated[
        int | None, Option(metavar="N", help="The version to write.", show_default="the next")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write SOURCE as a verified SavedModel under OUT."""
    with working(verbose):
        report = tfexport.export(
            source,
            out,
            match=match,
            teacher=teacher,
            teacher_match=teacher_match,
            tokenizer_only=tokenizer_only,
            cache=cache,
            special_tokens=special_tokens,
            sequence_length=sequence_length,
            max_new_tokens=max_new_tokens,
            max_text_bytes=max_text_bytes,
            hub=hub,
            model_version=model_version,
        )
    summary.print_report(report, as_json)
    if not as_json:
        summary.print_written(report)
