"""The Diff tab: its fields, and what its buttons do."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from tfexport.corpus.opening import Corpus, of_texts, open_dataset
from tfexport.corpus.selection import Selection
from tfexport.errors import InputError, TfexportError, brief
from tfexport.options import Match, check_count
from tfexport.progress import count, log
from tfexport.tools.diff import markup
from tfexport.tools.diff.report import DiffReport
from tfexport.tools.ui import parts
from tfexport.tools.ui.access import Access, Settings

STYLE = """
#upload button .wrap { flex-direction: row; font-size: 13px; gap: 4px; padding-top: 20px; }
#upload .icon-wrap { display: none; }
#position { align-self: center; font-weight: 600; text-align: center; white-space: nowrap; }
"""
_MOST_SHOWN = 1000
_RUNS_AT_ONCE = 4

# The values of some components, or new values for them.
Values = dict[Any, Any]


@dataclass
class _Pages:
    """One visitor's last comparison."""

    report: DiffReport
    index: int = 0


class _Tab:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pages = gr.State()
        self._lay_out_sides()
        self._lay_out_texts()
        self._lay_out_results()

    def _lay_out_sides(self) -> None:
        self._sides = {}
        settings, matches = self._settings, ["default", *get_args(Match)]
        with gr.Row():
            for role, name in ("Student", settings.student), ("Teacher", settings.teacher):
                hint = "gpt2_base_en, org/model, a folder or an address"
                self._sides[role.lower()] = (
                    gr.Textbox(name, label=role, placeholder=hint, max_lines=1, scale=3),
                    gr.Dropdown(matches, label=f"{role}'s match", scale=1, min_width=140),
                )

    def _lay_out_texts(self) -> None:
        def field(label: str, hint: str, value: str = "", scale: int = 1) -> gr.Textbox:
            return gr.Textbox(
                value, label=label, placeholder=hint, max_lines=1, scale=scale, min_width=100
            )

        with gr.Row(equal_height=True):
            with gr.Column(scale=3):
                with gr.Row():
                    hint = "org/name, a file or a folder"
                    self._dataset = field("Dataset", hint, self._settings.dataset, scale=3)
                    self._config = field("Config", "default")
                    self._split = field("Split", "train")
                    self._column = field("Column", "text")
                with gr.Row(equal_height=True):
                    self._upload = gr.File(label="Or a file", height=92, scale=2, elem_id="upload")
                    self._limit = gr.Number(1000, label="Texts to read", min_width=100)
                    self._show = gr.Number(10, label="Texts to show", min_width=100)
            with gr.Column(scale=2):
                hint = "Type or paste a text"
                self._text = gr.Textbox(
                    label="Your own text", placeholder=hint, lines=6, max_lines=6
                )
        with gr.Row():
            self._load = gr.Button("Load dataset", variant="primary", scale=3)
            self._compare = gr.Button("Compare my text", variant="primary", scale=2)
        with gr.Row(equal_height=True):
            self._status = parts.html(elem_id="status")
            self._stop = gr.Button("Stop", size="sm", scale=0, visible=False)

    def _lay_out_results(self) -> None:
        with gr.Column(visible=False) as self._results:
            with gr.Row():
                self._previous = gr.Button("Previous", size="md", min_width=80)
                self._position = parts.html(elem_id="position")
                self._next = gr.Button("Next", size="md", min_width=80)
            parts.html(markup.legend())
            self._groups = parts.html()
            with gr.Accordion("Tokens side by side", open=False):
                self._tokens = parts.html()
            self._summary = parts.html()

    def connect(self) -> None:
        sides = {field for pair in self._sides.values() for field in pair}
        dataset = {self._dataset, self._config, self._split, self._column, self._upload}
        dataset |= {self._limit, self._show}
        page = {self._previous, self._position, self._next, self._groups, self._tokens}
        outputs = page | {self._pages, self._status, self._stop, self._results, self._summary}
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
        loading = [self._load.click, self._dataset.submit]
        run = quiet | {"concurrency_limit": _RUNS_AT_ONCE}
        runs = [
            gr.on(loading, self._run, sides | dataset, outputs, **run),
            self._compare.click(self._run, sides | {self._text}, outputs, **run),
        ]
        self._stop.click(self._stopped, None, {self._status, self._stop}, cancels=runs, **quiet)
        # Whichever of the two was given last counts.
        self._dataset.change(_upload_beside, self._dataset, self._upload, **quiet)
        self._upload.upload(None, None, self._dataset, js="() => ''", **quiet)
        for button, turn in (self._previous, self._back), (self._next, self._forward):
            button.click(turn, self._pages, page, trigger_mode="multiple", **quiet)

    def _run(self, values: Values, request: gr.Request) -> Iterator[Values]:
        """Each yield shows progress, and is a point where Stop takes effect."""
        access = self._settings.access(request.headers)
        try:
            yield from self._steps(values, access)
        except TfexportError as error:
            yield self._failed(re.sub(r"--(column|config|split)\b", _as_field, str(error)))
        except Exception as error:
            log.warning("%s: %s", type(error).__name__, brief(error))
            yield self._failed("The comparison failed. The server's terminal gives the cause.")

    def _steps(self, values: Values, access: Access) -> Iterator[Values]:
        names = {role: (values[name] or "").strip() for role, (name, _) in self._sides.items()}
        if missing := [role for role, name in names.items() if not name]:
            raise InputError(f"Name a {' and a '.join(missing)}, such as gpt2_base_en.")
        show = _whole("Texts to show", values.get(self._show, 1), _MOST_SHOWN)
        yield self._busy("Reading the texts")
        with self._corpus(values, access) as corpus:
            sides = []
            for role, (_, match) in self._sides.items():
                yield self._busy(f"Loading the {role}, {names[role]}")
                chosen = None if values[match] == "default" else values[match]
                sides.append(access.side(names[role], chosen))
            report = DiffReport(sides[0], sides[1], show)
            yield self._busy("Comparing")
            for done in report.reading(corpus.texts):
                yield self._busy(f"Compared {count(done, 'text')}", corpus.share_done(done))
        pages, note = _Pages(report), f"Compared {count(report.totals.texts, 'text')}."
        if report.totals.texts == values.get(self._limit):
            note += " To read on, raise or clear Texts to read."
        yield {
            self._pages: pages,
            self._results: gr.Column(visible=True),
            self._summary: markup.summary_view(report.totals.summary()),
            **self._page(pages),
            **self._idle(note),
        }

    def _corpus(self, values: Values, access: Access) -> AbstractContextManager[Corpus]:
        if self._text in values:
            if not values[self._text]:
                raise InputError("Type or paste a text first.")
            return nullcontext(of_texts([values[self._text]]))
        fields = self._dataset, self._config, self._split, self._column
        name, config, split, column = ((values[field] or "").strip() or None for field in fields)
        limit = (
            _whole("Texts to read", values[self._limit], 10**12) if values[self._limit] else None
        )
        if not name and (upload := values[self._upload]):
            # Gradio has checked that this path is one of its uploads.
            return open_dataset(upload, Selection(column=column, limit=limit), Path(upload).name)
        if not name:
            raise InputError("Name a dataset, or upload a file.")
        return access.dataset(name, Selection(config, split, column, limit))

    def _back(self, pages: _Pages | None) -> Values:
        return self._turn(pages, -1)

    def _forward(self, pages: _Pages | None) -> Values:
        return self._turn(pages, 1)

    def _turn(self, pages: _Pages | None, by: int) -> Values:
        if pages is None:
            return {self._position: "This comparison has expired. Run it again."}
        pages.index = min(max(pages.index + by, 0), len(pages.report.shown) - 1)
        return self._page(pages)

    def _page(self, pages: _Pages) -> Values:
        report, total = pages.report, len(pages.report.shown)
        row = report.shown[pages.index]
        return {
            self._position: f"Text {row.number:,} of {total:,}",
            self._previous: gr.Button(interactive=row.number > 1),
            self._next: gr.Button(interactive=row.number < total),
            self._groups: parts.fresh(markup.text_view(report, row)),
            self._tokens: parts.fresh(markup.token_view(report, row)),
        }

    def _busy(self, message: str, share: float | None = None) -> Values:
        return {self._status: parts.busy(message, share), self._stop: gr.Button(visible=True)}

    def _idle(self, message: str, role: str = "status") -> Values:
        return {self._status: parts.status(message, role), self._stop: gr.Button(visible=False)}

    def _failed(self, message: str) -> Values:
        return self._idle(message, "alert") | {self._results: gr.Column(visible=False)}

    def _stopped(self) -> Values:
        return self._idle("Stopped.")


def build(settings: Settings) -> None:
    _Tab(settings).connect()


def _upload_beside(dataset: str) -> Any:
    return None if dataset else gr.skip()


def _whole(label: str, value: Any, most: int) -> int:
    number = int(value) if isinstance(value, float) and value.is_integer() else value
    check_count(label, number or 0, most=most)
    return number


def _as_field(flag: re.Match[str]) -> str:
    return f"the {flag[1].title()} field"
