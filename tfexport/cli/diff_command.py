"""`tfexport diff`."""

import io
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tfexport.cli.terminal import CaCert, Json, Verbose, console, say_json, working
from tfexport.errors import InputError
from tfexport.options import Match
from tfexport.progress import count, log, step

if TYPE_CHECKING:
    from tfexport.corpus.opening import Corpus, Selection
    from tfexport.tools.diff.report import DiffReport


def run(
    student: Annotated[
        str, Argument(help="A source as for export, an export's folder, or a served address.")
    ],
    teacher: Annotated[str, Argument(help="The same, for the other side.")],
    text: Annotated[
        list[str] | None,
        Option(help="A text to compare; repeat for more.", show_default="standard input"),
    ] = None,
    dataset: Annotated[
        str | None,
        Option(
            metavar="FILE_OR_ID",
            help="A text, JSON Lines, JSON, CSV or Parquet file, or a Hugging Face dataset's "
            "id or folder.",
        ),
    ] = None,
    config: Annotated[str | None, Option(metavar="NAME", help="The dataset's config.")] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="The dataset's split.", show_default="train")
    ] = None,
    column: Annotated[
        str | None,
        Option(metavar="NAME", help="The column to read.", show_default="text, else messages"),
    ] = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Read at most N texts.", show_default="all"),
    ] = None,
    show: Annotated[
        int, Option(metavar="N", min=0, help="Show the first N texts. The summary covers all.")
    ] = 10,
    match: Annotated[
        Match | None, Option(help="The student's tokenization.", show_default="as for export")
    ] = None,
    teacher_match: Annotated[Match | None, Option(help="--match for the teacher.")] = None,
    whitespace: Annotated[
        bool, Option("--whitespace", help="Make white space visible in the terminal.")
    ] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write the diff as one self-contained page.")
    ] = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show where two tokenizers split the same text differently."""
    with working(verbose):
        from tfexport.cli import diff_view
        from tfexport.corpus.opening import Selection
        from tfexport.tools.diff.report import DiffReport
        from tfexport.tools.targets import open_side

        if html:
            _check_page(html, dataset)
        with _corpus(text, dataset, Selection(config, split, column, limit)) as corpus:
            sides = open_side(student, match, ca_cert), open_side(teacher, teacher_match, ca_cert)
            report = DiffReport(*sides, show)
            _compare(report, corpus)
        if html:
            _write_page(html, report)
    if as_json:
        say_json(report.to_json())
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A terminal that is not UTF-8 gets escapes for what it lacks.
            sys.stdout.reconfigure(errors="backslashreplace")
        diff_view.print_report(report, with_texts=not html, whitespace=whitespace)


def _corpus(
    texts: list[str] | None, dataset: str | None, selection: "Selection"
) -> AbstractContextManager["Corpus"]:
    from tfexport.corpus import opening

    if dataset is not None:
        if texts:
            raise InputError("Give --text or --dataset, not both.")
        return opening.open_dataset(dataset, selection)
    for name in ("config", "split", "column"):
        if getattr(selection, name) is not None:
            raise InputError(f"--{name} needs --dataset.")
    if not texts:
        is_piped = sys.stdin is not None and not sys.stdin.isatty()
        if not is_piped or not (piped := opening.whole_text(sys.stdin.buffer, "standard input")):
            raise InputError("Give --text or --dataset, or pipe a text in.")
        texts = [piped]
    return nullcontext(opening.of_texts(texts, selection.limit))


def _compare(report: "DiffReport", corpus: "Corpus") -> None:
    from rich import progress

    step("Comparing", draws_its_own_bar=True)
    stderr = console(stderr=True)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, "{task.description}", console=stderr, disable=not stderr.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        for done in report.reading(corpus.texts):
            share = corpus.share_done(done)
            total = None if share is None else 1
            bar.update(task, description=count(done, "text"), completed=share, total=total)
        bar.update(task, completed=1, total=1)


def _check_page(page: Path, dataset: str | None) -> None:
    """Before the work, which may take long."""
    if page.is_dir() or not page.absolute().parent.is_dir():
        raise InputError(f"Cannot write {page}. Give --html a file in a folder that exists.")
    if dataset and page.resolve() == Path(dataset).resolve():
        raise InputError(f"{page} is the dataset. Give --html another file.")


def _write_page(page: Path, report: "DiffReport") -> None:
    from tfexport.tools.diff import markup

    try:
        page.write_text(markup.page(report), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {page}: {error.strerror}. Choose another file.") from error
    log.info("Wrote %s", page)
