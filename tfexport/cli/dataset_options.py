"""Declares the options that choose a dataset's texts, and shows the progress of reading them."""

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
        help="The dataset to read: a text, JSON Lines, JSON, CSV or Parquet file, a glob in "
        "quotes, a folder, or a Hugging Face dataset's id.",
    ),
]
Config = Annotated[
    str | None,
    Option(metavar="NAME", help="The dataset's configuration, which the Hub calls a subset."),
]
Split = Annotated[
    str | None, Option(metavar="NAME", help="The dataset's split to read.", show_default="train")
]
Column = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The column that holds the texts.", show_default="text, else messages"
    ),
]
Limit = Annotated[
    int | None, Option(metavar="N", min=1, help="Read at most N texts.", show_default="all")
]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The files' character encoding, such as cp1252.",
        show_default="UTF-8 or UTF-16",
    ),
]
Delimiter = Annotated[
    str | None,
    Option(
        metavar="CHARACTER",
        help="The character that separates a table's cells, or the word tab. With this "
        "option, a .txt file is read as a table too.",
        show_default="a tab in .tsv files, else the header's separator",
    ),
]
NoHeader = Annotated[
    bool,
    Option(
        "--no-header",
        help="Read a CSV file's first line as data. Its columns are then named 1, 2 and so on.",
    ),
]


def selection_from(parameters: Mapping[str, Any]) -> Selection:
    """Returns which part of the dataset to read. `parameters` is a command's `locals()`."""
    if parameters["dataset"] is None:
        for name in ("config", "split", "column", "encoding", "delimiter", "no_header"):
            if parameters[name] not in (None, False):
                raise InputError(f"--{name.replace('_', '-')} needs --dataset.")
    return Selection(
        config=parameters["config"],
        split=parameters["split"],
        column=parameters["column"],
        encoding=parameters["encoding"],
        delimiter=parameters["delimiter"],
        limit=parameters["limit"],
        has_header=not parameters["no_header"],
    )


def compare_with_progress(counts: Iterable[int], corpus: "Corpus") -> None:
    """Shows progress while `counts` does the work and yields how many texts are done."""
    with progress("Comparing") as update:
        for done in counts:
            update(count(done, "text"), corpus.share_done(done))
