"""The options that choose a dataset's texts, and the progress of reading them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tfexport.cli.terminal import console
from tfexport.errors import InputError
from tfexport.progress import count, step

if TYPE_CHECKING:
    from tfexport.corpus.opening import Corpus, Selection

Dataset = Annotated[
    str | None,
    Option(
        metavar="FILE_OR_ID",
        help="A text, JSON Lines, JSON, CSV or Parquet file, or a Hugging Face dataset's "
        "id or folder.",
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


def require_no_selection(selection: "Selection") -> None:
    for name in ("config", "split", "column"):
        if getattr(selection, name) is not None:
            raise InputError(f"--{name} needs --dataset.")


def compare_with_progress(counts: Iterable[int], corpus: "Corpus") -> None:
    """`counts` does the work, and yields how many texts are done."""
    from rich import progress

    step("Comparing", draws_its_own_bar=True)
    stderr = console(stderr=True)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, "{task.description}", console=stderr, disable=not stderr.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        for done in counts:
            share = corpus.share_done(done)
            total = None if share is None else 1
            bar.update(task, description=count(done, "text"), completed=share, total=total)
        bar.update(task, completed=1, total=1)
