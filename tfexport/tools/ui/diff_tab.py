"""Connects the Diff tab's buttons and keys to the comparisons that they start."""

from collections.abc import Iterable, Iterator
from typing import Any

import gradio as gr

from tfexport.progress import count
from tfexport.tools.diff import markup, wording
from tfexport.tools.diff.report import DiffReport
from tfexport.tools.ui import links
from tfexport.tools.ui.access import Access, Settings
from tfexport.tools.ui.archive import Archive
from tfexport.tools.ui.diff_form import DiffForm, Texts
from tfexport.tools.ui.diff_results import DiffResults, Pages
from tfexport.tools.ui.messages import for_page
from tfexport.tools.ui.monitor import Monitor
from tfexport.tools.ui.parts import Values
from tfexport.tools.ui.runs import Result, Run


class _Tab:
    def __init__(self, settings: Settings) -> None:
        self._form = DiffForm(settings)
        self._monitor = Monitor(settings)
        self._results = DiffResults(self._monitor.visit)
        # Whether the visitor last asked for their own text, and not for the dataset.
        self._last_choice = gr.State({"is_own_text": True})

    def connect(self, app: gr.Blocks) -> dict[str, Any]:
        """Connects the events, and returns the fields by their names."""
        form = self._form
        blank = self._results.blank
        sides = {*form.sides.values(), self._last_choice}
        dataset = {*form.dataset.values(), form.upload}
        on = self._monitor.on
        on(
            [form.load.click, *_submit_events(dataset)],
            self._compare_dataset,
            sides | dataset,
            blank,
        )
        on([form.compare.click, form.text.submit], self._compare_text, sides | {form.text}, blank)
        on(list(_submit_events(sides)), self._compare_either, sides | dataset | {form.text}, blank)
        linked = form.sides | form.dataset | {"text": form.text}
        links.fill_on_load(app, linked)
        return linked | {"upload": form.upload}

    def _compare_dataset(self, values: Values, access: Access, run: Run) -> Result:
        values[self._last_choice]["is_own_text"] = False
        return self._compare(values, access, run, self._form.dataset_texts(values, access))

    def _compare_text(self, values: Values, access: Access, run: Run) -> Result:
        values[self._last_choice]["is_own_text"] = True
        return self._compare(values, access, run, self._form.own_text(values))

    def _compare_either(self, values: Values, access: Access, run: Run) -> Result:
        """Compares what is filled in. If both a dataset and a text are, the last choice holds."""
        wants_text = values[self._form.text] and values[self._last_choice]["is_own_text"]
        if self._form.has_dataset(values) and not wants_text:
            return self._compare_dataset(values, access, run)
        return self._compare_text(values, access, run)

    def _compare(self, values: Values, access: Access, run: Run, texts: Texts) -> Result:
        models = self._form.models(values)
        sides = []
        archive = Archive()
        run.step(f"Opening {texts.name}")
        with texts.corpus as corpus:
            for role, (name, match) in models.items():
                run.step(f"Loading the {role}, {name}")
                sides.append(access.side(name, match, run.acquire))
            report = DiffReport(sides[0], sides[1], show=1)
            run.step("Comparing")
            with run.computing(*(side.name for side in sides)):
                for done in report.reading(corpus.texts, archive.add):
                    run.step(f"Comparing, with {count(done, 'text')} done", corpus.share_done(done))
            is_cut = corpus.has_more()
        summary = report.totals.summary()
        notices = [for_page(notice) for notice in corpus.notices]
        if is_cut:
            notices.append(
                f"Reading stopped after {count(summary.texts, 'text')}. To read the rest, "
                "raise or clear Texts to read."
            )
        if archive.size < summary.texts:
            notices.append(
                f"The summary covers all texts, but there is room to show only the first "
                f"{max(archive.size, 1):,} and those that disagree most."
            )
        heading = markup.heading(wording.subjects(summary, texts.name, texts.remark), notices)
        pages = Pages(report, archive)
        shown = self._results.filled(heading + texts.link, markup.summary_view(summary), pages)
        return Result(f"Compared {count(summary.texts, 'text')}.", shown, pages)


def build(app: gr.Blocks, settings: Settings) -> dict[str, Any]:
    """Lays out the tab in the current Gradio block, and returns its fields by their names."""
    return _Tab(settings).connect(app)


def _submit_events(fields: Iterable[Any]) -> Iterator[Any]:
    """Yields the event that Enter fires in each field that has one."""
    return (field.submit for field in fields if isinstance(field, gr.Textbox | gr.Number))
