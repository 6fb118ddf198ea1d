"""The Inspect tab: its fields, and what its button does."""

import re
from collections.abc import Iterator
from typing import Any, get_args

import gradio as gr

from tfexport.errors import InputError, TfexportError, brief
from tfexport.options import Match
from tfexport.progress import count, log
from tfexport.tools.inspection import markup
from tfexport.tools.ui import parts
from tfexport.tools.ui.access import Settings

# A heat map has the square of this many cells.
_MOST_WORDS = 100
_MOST_CHARACTERS = 20_000


def build(settings: Settings) -> None:
    def run(name: str, match: Any, text: str, request: gr.Request) -> Iterator[tuple[str, str]]:
        """Yields the status line and the results."""
        try:
            name, words = (name or "").strip(), _words(text or "")
            if not name:
                raise InputError("Name a model, such as google-bert/bert-base-uncased.")
            yield parts.busy(f"Loading {name}"), ""
            access = settings.access(request.headers)
            inspector = access.inspector(name, None if match == "default" else match)
            yield parts.busy(f"Encoding {count(len(words), 'word')}"), ""
            view = markup.view(inspector.inspect(words))
            yield parts.status(f"Inspected {count(len(words), 'word')}."), parts.fresh(view)
        except TfexportError as error:
            yield parts.status(str(error), "alert"), ""
        except Exception as error:
            log.warning("%s: %s", type(error).__name__, brief(error))
            message = "The inspection failed. The server's terminal gives the cause."
            yield parts.status(message, "alert"), ""

    with gr.Row(equal_height=True):
        with gr.Column(scale=3):
            with gr.Row():
                hint = "org/model, a preset, a Stable Diffusion folder or an address"
                model = gr.Textbox(
                    settings.encoder, label="Model", placeholder=hint, max_lines=1, scale=3
                )
                match = gr.Dropdown(["default", *get_args(Match)], label="Match", min_width=140)
            button = gr.Button("Inspect words", variant="primary")
        with gr.Column(scale=2):
            text = gr.Textbox(label="Words, one a line", lines=4, max_lines=4)
    gr.on(
        [button.click, model.submit],
        run,
        [model, match, text],
        [parts.html(), parts.html()],
        show_progress="hidden",
        api_visibility="private",
    )


def _words(text: str) -> list[str]:
    """A space at either end stays, since it can change the tokens."""
    words = list(dict.fromkeys(line for line in re.split(r"\r?\n", text) if line.strip()))
    if len(words) > _MOST_WORDS or len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"This page takes {_MOST_WORDS} words, and {_MOST_CHARACTERS:,} characters in all. "
            "For more, use `tfexport inspect`."
        )
    return words
