"""What the tabs share."""

import secrets
from html import escape

import gradio as gr

from tfexport.tools.diff.spans import visible

STYLE = """
p.tfx-status { align-items: center; display: flex; gap: 12px; margin: 0; white-space: pre-wrap; }
p.tfx-status[role=alert] { color: light-dark(#b42318, #ff9c92); }
.tfx-status progress { accent-color: var(--primary-600); }
"""


def html(value: str = "", elem_id: str | None = None) -> gr.HTML:
    return gr.HTML(value, elem_id=elem_id, apply_default_css=False)


def fresh(content: str) -> str:
    """Under a new tag name, Gradio replaces the old content rather than patch it node by node."""
    tag = f"tfx-{secrets.token_hex(4)}"
    return f'<{tag} style="display: block">{content}</{tag}>'


def status(message: str, role: str = "status", bar: str = "") -> str:
    return f'<p class="tfx tfx-status" role="{role}">{bar}{escape(visible(message))}</p>'


def busy(message: str, share: float | None = None) -> str:
    bar = "<progress></progress>" if share is None else f'<progress value="{share}"></progress>'
    return status(f"{message}…", bar=bar)
