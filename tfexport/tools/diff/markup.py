"""The HTML of a diff: fragments for the web app, and one whole page made of the same fragments.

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
# elements, or in the middle of a line after four times as many.
_BLOCK = 300
_TOKENS_A_TIP = 40
_WHITE_SPACE = re.compile(r"[^\S\n]|\n|[\u200b\ufeff]")
_WHITE_SPACE_CLASSES = {" ": "", "\t": ' class="tab"', "\n": ' class="line"'}
# The blocks of Unicode that hold Hebrew, Arabic and the other right-to-left scripts.
_RIGHT_TO_LEFT = re.compile(
    r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
)

# The start and end in bytes, the class, and the tooltip's rows.
_Element = tuple[int, int, str, tuple[Any, ...]]


def heading(facts: Sequence[tuple[str, str, str]], notices: Sequence[str] = ()) -> str:
    """What a result is of. Each fact is a label, a name and a remark."""
    return str(_templates("fragments").heading(facts, notices))


def legend() -> str:
    return str(_templates("fragments").legend())


def text_view(report: DiffReport, row: Comparison) -> str:
    """The text, highlighted by group."""
    ours, theirs = row.student.ids.tolist(), row.teacher.ids.tolist()
    elements = (
        (s.start, s.end, KINDS[s.kind], (tuple(ours[s.student]), tuple(theirs[s.teacher])))
        for s in spans(row)
    )
    body = _body(row.data, elements, {"Student": report.student, "Teacher": report.teacher})
    return str(_templates("fragments").text_view(row, body))


def token_view(report: DiffReport, row: Comparison) -> str:
    """Both token sequences, side by side."""
    sides = ("Student", report.student, row.student), ("Teacher", report.teacher, row.teacher)
    columns = [
        (role, side.name, len(tokens.ids), _body(row.data, _runs(row.data, tokens), {role: side}))
        for role, side, tokens in sides
    ]
    is_bidirectional = bool(_RIGHT_TO_LEFT.search(row.data[:SHOWN_BYTES].decode(errors="ignore")))
    return str(_templates("fragments").token_view(columns, is_bidirectional))


def summary_view(summary: Summary) -> str:
    return str(_templates("fragments").summary_view(summary))


def page(report: DiffReport, source: str = "", notices: Sequence[str] = ()) -> str:
    """The first texts, and then those that the summary links to. `source` names the corpus."""
    digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    summary = report.totals.summary()
    head = Markup(heading(wording.subjects(summary, source), notices))
    later = [row for row in report.totals.worst if row.number > len(report.shown)]
    texts = [
        (row, Markup(text_view(report, row)), Markup(token_view(report, row)), row in later)
        for row in report.shown + later
    ]
    return str(_templates("page").page(summary, head, texts, Markup(STYLE), Markup(SCRIPT), digest))


def _runs(data: bytes, tokens: TokenSpans) -> Iterator[_Element]:
    ids = tokens.ids.tolist()
    for index, (start, end, run) in enumerate(token_runs(data, tokens)):
        yield start, end, "odd" if index % 2 else "even", (tuple(ids[run]),)


def _body(data: bytes, elements: Iterable[_Element], sides: dict[str, Side]) -> Markup:
    """Written here, as a template is several times slower for the many elements of a long text."""
    shown = character_end(data, SHOWN_BYTES)
    tips: dict[tuple[Any, ...], int] = {}
    blocks: list[list[str]] = [[]]
    done = 0
    for start, end, kind, ids in elements:
        if start >= shown < len(data):
            break
        if done < start:
            blocks[-1].append(_dropped(data[done:start]))
        text, done = data[start : min(end, shown)].decode(), end
        attributes = f'class="{kind}" data-tip="{tips.setdefault(ids, len(tips))}"'
        if len(sides) == 1 and len(ids[0]) > 1:
            attributes += f' data-tokens="{len(ids[0])}"'
        elif kind in wording.LABELS and kind != "one_to_one":
            attributes += ' tabindex="0"'
        if len(blocks[-1]) >= _BLOCK and "\n" in text:
            line, _, text = text.partition("\n")
            blocks[-1].append(_span(attributes, line + "\n"))
            blocks.append([])
            if not text:
                continue
        elif len(blocks[-1]) >= 4 * _BLOCK:
            blocks.append([])
        blocks[-1].append(_span(attributes, text))
    if done < shown:
        blocks[-1].append(_dropped(data[done:shown]))
    table = [[_tip(side, one) for side, one in zip(sides.values(), t, strict=True)] for t in tips]
    encoded = json.dumps({"roles": list(sides), "tips": table}, ensure_ascii=False)
    return _templates("fragments").body([Markup("".join(b)) for b in blocks if b], encoded)


def _tip(side: Side, ids: tuple[int, ...]) -> list[Any]:
    """How many tokens there are, and the first ones' pieces and ids."""
    first = ids[:_TOKENS_A_TIP]
    return [len(ids), [visible(piece) for piece in side.pieces(first)], first]


def _span(attributes: str, text: str) -> str:
    return f"<span {attributes}>{_marked(text)}</span>"


def _dropped(data: bytes) -> str:
    return _span('class="dropped"', data.decode())


def _marked(text: str) -> str:
    """Escaped, with each white-space character in an element that the style sheet can reveal."""
    return _WHITE_SPACE.sub(_white_space, escape(visible(text)))


def _white_space(found: re.Match[str]) -> str:
    attributes = _WHITE_SPACE_CLASSES.get(found[0], ' class="other"')
    return f"<i{attributes}>{found[0]}</i>"


@cache
def _templates(name: str) -> Any:
    environment = templates_of(__package__)
    environment.filters |= {"visible": visible, "marked": lambda text: Markup(_marked(text))}
    environment.globals["wording"] = wording
    return environment.get_template(f"{name}.html").module
