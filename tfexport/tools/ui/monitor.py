"""Runs a tab's status line and Stop button. Only a visitor's latest run may write to the tab."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

import gradio as gr

from tfexport.tools.diff.spans import visible
from tfexport.tools.ui import parts
from tfexport.tools.ui.access import Access, Settings
from tfexport.tools.ui.parts import Values
from tfexport.tools.ui.runs import Progress, Result, Run

if TYPE_CHECKING:
    from tfexport.tools.ui.diff_results import Pages

_POLL_SECONDS = 0.03
# Gradio notices that a page was closed only when it has something to send, so the progress is
# sent again after this long.
_SILENT_SECONDS = 1
# The options of an event with no concurrency limit. Runs limit themselves, and say when they wait.
_UNLIMITED: dict[str, Any] = parts.EVENT | {"concurrency_limit": None}

# What a click does, given the values of the fields.
Work = Callable[[Values, Access, Run], Result]


@dataclass
class Visit:
    """Holds one visitor's state in one tab."""

    run: Run | None = None
    # The texts of the result that the tab shows, if it has any to page through.
    shown: "Pages | None" = None
    # The time of the latest click, by the page's clock.
    clicked: float = 0

    def stop_for(self, clicked: float) -> bool:
        """Stops the current run for a click at the time `clicked`, and returns True.

        Returns False for a click that a later one overtook, as happens when the server is busy.
        """
        if clicked < self.clicked:
            return False
        self.clicked = clicked
        if self.run:
            self.run.stop()
        return True


class Monitor:
    """Starts a tab's runs, and shows their progress and their outcome."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.visit = gr.State(Visit())
        self._clock = gr.Number(0, visible=False)
        with gr.Row(equal_height=True):
            self._status = parts.html()
            self._stop = gr.Button("Stop", size="sm", scale=0, min_width=80, visible=False)
        self._stop.click(_stop, **self._timed([self.visit]))

    def on(
        self, triggers: Sequence[Any], work: Work, inputs: set[Any], blank: Callable[[], Values]
    ) -> None:
        """Makes each trigger start `work`. `blank` gives the outputs' values with no result."""
        fields = list(inputs)

        async def watch(
            request: gr.Request, clicked: float, visit: Visit, *field_values: Any
        ) -> AsyncIterator[Any]:
            if not visit.stop_for(clicked):
                yield gr.skip()
                return
            values = dict(zip(fields, field_values, strict=True))
            run = Run(partial(work, values, self._settings.access(request.cookies)))
            visit.run, visit.shown = run, None
            try:
                async for progress in _changes(run):
                    yield blank() | self._busy(progress)
                if visit.run is run:
                    yield blank() | self._ending(run, visit)
                else:
                    yield gr.skip()
            finally:
                run.stop()

        outputs = {self._status, self._stop, *blank()}
        gr.on(triggers, watch, outputs=outputs, **self._timed([self.visit, *fields]))

    def _timed(self, inputs: list[Any]) -> dict[str, Any]:
        """Returns the options of an event whose function takes the click's time, then `inputs`."""
        script = parts.script(f"[tfx.clicked(), ...values.slice(1, {len(inputs) + 1})]")
        return _UNLIMITED | {"inputs": [self._clock, *inputs], "js": script}

    def _ending(self, run: Run, visit: Visit) -> Values:
        """Returns the components' values for a run that was stopped, failed or succeeded."""
        if run.is_stopped or run.outcome is None:
            return self._line("Stopped.")
        if isinstance(run.outcome, str):
            return self._line(run.outcome, "alert")
        visit.shown = run.outcome.pages
        return run.outcome.values | self._line(run.outcome.message)

    def _busy(self, progress: Progress) -> Values:
        value = "" if progress.share is None else f' value="{progress.share}"'
        return self._line(f"{progress.message}…", bar=f"<progress{value}></progress>")

    def _line(self, message: str, role: str = "status", bar: str = "") -> Values:
        """Returns the values of the status line, and of Stop, which shows with a progress bar."""
        line = f'<p class="tfx tfx-status" role="{role}">{bar}{escape(visible(message))}</p>'
        return {self._status: line, self._stop: gr.update(visible=bool(bar))}


async def _stop(clicked: float, visit: Visit) -> None:
    """Handles Stop. As a coroutine, it cannot run in the middle of another click's start."""
    visit.stop_for(clicked)


async def _changes(run: Run) -> AsyncIterator[Progress]:
    """Yields the progress at once, and then as it changes, until the run is over."""
    last_sent = None
    resend_time = 0.0
    while last_sent is None or not (run.is_stopped or run.outcome is not None):
        if run.progress != last_sent or time.monotonic() > resend_time:
            last_sent = run.progress
            resend_time = time.monotonic() + _SILENT_SECONDS
            yield last_sent
        await asyncio.sleep(_POLL_SECONDS)
