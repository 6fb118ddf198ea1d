"""A diff in the terminal. The list under each text says in words what the colours show."""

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

# Two shades each, so that neighbours of one kind stay apart. The hues survive in 16 colours.
_STYLES = {
    "one_to_one": ("", ""),
    "student_split": ("color(16) on color(214)", "color(16) on color(221)"),
    "teacher_split": ("color(16) on color(75)", "color(16) on color(117)"),
    "both_split": ("color(16) on color(177)", "color(16) on color(171)"),
    "one_sided": ("color(16) on color(250)", "color(16) on color(250)"),
}
_MARKS = str.maketrans({" ": "·", "\t": "→", "\n": "↵"})
_SPANS_A_TEXT = 12
_WIDEST_CELL = 40
_BAR = 30


def print_report(report: DiffReport, with_texts: bool, whitespace: bool) -> None:
    out, summary = console(), report.totals.summary()
    for row in report.shown if with_texts else ():
        title = f"Text {row.number:,} of {summary.texts:,}"
        out.print(Text.assemble((title, "bold"), "  ", (wording.counts(row), "dim")))
        _print_text(out, row, whitespace)
        _print_spans(out, report, row)
        out.print()
    _print_summary(out, summary)


def _print_text(out: Console, row: Comparison, whitespace: bool) -> None:
    shown = character_end(row.data, SHOWN_BYTES)
    parts, done = [], 0
    within = takewhile(lambda span: span.start < shown, spans(row, only_disagreeing=True))
    for index, span in enumerate(within):
        end = min(span.end, shown)
        parts.append((row.data[done : span.start], ""))
        parts.append((row.data[span.start : end], _STYLES[KINDS[span.kind]][index % 2]))
        done = end
    lines = [Text()]
    for data, style in (*parts, (row.data[done:shown], "")):
        for index, line in enumerate(visible(data.decode()).split("\n")):
            if index:
                lines[-1].append("↵" if whitespace or style else "", style)
                lines.append(Text())
            lines[-1].append(line.translate(_MARKS) if whitespace else line, style)
    # The margin keeps a text from passing for the program's own output.
    for one in lines if lines[-1] else lines[:-1]:
        out.print(Text.assemble(("  │ ", "dim"), one))
    if note := wording.cut_short(row):
        out.print(Text(f"  {note}", "dim"))


def _print_spans(out: Console, report: DiffReport, row: Comparison) -> None:
    distinct: dict[bytes, GroupSpan] = {}
    for span in spans(row, only_disagreeing=True):
        distinct.setdefault(row.data[span.start : span.end], span)
    rows = [
        (
            Text(wording.LABELS[KINDS[span.kind]], _STYLES[KINDS[span.kind]][0]),
            _sample(data.decode()),
            _pieces(report.student.pieces(row.student.ids[span.student].tolist())),
            _pieces(report.teacher.pieces(row.teacher.ids[span.teacher].tolist())),
        )
        for data, span in list(distinct.items())[:_SPANS_A_TEXT]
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
            "█" * round(_BAR * share.share),
        )
        for kind, share in wording.shares(summary).items()
    ]
    _print_table(out, ("", "Groups", "Share", ""), shares, numbers=(1, 2))
    if summary.frequent_spans:
        out.print(Text("\nSpans that disagree most often", "bold"))
        frequent = [
            (wording.times(s), _sample(s.text), *map(_pieces, (s.student_pieces, s.teacher_pieces)))
            for s in summary.frequent_spans
        ]
        _print_table(out, ("Times", "Span", "Student", "Teacher"), frequent, numbers=(0,))
    if summary.worst_texts and summary.texts > 1:
        out.print(Text("\nTexts that disagree most", "bold"))
        worst = [
            (f"{t.number:,}", f"{t.share:.0%}", f"{t.disagreeing:,} of {t.groups:,}", t.preview)
            for t in summary.worst_texts
        ]
        rows = [(*figures, _short(_one_line(preview))) for *figures, preview in worst]
        _print_table(out, ("Text", "Share", "Groups", "Start"), rows, numbers=(0, 1, 2))


def _print_table(
    out: Console,
    header: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    numbers: Sequence[int] = (),
) -> None:
    """Lines are as wide as they need: Rich's tables would cut cells to 80 columns in a pipe."""
    table = [[Text(cell, "dim") for cell in header], *([Text.assemble(c) for c in r] for r in rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell.cell_len)
            line += Text.assemble("  ", *((padding, cell) if index in numbers else (cell, padding)))
        line.rstrip()
        out.print(line)


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "↵").replace("\t", "→")


def _sample(text: str) -> str:
    return _short(visible(text).translate(_MARKS))


def _pieces(pieces: list[str]) -> str:
    return _short(" ".join(visible(piece).translate(_MARKS) for piece in pieces)) or "(no token)"


def _short(text: str) -> str:
    if cell_len(text) <= _WIDEST_CELL:
        return text
    cut = Text(text)
    cut.truncate(_WIDEST_CELL, overflow="ellipsis")
    return cut.plain
