"""Defines `tfexport diff`, which compares two tokenizers."""

import io
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tfexport.cli import dataset_options as data
from tfexport.cli import html_option
from tfexport.cli.terminal import CaCert, Json, Verbose, say_json, working
from tfexport.errors import InputError
from tfexport.files import read_standard_input
from tfexport.format.options import Match

if TYPE_CHECKING:
    from tfexport.data.readers.opening import Corpus
    from tfexport.data.readers.selection import Selection


def run(
    student: Annotated[
        str,
        Argument(
            help="The first tokenizer: any source that export takes, an export's folder, or the "
            "address of a served model."
        ),
    ],
    teacher: Annotated[str, Argument(help="The second tokenizer, in any form that STUDENT takes.")],
    text: Annotated[
        list[str] | None,
        Option(help="A text to compare. It may be repeated.", show_default="standard input"),
    ] = None,
    dataset: data.Dataset = None,
    config: data.Config = None,
    split: data.Split = None,
    column: data.Column = None,
    limit: data.Limit = None,
    encoding: data.Encoding = None,
    delimiter: data.Delimiter = None,
    no_header: data.NoHeader = False,
    show: Annotated[
        int,
        Option(metavar="N", min=0, help="Show the first N texts. The summary covers all texts."),
    ] = 10,
    match: Annotated[
        Match | None,
        Option(
            help="Which tokenization the student uses. See --match in tfexport export --help.",
            show_default="the one that export would choose",
        ),
    ] = None,
    teacher_match: Annotated[
        Match | None, Option(help="The same as --match, for the teacher.")
    ] = None,
    whitespace: Annotated[
        bool, Option("--whitespace", help="Make white space visible in the terminal.")
    ] = False,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the diff to FILE as a self-contained web page."),
    ] = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show where two tokenizers split the same text differently."""
    parameters = locals()
    with working(verbose):
        from tfexport.cli import diff_view
        from tfexport.tools.diff.report import DiffReport
        from tfexport.tools.targets import open_side

        if html:
            html_option.check(html, [dataset] if dataset else [], "the dataset")
        with _corpus(text, dataset, data.selection_from(parameters)) as corpus:
            # Texts that are known beforehand may need no graph. A dataset is streamed.
            known_texts = list(corpus.texts) if dataset is None else None
            report = DiffReport(
                open_side(student, match, ca_cert, known_texts),
                open_side(teacher, teacher_match, ca_cert, known_texts),
                show,
            )
            data.compare_with_progress(report.reading(known_texts or corpus.texts), corpus)
        if html:
            from tfexport.tools.diff import markup

            html_option.write(html, markup.page(report, dataset or "", corpus.notices))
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
    """Opens the texts to compare, from `--dataset`, `--text` or standard input."""
    from tfexport.data.readers import opening

    if dataset is not None:
        if texts:
            raise InputError("Give --text or --dataset, not both.")
        return opening.open_dataset(dataset, selection)
    if not texts:
        is_piped = sys.stdin is not None and not sys.stdin.isatty()
        piped = read_standard_input() if is_piped else ""
        if not piped:
            raise InputError("Give --text or --dataset, or pipe a text in.")
        texts = [piped]
    return nullcontext(opening.corpus_of_texts(texts, selection.limit))
