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
from urllib.parse import quote

import regex
from markupsafe import Markup

from tfexport.templates import templates_of
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff import wording
from tfexport.tools.diff.comparison import KINDS, Comparison
from tfexport.tools.diff.report import DiffReport
from tfexport.tools.diff.side import Side
from tfexport.tools.diff.spans import SHOWN_BYTES, character_end, spans, token_runs, visible
from tfexport.tools.diff.summary import Summary

# Up to this many tokens of one element are counted in a picture. See `_count_pictures`.
_MOST_PICTURED = 20


def _count_pictures() -> str:
    """Returns the CSS that draws each count of tokens as a background, in right-to-left text.

    There, any box for the count would stand between the digits of a number, and reverse them.
    """

    def rule(selector: str, label: str) -> str:
        width = 6 * len(label)
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 10"><text y="9" '
            f'font-size="10" font-family="monospace" fill="COLOR">{label}</text></svg>'
        )
        light, dark = (quote(svg.replace("COLOR", color)) for color in ("#1c2028", "#e8eaf0"))
        return (
            f'{selector} {{ --light-count: url("data:image/svg+xml,{light}"); '
            f'--dark-count: url("data:image/svg+xml,{dark}"); '
            f"--count-width: {5 * len(label)}px; }}\n"
        )

    rules = [
        rule(f'.bidirectional [data-tokens="{n}"]', f"×{n}") for n in range(2, _MOST_PICTURED + 1)
    ]
    return "".join([rule(".bidirectional [data-tokens]", f">{_MOST_PICTURED}"), *rules])


STYLE = (files(__package__) / "assets/diff.css").read_text("utf-8") + _count_pictures()
SCRIPT = (files(__package__) / "assets/diff.js").read_text("utf-8")

# The script draws the elements of only the blocks in sight. A block ends at the first line end
# after this many elements.
_BLOCK_ELEMENTS = 300
# After this many, it ends even in the middle of a line.
_MAX_BLOCK_ELEMENTS = 4 * _BLOCK_ELEMENTS
_TOKENS_PER_TOOLTIP = 40
_WHITE_SPACE = re.compile(r"[^\S\n]|\n|[\u200b\ufeff]")
_WHITE_SPACE_CLASSES = {" ": "", "\t": ' class="tab"', "\n": ' class="line"'}
# This finds only our own tags, since users' text is escaped.
_TAG = re.compile("<[^>]*>")
_GRAPHEME = regex.compile(r"\X")
_EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Regional_Indicator}\u20e3]")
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
    summary = report.totals.summary()
    head = Markup(heading(wording.subjects(summary, source), notices))
    later = [row for row in report.totals.worst if row.number > len(report.shown)]
    texts = [
        (row, Markup(text_view(report, row)), Markup(token_view(report, row)), row in later)
        for row in report.shown + later
    ]
    assets = Markup(STYLE), Markup(SCRIPT), digest_of(SCRIPT)
    return str(_templates("page").page(summary, head, texts, *assets))


def digest_of(script: str) -> str:
    """Returns the hash by which a page's Content Security Policy allows its one script."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _group_elements(row: Comparison) -> Iterator[_Element]:
    student_ids, teacher_ids = row.student.ids.tolist(), row.teacher.ids.tolist()
    for span in spans(row):
        ids = tuple(student_ids[span.student]), tuple(teacher_ids[span.teacher])
        yield span.start, span.end, KINDS[span.kind], ids


def _token_elements(data: bytes, tokens: TokenSpans) -> Iterator[_Element]:
    """Yields an element for each run of tokens, and joins the runs that are drawn as one sign."""
    ids = tokens.ids.tolist()
    inside_signs = _inside_signs(data)
    runs: list[tuple[int, int, tuple[int, ...]]] = []
    for start, end, run in token_runs(data, tokens):
        earlier: tuple[int, ...] = ()
        if runs and start in inside_signs and runs[-1][1] == start:
            start, _, earlier = runs.pop()
        runs.append((start, end, (*earlier, *ids[run])))
    for index, (start, end, run_ids) in enumerate(runs):
        yield start, end, "odd" if index % 2 else "even", (run_ids,)


def _inside_signs(data: bytes) -> set[int]:
    """Returns the byte offsets inside joined emoji, and before the marks on right-to-left letters.

    What follows such a place has no width of its own, in which to show its colour and its count.
    """
    offsets: set[int] = set()
    start = 0
    for sign in _GRAPHEME.findall(data[: character_end(data, SHOWN_BYTES)].decode()):
        end = start + len(sign.encode())
        if len(sign) > 1 and (_EMOJI.search(sign) or _RIGHT_TO_LEFT.match(sign)):
            offsets.update(range(start + 1, end))
        start = end
    return offsets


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
    first, *later = ["".join(block) for block in blocks if block] or [""]
    # A later block starts as its plain text, which is enough to scroll, search and copy.
    undrawn = [(block, Markup(_TAG.sub("", block))) for block in later]
    return _templates("fragments").body(Markup(first), undrawn, encoded)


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
