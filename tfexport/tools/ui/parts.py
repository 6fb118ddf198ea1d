"""Makes the components that the tabs share."""

import secrets
from typing import Any, get_args

import gradio as gr

from tfexport.format.options import Match

# The values of some components, or new values for them.
Values = dict[Any, Any]

# The options of every event. By default, Gradio would drop a click that comes while the last one is
# being answered.
EVENT: dict[str, Any] = {
    "trigger_mode": "multiple",
    "show_progress": "hidden",
    "api_visibility": "private",
}
MATCHES = ["default", *get_args(Match)]


def html(value: str = "", **options: Any) -> gr.HTML:
    """Returns an HTML component without Gradio's own styles."""
    return gr.HTML(value, apply_default_css=False, **options)


def line(label: str, hint: str, value: str = "", scale: int = 1) -> gr.Textbox:
    """Returns a text field of one line."""
    width = 100 if scale == 1 else 180
    return gr.Textbox(
        value, label=label, placeholder=hint, max_lines=1, scale=scale, min_width=width
    )


def match_field(label: str) -> gr.Dropdown:
    """Returns a drop-down list of the values of `--match`."""
    return gr.Dropdown(MATCHES, label=label, scale=1, min_width=140)


def match_of(choice: Any) -> Match | None:
    """Returns the match that a `match_field` holds, or None for the default."""
    return None if choice == "default" else choice


def script(expression: str) -> str:
    """Returns an event's JavaScript. `expression` may use its `values`, and app.js's `tfx`."""
    return f"(...values) => {expression}"


def fresh(content: str) -> str:
    """Wraps HTML in a new tag, so that Gradio replaces the old content and does not patch it."""
    tag = f"tfx-{secrets.token_hex(4)}"
    return f'<{tag} style="display: block">{content}</{tag}>'
