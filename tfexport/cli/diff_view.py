"""Prints a diff in the terminal. The table under each text says in words what the colours show."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tfexport.cli.terminal import console
from tfexport.progress import count
from tfexport.tools.diff import wording
from tfexport.tools.diff.comparison import KINDS, Comparison
from tfexport.tools.diff.report import DiffReport
from tfexport.tools.diff.spans import SHOWN_BYTES, GroupSpan, character_end, spans, visible
from tfexport.tools.diff.summary import Summary

# Each kind of group has two shades, so that neighbours of one kind stay apart. The hues survive on
# a terminal with 16 colours.
_STYLES = {
    "one_to_one": ("", ""),
    "student_split": ("color(16) on color(214)", "color(16) on color(221)"),
    "teacher_split": ("color(16) on color(75)", "color(16) on color(117)"),
    "both_split": ("color(16) on color(177)", "color(16) on color(171)"),
    "one_sided": ("color(16) on color(250)", "color(16) on color(250)"),
}
_WHITESPACE_MARKS = str.maketrans({" ": "·", "\t": "→", "\n": "↵"})
_MAX_SPANS_PER_TEXT = 12
_MAX_CELL_WIDTH = 40
_FULL_BAR_WIDTH = 30


def print_report(report: DiffReport, with_texts: bool, whitespace: bool) -> None:
    """Prints the summary. With `with_texts`, the texts that the report kept come before it."""
    out = console()
    summary = report.totals.summary()
    if with_texts:
        for row in report.shown:
            title = f"Text {row.number:,} of {summary.texts:,}"
            out.print(Text.assemble((title, "bold"), "  ", (wording.counts(row), "dim")))
            _print_text(out, row, whitespace)
            _print_spans(out, report, row)
            out.print()
    _print_summary(out, summary)


def _print_text(out: Console, row: Comparison, whitespace: bool) -> None:
    """Prints the start of a text, with a colour on each span where the tokenizers disagree."""
    shown_end = character_end(row.data, SHOWN_BYTES)
    parts = []
    position = 0
    shown_spans = takewhile(lambda span: span.start < shown_end, spans(row, only_disagreeing=True))
    for index, span in enumerate(shown_spans):
        end = min(span.end, shown_end)
        parts.append((row.data[position : span.start], ""))
        parts.append((row.data[span.start : end], _STYLES[KINDS[span.kind]][index % 2]))
        position = end
    parts.append((row.data[position:shown_end], ""))
    lines = [Text()]
    for data, style in parts:
        for index, line in enumerate(visible(data.decode()).split("\n")):
            if index:
                lines[-1].append("↵" if whitespace or style else "", style)
                lines.append(Text())
            lines[-1].append(line.translate(_WHITESPACE_MARKS) if whitespace else line, style)
    if not lines[-1]:
        lines.pop()
    # The margin keeps a text from passing for the program's own output.
    for styled_line in lines:
        out.print(Text.assemble(("  │ ", "dim"), styled_line))
    if note := wording.cut_short(row):
        out.print(Text(f"  {note}", "dim"))


def _print_spans(out: Console, report: DiffReport, row: Comparison) -> None:
    """Prints a table of a text's distinct disagreeing spans, with each side's tokens."""
    distinct: dict[bytes, GroupSpan] = {}
    for span in spans(row, only_disagreeing=True):
        distinct.setdefault(row.data[span.start : span.end], span)
    rows = [
        (
            Text(wording.LABELS[KINDS[span.kind]], _STYLES[KINDS[span.kind]][0]),
            _span_cell(data.decode()),
            _pieces_cell(report.student.pieces(row.student.ids[span.student].tolist())),
            _pieces_cell(report.teacher.pieces(row.teacher.ids[span.teacher].tolist())),
        )
        for data, span in list(distinct.items())[:_MAX_SPANS_PER_TEXT]
    ]
    if rows:
        _print_table(out, ("", "Span", "Student", "Teacher"), rows)
    if (more := len(distinct) - len(rows)) > 0:
        out.print(Text(f"  and {count(more, 'other span')}", "dim"))


def _print_summary(out: Console, summary: Summary) -> None:
    out.print(Text.assemble(("Summary", "bold"), "  ", (wording.size(summary), "dim")))
    sides = [[_one_line(cell) for cell in row] for row in wording.side_rows(summary)]
    _print_table(out, ("", "Student", "Teacher"), sides)
    out.print()
    shares = [
        (
            Text(wording.LABELS[kind], _STYLES[kind][0]),
            f"{share.groups:,}",
            f"{share.share:.1%}",
            "█" * round(_FULL_BAR_WIDTH * share.share),
        )
        for kind, share in wording.shares(summary).items()
    ]
    _print_table(out, ("", "Groups", "Share", ""), shares, right_aligned=(1, 2))
    if summary.frequent_spans:
        out.print(Text("\nSpans that disagree most often", "bold"))
        frequent = [
            (
                wording.times(span),
                _span_cell(span.text),
                _pieces_cell(span.student_pieces),
                _pieces_cell(span.teacher_pieces),
            )
            for span in summary.frequent_spans
        ]
        _print_table(out, ("Times", "Span", "Student", "Teacher"), frequent, right_aligned=(0,))
    if summary.worst_texts and summary.texts > 1:
        out.print(Text("\nTexts that disagree most", "bold"))
        rows = [
            (
                f"{text.number:,}",
                f"{text.share:.0%}",
                f"{text.disagreeing:,} of {text.groups:,}",
                _fit_cell(_one_line(text.preview)),
            )
            for text in summary.worst_texts
        ]
        _print_table(out, ("Text", "Share", "Groups", "Start"), rows, right_aligned=(0, 1, 2))


def _print_table(
    out: Console,
    header: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    right_aligned: Sequence[int] = (),
) -> None:
    """Prints a table whose lines are as wide as they need to be.

    Rich's tables would cut cells to 80 columns in a pipe. `right_aligned` holds column indices.
    """
    table = [[Text(cell, "dim") for cell in header]]
    for cells in rows:
        table.append([Text.assemble(cell) for cell in cells])
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell.cell_len)
            if index in right_aligned:
                line += Text.assemble("  ", padding, cell)
            else:
                line += Text.assemble("  ", cell, padding)
        line.rstrip()
        out.print(line)


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "↵").replace("\t", "→")


def _span_cell(text: str) -> str:
    return _fit_cell(visible(text).translate(_WHITESPACE_MARKS))


def _pieces_cell(pieces: list[str]) -> str:
    return (
        _fit_cell(" ".join(visible(piece).translate(_WHITESPACE_MARKS) for piece in pieces))
        or "(no token)"
    )


def _fit_cell(text: str) -> str:
    if cell_len(text) <= _MAX_CELL_WIDTH:
        return text
    cut = Text(text)
    cut.truncate(_MAX_CELL_WIDTH, overflow="ellipsis")
    return cut.plain
