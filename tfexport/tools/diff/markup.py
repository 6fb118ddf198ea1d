"""Writes a diff as HTML: fragments for the web app, and a whole page of the same fragments.

Users' text gets in only through the templates' escaping, or `escape` here.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any

from markupsafe import Markup

from tfexport.templates import templates_of
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff import wording
from tfexport.tools.diff.comparison import KINDS, Comparison
from tfexport.tools.diff.report import DiffReport
from tfexport.tools.diff.side import Side
from tfexport.tools.diff.spans import SHOWN_BYTES, character_end, spans, token_runs, visible
from tfexport.tools.diff.summary import Summary

STYLE = (files(__package__) / "assets/diff.css").read_text("utf-8")
SCRIPT = (files(__package__) / "assets/diff.js").read_text("utf-8")

# Browsers lay out only the blocks in sight. A block ends at the first line end after this many
# elements.
_BLOCK_ELEMENTS = 300
# After this many, it ends even in the middle of a line.
_MAX_BLOCK_ELEMENTS = 4 * _BLOCK_ELEMENTS
_TOKENS_PER_TOOLTIP = 40
_WHITE_SPACE = re.compile(r"[^\S\n]|\n|[\u200b\ufeff]")
_WHITE_SPACE_CLASSES = {" ": "", "\t": ' class="tab"', "\n": ' class="line"'}
# The blocks of Unicode that hold Hebrew, Arabic and the other right-to-left scripts.
_RIGHT_TO_LEFT = re.compile(
    r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
)

# The ids that a tooltip lists, with one tuple for each side.
_TooltipIds = tuple[tuple[int, ...], ...]
# One `<span>` of a text: its start and end in bytes, its CSS class, and its tooltip.
_Element = tuple[int, int, str, _TooltipIds]


def heading(facts: Sequence[tuple[str, str, str]], notices: Sequence[str] = ()) -> str:
    """Returns the heading of a result. Each fact is a label, a name and a remark."""
    return str(_templates("fragments").heading(facts, notices))


def legend() -> str:
    """Returns the key to the colours, with the switch that shows white space."""
    return str(_templates("fragments").legend())


def text_view(report: DiffReport, row: Comparison) -> str:
    """Returns the text, highlighted by group."""
    sides = {"Student": report.student, "Teacher": report.teacher}
    body = _body(row.data, _group_elements(row), sides)
    return str(_templates("fragments").text_view(row, body))


def token_view(report: DiffReport, row: Comparison) -> str:
    """Returns both token sequences, side by side."""
    sides = ("Student", report.student, row.student), ("Teacher", report.teacher, row.teacher)
    columns = []
    for role, side, tokens in sides:
        body = _body(row.data, _token_elements(row.data, tokens), {role: side})
        columns.append((role, side.name, len(tokens.ids), body))
    is_bidirectional = bool(_RIGHT_TO_LEFT.search(row.data[:SHOWN_BYTES].decode(errors="ignore")))
    return str(_templates("fragments").token_view(columns, is_bidirectional))


def summary_view(summary: Summary) -> str:
    """Returns the statistics of the corpus, as a chart and tables."""
    return str(_templates("fragments").summary_view(summary))


def page(report: DiffReport, source: str = "", notices: Sequence[str] = ()) -> str:
    """Returns a whole page with the first texts, and then those that the summary links to.

    `source` names the corpus.
    """
    digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    summary = report.totals.summary()
    head = Markup(heading(wording.subjects(summary, source), notices))
    later = [row for row in report.totals.worst if row.number > len(report.shown)]
    texts = [
        (row, Markup(text_view(report, row)), Markup(token_view(report, row)), row in later)
        for row in report.shown + later
    ]
    return str(_templates("page").page(summary, head, texts, Markup(STYLE), Markup(SCRIPT), digest))


def _group_elements(row: Comparison) -> Iterator[_Element]:
    student_ids, teacher_ids = row.student.ids.tolist(), row.teacher.ids.tolist()
    for span in spans(row):
        ids = tuple(student_ids[span.student]), tuple(teacher_ids[span.teacher])
        yield span.start, span.end, KINDS[span.kind], ids


def _token_elements(data: bytes, tokens: TokenSpans) -> Iterator[_Element]:
    ids = tokens.ids.tolist()
    for index, (start, end, run) in enumerate(token_runs(data, tokens)):
        yield start, end, "odd" if index % 2 else "even", (tuple(ids[run]),)


def _body(data: bytes, elements: Iterable[_Element], sides: dict[str, Side]) -> Markup:
    """Returns the text as blocks of `<span>`s, with the table of their tooltips.

    It is written here, as a template is several times slower for the many elements of a long text.
    """
    shown_bytes = character_end(data, SHOWN_BYTES)
    is_cut_short = shown_bytes < len(data)
    # Each distinct tooltip is stored once, and an element refers to it by its index.
    tooltips: dict[_TooltipIds, int] = {}
    blocks: list[list[str]] = [[]]
    written_bytes = 0
    for start, end, css_class, ids in elements:
        if is_cut_short and start >= shown_bytes:
            break
        if written_bytes < start:
            blocks[-1].append(_dropped(data[written_bytes:start]))
        text = data[start : min(end, shown_bytes)].decode()
        written_bytes = end
        attributes = f'class="{css_class}" data-tip="{tooltips.setdefault(ids, len(tooltips))}"'
        if len(sides) == 1 and len(ids[0]) > 1:
            attributes += f' data-tokens="{len(ids[0])}"'
        elif css_class in wording.LABELS and css_class != "one_to_one":
            attributes += ' tabindex="0"'
        if len(blocks[-1]) >= _BLOCK_ELEMENTS and "\n" in text:
            line, _, text = text.partition("\n")
            blocks[-1].append(_span(attributes, line + "\n"))
            blocks.append([])
            if not text:
                continue
        elif len(blocks[-1]) >= _MAX_BLOCK_ELEMENTS:
            blocks.append([])
        blocks[-1].append(_span(attributes, text))
    if written_bytes < shown_bytes:
        blocks[-1].append(_dropped(data[written_bytes:shown_bytes]))
    table = []
    for tooltip in tooltips:
        rows = zip(sides.values(), tooltip, strict=True)
        table.append([_tooltip_row(side, side_ids) for side, side_ids in rows])
    encoded = json.dumps({"roles": list(sides), "tips": table}, ensure_ascii=False)
    html_blocks = [Markup("".join(block)) for block in blocks if block]
    return _templates("fragments").body(html_blocks, encoded)


def _tooltip_row(side: Side, ids: tuple[int, ...]) -> list[Any]:
    """Returns how many tokens there are, and the first ones' pieces and ids."""
    first = ids[:_TOKENS_PER_TOOLTIP]
    return [len(ids), [visible(piece) for piece in side.pieces(first)], first]


def _span(attributes: str, text: str) -> str:
    return f"<span {attributes}>{_marked(text)}</span>"


def _dropped(data: bytes) -> str:
    """Returns the element for bytes that no token covers."""
    return _span('class="dropped"', data.decode())


def _marked(text: str) -> str:
    """Escapes `text`, and wraps each white-space character so that the style can reveal it."""
    return _WHITE_SPACE.sub(_white_space, escape(visible(text)))


def _white_space(match: re.Match[str]) -> str:
    attributes = _WHITE_SPACE_CLASSES.get(match[0], ' class="other"')
    return f"<i{attributes}>{match[0]}</i>"


@cache
def _templates(name: str) -> Any:
    """Returns the macros of the template `name`, as attributes."""
    environment = templates_of(__package__)
    environment.filters |= {"visible": visible, "marked": lambda text: Markup(_marked(text))}
    environment.globals["wording"] = wording
    return environment.get_template(f"{name}.html").module
