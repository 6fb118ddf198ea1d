"""Renders an inspection as HTML. Users' text gets in only through the template's escaping."""

import heapq
from collections import defaultdict
from importlib.resources import files
from itertools import combinations
from typing import Any

from markupsafe import Markup

from tfexport.templates import templates_of
from tfexport.tools.diff.markup import STYLE as DIFF_STYLE
from tfexport.tools.diff.markup import digest_of
from tfexport.tools.inspection import wording
from tfexport.tools.inspection.labels import labels
from tfexport.tools.inspection.report import FLAGS, Inspection

STYLE = (files(__package__) / "assets/inspection.css").read_text("utf-8")
SCRIPT = (files(__package__) / "assets/inspection.js").read_text("utf-8")

# With more words than this, a heat map's cells are too small for their numbers.
_MAX_NUMBERED_WORDS = 16
_MAX_NEAREST_PAIRS = 8
_LONG_LABEL_LENGTH = 40
_TEMPLATES = templates_of(__package__)


def view(report: Inspection) -> str:
    """Returns the inspection as a fragment of HTML, for a page or for the web app."""
    texts = [word.text for word in report.words]
    # Words with the same ids are one word to the model, so only the first stands in the pairs.
    by_ids = defaultdict(list)
    for index, word in enumerate(report.words):
        by_ids[tuple(word.token_ids)].append(index)
    pairs = combinations((first for first, *_ in by_ids.values()), 2)
    flagged = {
        flag: [i for i, word in enumerate(report.words) if flag in word.flags] for flag in FLAGS
    }
    return _TEMPLATES.get_template("inspection.html").render(
        report=report,
        wording=wording,
        flags=FLAGS,
        whole=[f"'{wording.escaped(text)}'" for text in texts],
        short=labels(texts),
        long=labels(texts, _LONG_LABEL_LENGTH),
        titles=dict(zip(texts, labels(texts, wording.MAX_QUOTED_LENGTH), strict=True)),
        same_ids=[indices for indices in by_ids.values() if len(indices) > 1],
        flagged={flag: words for flag, words in flagged.items() if words},
        flagged_first=sorted(report.words, key=lambda word: not word.flags),
        pairs=heapq.nsmallest(
            _MAX_NEAREST_PAIRS, pairs, lambda pair: report.distances[pair[0]][pair[1]]
        ),
        numbered=len(texts) <= _MAX_NUMBERED_WORDS,
        distances=_heat_map(report.distances, near_is_high=False),
        cosines=_heat_map(report.cosines, near_is_high=True),
    )


def page(report: Inspection) -> str:
    """Returns the inspection as a whole page, which needs no network."""
    return _TEMPLATES.get_template("page.html").render(
        source=wording.escaped(report.source),
        style=Markup(DIFF_STYLE + STYLE),
        script=Markup(SCRIPT),
        digest=digest_of(SCRIPT),
        view=Markup(view(report)),
    )


def _heat_map(values: list[list[float]], near_is_high: bool) -> dict[str, Any]:
    """Pairs each value of a symmetric matrix with its heat.

    Heat runs from 0 for the farthest pair to 1 for the nearest. The diagonal sets neither.
    """
    pairs = [value for index, row in enumerate(values) for value in row[:index]] or [0.0]
    near, far = sorted((min(pairs), max(pairs)), reverse=near_is_high)

    def heat(value: float) -> float:
        return (value - far) / (near - far) if near != far else 0.5

    rows = [[(value, heat(value)) for value in row] for row in values]
    return {"rows": rows, "near": near, "far": far}
