"""The options that choose a dataset's texts, and the progress of reading them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError
from tfexport.progress import count, progress

if TYPE_CHECKING:
    from tfexport.data.readers.opening import Corpus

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


def compare_with_progress(counts: Iterable[int], corpus: "Corpus") -> None:
    """`counts` does the work, and yields how many texts are done."""
    with progress("Comparing") as update:
        for done in counts:
            update(count(done, "text"), corpus.share_done(done))
