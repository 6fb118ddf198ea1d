"""A form's values as a link. They follow the `#`, so that no proxy's log holds a visitor's text."""

import re
from collections.abc import Mapping
from html import escape
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import gradio as gr

from tfexport.tools.ui import parts
from tfexport.tools.ui.parts import Values

# Chat and mail programs cut longer links.
_LONGEST_TEXT = 8000


def fill_on_load(app: gr.Blocks, fields: Mapping[str, Any]) -> None:
    """A link only fills the fields. Nothing is opened until its reader asks for that."""

    def fill(fragment: str) -> Any:
        given = parse_qsl((fragment or "").removeprefix("#"), keep_blank_values=True)
        found = {fields[key]: _value(fields[key], text) for key, text in given if key in fields}
        return found or gr.skip()

    carrier = gr.Textbox(visible=False)
    app.load(fill, carrier, set(fields.values()), js="() => location.hash", **parts.EVENT)


def _value(field: Any, text: str) -> Any:
    if isinstance(field, gr.Checkbox):
        return text == "1"
    if isinstance(field, gr.Dropdown):
        return text if text in parts.MATCHES else field.value
    if isinstance(field, gr.Number) and text:
        return int(text) if re.fullmatch("[0-9]{1,13}", text) else field.value
    return text or (None if isinstance(field, gr.Number) else "")


def view(fields: Mapping[str, Any], values: Values, remark: str = "") -> str:
    """The link that gives these fields these values. A field that has none is cleared."""
    given = {}
    for key, field in fields.items():
        value = values.get(field) or ""
        text = value if isinstance(value, str) else str(int(value))
        if len(quote(text, errors="replace")) > _LONGEST_TEXT:
            remark = "The text is too long for a link, and is left out."
        elif not (isinstance(field, gr.Dropdown) and text == field.value) and (text or field.value):
            given[key] = text
    fragment = urlencode(given, errors="replace")
    return (
        f'<p class="tfx tfx-share"><a href="#{escape(fragment)}">Copy a link to this '
        f'comparison</a> <span class="tfx-note">{escape(remark)} <output></output></span></p>'
    )
