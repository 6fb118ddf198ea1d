"""`tfexport export`."""

import csv
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tfexport
from tfexport.cli import dataset_options as data
from tfexport.cli import summary
from tfexport.cli.terminal import Json, Verbose, working
from tfexport.format.limits import (
    DEFAULT_MAX_MODEL_TOKENS,
    DEFAULT_MAX_REPLY_VALUES,
    DEFAULT_MAX_ROWS,
    DEFAULT_MAX_TEXT_BYTES,
    DEFAULT_NEW_TOKEN_LIMIT,
)
from tfexport.format.options import (
    DEFAULT_MAX_NEW_TOKENS,
    Cache,
    DType,
    ExportOptions,
    Graph,
    Hub,
    Match,
    NoAnswer,
    SpecialTokensMode,
)


def _limit(meaning: str, default: str | bool = True) -> Any:
    return Option(metavar="N", help=meaning, show_default=default, rich_help_panel="Limits")


def _names(listed: str | None) -> list[str] | None:
    """Reads names that are written as CSV, or one a line."""
    if listed is None:
        return None
    rows = csv.reader(listed.splitlines(), skipinitialspace=True)
    return [name.strip() for row in rows for name in row]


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
            show_default="that of fit() for your own Keras weights, preset for a published preset, "
            "original for a Hugging Face model",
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
        SpecialTokensMode, Option(help="text keeps <|endoftext|> in a user's text as plain text.")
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
    max_text_bytes: Annotated[int, _limit("The bytes of one text.")] = DEFAULT_MAX_TEXT_BYTES,
    max_rows: Annotated[
        int | None, _limit("The rows of one request.", str(DEFAULT_MAX_ROWS))
    ] = None,
    max_request_bytes: Annotated[
        int | None, _limit("The text of one request.", "64 MiB, or 32 of the longest texts")
    ] = None,
    max_output_elements: Annotated[
        int | None, _limit("Rows times width of a padded output.", "room for 32 of the longest")
    ] = None,
    new_token_limit: Annotated[
        int | None, _limit("The new tokens that a row may ask for.", str(DEFAULT_NEW_TOKEN_LIMIT))
    ] = None,
    max_model_tokens: Annotated[
        int | None,
        _limit("The tokens that a request sends through the model.", str(DEFAULT_MAX_MODEL_TOKENS)),
    ] = None,
    max_reply_values: Annotated[
        int | None, _limit("A whole reply, with its padding.", str(DEFAULT_MAX_REPLY_VALUES))
    ] = None,
    context_window: Annotated[
        int | None, _limit("The tokens of one row, with its completion.", "the model's own")
    ] = None,
    hub: Annotated[Hub, Option(help="Where to get a preset that is named.")] = "auto",
    model_version: Annotated[
        int | None, Option(metavar="N", help="The version to write.", show_default="the next")
    ] = None,
    revision: Annotated[
        str | None,
        Option(
            metavar="REV",
            help="A branch, tag or commit of a Hugging Face source.",
            show_default="main",
        ),
    ] = None,
    graph: Annotated[
        Graph,
        Option(help="tuned is tfexport's own transformer. traced is the Keras model's own code."),
    ] = "auto",
    preprocessor: Annotated[
        str | None,
        Option(metavar="SOURCE", help="What reads text for a .keras model that takes token ids."),
    ] = None,
    require_compatible: Annotated[
        bool,
        Option(
            "--require-compatible",
            help="Also refuse a change of ids or hidden states, or lower limits.",
        ),
    ] = False,
    labels: Annotated[
        str | None,
        Option(metavar="A,B", help="Names for a classifier's classes, in order, as CSV."),
    ] = None,
    no_answer: Annotated[
        NoAnswer,
        Option(help="Whether answer may find none. auto allows it if the model knows SQuAD 2."),
    ] = "auto",
    dtype: Annotated[
        DType, Option(help="bfloat16 halves disk and memory, and is slow on a CPU that lacks it.")
    ] = "float32",
    speculation: Annotated[
        bool, Option(help="Guess tokens from the text so far, and check them. It changes no id.")
    ] = True,
    signatures: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="Export only these signatures, with serving_default, info and tokenize.",
            show_default="all that the source has",
        ),
    ] = None,
    backbone_only: Annotated[
        bool,
        Option("--backbone-only", help="Leave out the model's task head, and serve its backbone."),
    ] = False,
    ignore_remote_code: Annotated[
        bool,
        Option(
            "--ignore-remote-code",
            help="Follow Transformers' own class where the folder names code of its own.",
        ),
    ] = False,
    allow_breaking: Annotated[
        bool,
        Option(
            "--allow-breaking",
            help="Publish a version even if it would break the callers of the last one.",
        ),
    ] = False,
    chat_template: Annotated[
        str | None,
        Option(metavar="FILE", help="A Jinja chat template.", show_default="the source's own"),
    ] = None,
    corpus: Annotated[
        list[str] | None,
        Option(
            metavar="DATASET",
            help="Your own texts, to check all their ids and a sample's answers. May be repeated.",
        ),
    ] = None,
    column: data.Column = None,
    encoding: data.Encoding = None,
    delimiter: data.Delimiter = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write SOURCE as a verified SavedModel under OUT."""
    given = locals()
    with working(verbose):
        given |= {"labels": _names(labels), "signatures": _names(signatures)}
        options = asdict(ExportOptions.among(given))
        options |= {"corpus": corpus or (), "column": column, "encoding": encoding}
        options |= {"delimiter": delimiter, "chat_template": chat_template}
        report = tfexport.export(source, out, teacher=teacher, preprocessor=preprocessor, **options)
    checked = (report.manifest.verification or {})["corpus"]
    summary.print_report(report, as_json, sampled=checked["sampled"])
    if not as_json:
        summary.print_written(report)
