"""Writes a form's values as a link, and reads them back.

They follow the `#`, so that no proxy's log holds a visitor's text.
"""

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
    """Fills `fields` from the page's link. Nothing is opened until its reader starts a run."""

    def fill(fragment: str) -> Any:
        pairs = parse_qsl((fragment or "").removeprefix("#"), keep_blank_values=True)
        values = {fields[key]: _value(fields[key], text) for key, text in pairs if key in fields}
        return values or gr.skip()

    fragment_field = gr.Textbox(visible=False)
    take_link = parts.script("tfx.link")
    app.load(fill, fragment_field, set(fields.values()), js=take_link, **parts.EVENT)


def _value(field: Any, text: str) -> Any:
    """Returns the value that `text` in a link gives to `field`, or its default for a bad one."""
    if isinstance(field, gr.Checkbox):
        return text == "1"
    if isinstance(field, gr.Dropdown):
        return text if text in parts.MATCHES else field.value
    if isinstance(field, gr.Number):
        if not text:
            return None
        return int(text) if re.fullmatch("[0-9]{1,13}", text) else field.value
    return text


def view(fields: Mapping[str, Any], values: Values, remark: str = "") -> str:
    """Returns the HTML of a link that gives the fields these values, and clears any with none."""
    parameters = {}
    for key, field in fields.items():
        value = values.get(field) or ""
        text = value if isinstance(value, str) else str(int(value))
        is_default_choice = isinstance(field, gr.Dropdown) and text == field.value
        if len(quote(text, errors="replace")) > _LONGEST_TEXT:
            remark = "The text is too long for a link, and is left out."
        elif not is_default_choice and (text or field.value):
            parameters[key] = text
    fragment = urlencode(parameters, errors="replace")
    return (
        f'<p class="tfx tfx-share"><a href="#{escape(fragment)}">Copy a link to this '
        f'comparison</a> <span class="tfx-note">{escape(remark)} <output></output></span></p>'
    )
