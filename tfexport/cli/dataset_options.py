"""The options that choose a dataset's texts, and the progress of reading them."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tfexport.cli.terminal import console
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError
from tfexport.progress import count, log, step

if TYPE_CHECKING:
    from tfexport.data.readers.opening import Corpus

_LINE_SECONDS = 30

Dataset = Annotated[
    str | None,
    Option(
        metavar="FILE_OR_ID",
        help="A text, JSON Lines, JSON, CSV or Parquet file; a glob; a folder; or a Hugging Face "
        "dataset's id.",
    ),
]
Config = Annotated[str | None, Option(metavar="NAME", help="The dataset's config.")]
Split = Annotated[
    str | None, Option(metavar="NAME", help="The dataset's split.", show_default="train")
]
Column = Annotated[
    str | None,
    Option(metavar="NAME", help="The column to read.", show_default="text, else messages"),
]
Limit = Annotated[
    int | None, Option(metavar="N", min=1, help="Read at most N texts.", show_default="all")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The files' encoding.", show_default="UTF-8 or UTF-16")
]
Delimiter = Annotated[
    str | None,
    Option(
        metavar="CHARACTER",
        help="What separates a table's cells, or the word tab. It also makes a .txt file a table.",
        show_default="tabs in .tsv, else that of the header",
    ),
]
NoHeader = Annotated[
    bool, Option("--no-header", help="A CSV file's first line is data. Its columns are 1, 2, …")
]


def selection_among(given: Mapping[str, Any]) -> Selection:
    """From a command's `locals()`."""
    names = "config", "split", "column", "encoding", "delimiter", "no_header"
    for name in () if given["dataset"] is not None else names:
        if given[name] not in (None, False):
            raise InputError(f"--{name.replace('_', '-')} needs --dataset.")
    return Selection(
        **{name: given[name] for name in (*names[:-1], "limit")}, has_header=not given["no_header"]
    )


@contextmanager
def progress(work: str, noun: str) -> Iterator[Callable[[int, float | None], None]]:
    """It takes how many are done, and their share: a bar on a terminal, or else a few lines."""
    from rich import progress

    step(work, draws_its_own_bar=True)
    stderr, told = console(stderr=True), time.monotonic()
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, "{task.description}", console=stderr, disable=not stderr.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def update(done: int, share: float | None) -> None:
            nonlocal told
            total = None if share is None else 1
            bar.update(task, description=count(done, noun), completed=share, total=total)
            if bar.disable and time.monotonic() > told + _LINE_SECONDS:
                told = time.monotonic()
                log.info("%s%s", count(done, noun), "" if share is None else f" ({share:.0%})")

        yield update
        bar.update(task, completed=1, total=1)


def compare_with_progress(counts: Iterable[int], corpus: "Corpus") -> None:
    """`counts` does the work, and yields how many texts are done."""
    with progress("Comparing", "text") as update:
        for done in counts:
            update(done, corpus.share_done(done))
