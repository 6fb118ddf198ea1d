"""The HTML of an inspection. Users' text gets in only through the template's escaping."""

from importlib.resources import files
from typing import Any

from tfexport.templates import templates_of
from tfexport.tools.inspection import wording
from tfexport.tools.inspection.report import FLAGS, Inspection

STYLE = (files(__package__) / "assets/inspection.css").read_text("utf-8")

# With more words than this, a heat map's cells are too small for their numbers.
_MOST_NUMBERED = 16
_TEMPLATES = templates_of(__package__)


def view(report: Inspection) -> str:
    return _TEMPLATES.get_template("inspection.html").render(
        report=report,
        wording=wording,
        flags=FLAGS,
        numbered=len(report.words) <= _MOST_NUMBERED,
        distances=_heat_map(report.distances, near_is_high=False),
        cosines=_heat_map(report.cosines, near_is_high=True),
    )


def _heat_map(values: list[list[float]], near_is_high: bool) -> dict[str, Any]:
    """Heat runs from 0 for the farthest pair to 1 for the nearest. The diagonal has no say."""
    pairs = [value for index, row in enumerate(values) for value in row[:index]] or [0.0]
    near, far = sorted((min(pairs), max(pairs)), reverse=near_is_high)
    rows = [[(v, (v - far) / (near - far) if near != far else 0.5) for v in row] for row in values]
    return {"rows": rows, "near": near, "far": far}
