"""What `apply` and `distill` share: their options, and running and reporting the job."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from tfexport.cli import dataset_options as data
from tfexport.cli.terminal import say, say_json
from tfexport.errors import InputError
from tfexport.progress import count, progress

if TYPE_CHECKING:
    from tfexport.data.jobs.job import JobSummary, Work

# Beam's options are not ours to list.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}

Datasets = Annotated[
    list[str],
    Option(
        "--dataset",
        metavar="FILE_OR_ID",
        help="A file, a glob in quotes, a folder or a Hugging Face id. It may be repeated.",
    ),
]
Out = Annotated[
    str, Option(metavar="DIR", help="Where the shards go. A job that began there goes on.")
]
Format = Annotated[Literal["parquet", "jsonl", "tfrecord"], Option(help="The output file format.")]
Keep = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Copy this to the records. It may be repeated.")
]
ShardRows = Annotated[
    int | None,
    Option(metavar="N", min=1, help="The most rows of a shard.", show_default="by the work"),
]
Runner = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="An Apache Beam runner, such as DaskRunner. Beam's own options may follow.",
        show_default="this process",
    ),
]


def beam_arguments(runner: str | None, extra: list[str]) -> list[str]:
    previous = ""
    for word in extra:
        if not word.startswith("-") and (not previous.startswith("--") or "=" in previous):
            raise InputError(
                f"{word!r} belongs to no option. Put a glob in quotes, or repeat --dataset."
            )
        previous = word
    if extra and runner is None:
        raise InputError(f"There is no option {extra[0]}. See --help, or for Beam's add --runner.")
    return [] if runner is None else [f"--runner={runner}", *extra]


def run_job(work: "Work", given: Mapping[str, Any], beam: list[str]) -> "JobSummary":
    """`given` is the command's `locals()`."""
    from tfexport.data.jobs import running

    options = given["out"], given["format"], given["keep"] or (), given["shard_rows"], beam
    with progress("Working through the rows") as update:

        def report(rows: int, share: float | None) -> None:
            update(count(rows, "row"), share)

        return running.run(work, given["dataset"], data.selection_among(given), *options, report)


def print_summary(summary: "JobSummary", out: str, as_json: bool) -> None:
    """A job in which every row failed ends with the exit code 1."""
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
    if not (failed := summary.errors.total()):
        say("No row has an error.", "green")
    elif failed == summary.rows:
        say("Every row has an error:", "red")
    else:
        say(f"{count(failed, 'row')} with an error:", "yellow")
    for code, rows in summary.errors.most_common():
        say(f"  {rows:,} {code}, such as {summary.examples[code]}")
