"""Prints the result of `tfexport inspect` in the terminal."""

from rich.cells import cell_len

from tfexport.cli.terminal import console, say
from tfexport.tools.inspection import wording
from tfexport.tools.inspection.labels import labels as labels_of
from tfexport.tools.inspection.report import FLAGS, InspectedText, Inspection, Token
from tfexport.tools.inspection.wording import quoted


def print_inspection(report: Inspection) -> None:
    say(f"{report.source}: {wording.heading(report)}", "bold")
    for note in report.notes:
        say(note, "yellow")
    for title, entries in report.sections.items():
        say(f"\n{title}", "bold underline")
        texts = [entry.text for entry in entries]
        for label, entry in zip(labels_of(texts, wording.MAX_QUOTED_LENGTH), entries, strict=True):
            _print_entry(label, entry)
    if len(report.words) > 1:
        labels = labels_of([word.text for word in report.words])
        _print_matrix("Distance between words", labels, report.distances)
        _print_matrix("Cosine similarity between words", labels, report.cosines)


def _print_entry(label: str, entry: InspectedText) -> None:
    say(f"\n{label}", "bold")
    for flag in entry.flags:
        say(f"  ! {FLAGS[flag]}", "yellow")
    lines = {
        "ids": wording.ids(entry),
        "pieces": wording.pieces(entry),
        "embedding": wording.embedding(entry),
        "from unknown": f"distance {entry.distance_from_unknown:.4f}, "
        f"cosine {entry.cosine_to_unknown:.4f}",
    }
    for label, value in lines.items():
        say(f"  {label:<14}{value}")
    for index, token in enumerate(wording.shown_tokens(entry)):
        line = wording.gap(token) if isinstance(token, int) else _with_neighbours(token)
        say(f"  {'' if index else 'neighbours':<14}{line}")


def _with_neighbours(token: Token) -> str:
    near = ", ".join(f"{quoted(x.piece)} {x.cosine:.2f}" for x in token.neighbours)
    return f"{quoted(token.piece)}: {near}"


def _print_matrix(title: str, labels: list[str], values: list[list[float]]) -> None:
    """Prints a square matrix. On a terminal, it is split into blocks of as many columns as fit."""
    say(f"\n{title}", "bold underline")
    cells = [[f"{value:.4f}" for value in row] for row in values]
    label_width = max(map(cell_len, labels))
    widths = [
        2 + max(cell_len(label), *map(len, row)) for label, row in zip(labels, cells, strict=True)
    ]
    screen = console()
    blocks = [[0]]
    for column in range(1, len(labels)):
        width = label_width + sum(widths[i] for i in (*blocks[-1], column))
        if screen.is_terminal and width > screen.width:
            blocks.append([])
        blocks[-1].append(column)
    for block in blocks:
        say()
        for label, row in zip(["", *labels], [labels, *cells], strict=True):
            shown = "".join(" " * (widths[i] - cell_len(row[i])) + row[i] for i in block)
            say(label + " " * (label_width - cell_len(label)) + shown)
