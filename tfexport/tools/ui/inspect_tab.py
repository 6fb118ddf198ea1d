"""Lays out the Inspect tab's fields, and connects its button."""

import re
from typing import Any

import gradio as gr

from tfexport.errors import InputError
from tfexport.progress import count
from tfexport.tools.diff.markup import heading
from tfexport.tools.inspection import markup
from tfexport.tools.ui import parts
from tfexport.tools.ui.access import Access, Settings
from tfexport.tools.ui.monitor import Monitor
from tfexport.tools.ui.parts import Values
from tfexport.tools.ui.runs import Result, Run

# A heat map has a cell for each pair of words, so their number is bounded.
_MOST_WORDS = 100
_MOST_CHARACTERS = 20_000


def build(settings: Settings) -> dict[str, Any]:
    """Lays out the tab in the current Gradio block, and returns its fields by their names."""
    with gr.Row(equal_height=True):
        with gr.Column(scale=3, min_width=280):
            with gr.Row():
                hint = "org/model, a preset, a Stable Diffusion folder or an address"
                model = parts.line("Model", hint, settings.encoder, scale=3)
                match = parts.match_field("Match")
            button = gr.Button("Inspect words", variant="primary")
        with gr.Column(scale=2, min_width=280):
            hint = "Shift+Enter inspects them."
            text = gr.Textbox(label="Words, one a line", placeholder=hint, lines=4, max_lines=4)
    monitor = Monitor(settings)
    view = parts.html()

    def inspect(values: Values, access: Access, run: Run) -> Result:
        name = (values[model] or "").strip()
        words, notices = _words(values[text] or "")
        if not name:
            raise InputError("Name a model, such as google-bert/bert-base-uncased.")
        run.step(f"Loading {name}")
        inspector = access.inspector(name, parts.match_of(values[match]), run.acquire)
        size = count(len(words), "word")
        run.step(f"Encoding {size}")
        with run.computing(name):
            report = inspector.inspect(words)
        facts = [("Model", name, f"match {inspector.match}"), ("Texts", "Your own words", size)]
        shown = parts.fresh(heading(facts, notices) + markup.view(report))
        return Result(f"Inspected {size}.", {view: shown})

    triggers = [button.click, model.submit, text.submit]
    monitor.on(triggers, inspect, {model, match, text}, lambda: {view: ""})
    return {"model": model, "model_match": match, "words": text}


def _words(text: str) -> tuple[list[str], list[str]]:
    """Returns the words and any notice. Outer spaces stay, since they can change the tokens."""
    lines = [line for line in re.split(r"\r?\n", text) if line]
    words = list(dict.fromkeys(filter(str.strip, lines)))
    if len(words) > _MOST_WORDS or len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"This page takes {_MOST_WORDS} words, and {_MOST_CHARACTERS:,} characters in all. "
            "For more, use `tfexport inspect`."
        )
    if left_out := len(lines) - len(words):
        return words, [f"Left out {count(left_out, 'line')} with a repeated word or only spaces."]
    return words, []
