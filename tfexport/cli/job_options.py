"""Declares the options that `apply` and `distill` share, and runs and reports their jobs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from tfexport.cli import dataset_options as data
from tfexport.cli.terminal import say, say_json
from tfexport.errors import InputError
from tfexport.progress import count, progress

if TYPE_CHECKING:
    from tfexport.data.jobs.job import JobSummary, Work

# Typer passes on the options that it does not know, since they may be Apache Beam's.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}

Datasets = Annotated[
    list[str],
    Option(
        "--dataset",
        metavar="FILE_OR_ID",
        help="The dataset to read: a file, a glob in quotes, a folder or a Hugging Face "
        "dataset's id. It may be repeated.",
    ),
]
Out = Annotated[
    str,
    Option(
        metavar="DIR",
        help="The folder to write the output files to. If it holds an unfinished job, that "
        "job is resumed.",
    ),
]
Format = Annotated[Literal["parquet", "jsonl", "tfrecord"], Option(help="The output file format.")]
Keep = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN", help="Copy this column of the dataset to the output. It may be repeated."
    ),
]
ShardRows = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="Write at most N rows to each shard, which is one output file.",
        show_default="from 256 for generation to 32,768 for tokenize",
    ),
]
Runner = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Run the job on this Apache Beam runner, such as DaskRunner. Beam's own options "
        "may follow.",
        show_default="this process",
    ),
]


def beam_arguments(runner: str | None, extra: list[str]) -> list[str]:
    """Returns Beam's command line, given the `extra` words that Typer did not recognize."""
    previous = ""
    for word in extra:
        is_option_value = previous.startswith("--") and "=" not in previous
        if not word.startswith("-") and not is_option_value:
            raise InputError(
                f"{word!r} belongs to no option. Put a glob in quotes, or repeat --dataset."
            )
        previous = word
    if extra and runner is None:
        raise InputError(f"There is no option {extra[0]}. See --help, or for Beam's add --runner.")
    return [] if runner is None else [f"--runner={runner}", *extra]


def run_job(work: "Work", parameters: Mapping[str, Any], beam: list[str]) -> "JobSummary":
    """Runs a job. `parameters` is the command's `locals()`, and `beam` is Beam's command line."""
    from tfexport.data.jobs import running

    with progress("Working through the rows") as update:

        def report(rows: int, share: float | None) -> None:
            update(count(rows, "row"), share)

        return running.run(
            work,
            parameters["dataset"],
            data.selection_from(parameters),
            parameters["out"],
            parameters["format"],
            parameters["keep"] or (),
            parameters["shard_rows"],
            beam,
            report,
        )


def print_summary(summary: "JobSummary", out: str, as_json: bool) -> None:
    """Prints what a job wrote, and exits with 1 if every row failed."""
    if as_json:
        say_json({"out": out} | vars(summary))
    else:
        _print_counts(summary, out)
    if summary.errors.total() == summary.rows:
        raise Exit(1)


def _print_counts(summary: "JobSummary", out: str) -> None:
    say(f"{out} has {count(summary.rows, 'record')} in {count(summary.shards, 'shard')}.", "bold")
    if summary.resumed:
        say(f"An earlier run wrote {summary.resumed:,} of them.")
    if summary.truncated:
        say(
            f"{count(summary.truncated, 'row')} truncated: the model read only as much as fits its "
            "window. The column truncated marks them.",
            "yellow",
        )
    failed = summary.errors.total()
    if not failed:
        say("No row has an error.", "green")
    elif failed == summary.rows:
        say("Every row has an error:", "red")
    else:
        verb = "has" if failed == 1 else "have"
        say(f"{count(failed, 'row')} {verb} an error:", "yellow")
    for code, rows in summary.errors.most_common():
        say(f"  {rows:,} {code}, such as {summary.examples[code]}")
