"""A tab's status line and Stop button. Only a visitor's latest run may write to the tab."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import gradio as gr

from tfexport.tools.diff.spans import visible
from tfexport.tools.ui import parts
from tfexport.tools.ui.access import Access, Settings
from tfexport.tools.ui.parts import Values
from tfexport.tools.ui.runs import Progress, Result, Run

_POLL_SECONDS = 0.03
# Gradio notices that a page was closed only when it has something to send.
_SILENT_SECONDS = 1
# Runs limit themselves, and say when they wait.
_UNLIMITED: dict[str, Any] = parts.EVENT | {"concurrency_limit": None}

Work = Callable[[Values, Access, Run], Result]


@dataclass
class Visit:
    """One visitor's state in one tab."""

    run: Run | None = None
    # The `kept` of the result that the tab shows.
    shown: Any = None
    # The time of the latest click, by the page's clock.
    clicked: float = 0

    def stop_for(self, clicked: float) -> bool:
        """False for a click that a later one overtook, as happens when the server is busy."""
        if clicked < self.clicked:
            return False
        self.clicked = clicked
        if self.run:
            self.run.stop()
        return True


class Monitor:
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
        """Each trigger starts `work`. `blank` gives every output's value while it has no result."""

        fields = list(inputs)

        async def watch(
            request: gr.Request, clicked: float, visit: Visit, *given: Any
        ) -> AsyncIterator[Any]:
            if not visit.stop_for(clicked):
                yield gr.skip()
                return
            values = dict(zip(fields, given, strict=True))
            run = Run(partial(work, values, self._settings.access(request.cookies)))
            visit.run, visit.shown = run, None
            try:
                async for progress in _changes(run):
                    yield blank() | self._busy(progress)
                yield blank() | self._ending(run, visit) if visit.run is run else gr.skip()
            finally:
                run.stop()

        outputs = {self._status, self._stop, *blank()}
        gr.on(triggers, watch, outputs=outputs, **self._timed([self.visit, *fields]))

    def _timed(self, inputs: list[Any]) -> dict[str, Any]:
        """The options of an event whose function takes the time of the click, and then `inputs`."""
        script = f"(_, ...rest) => [performance.now(), ...rest.slice(0, {len(inputs)})]"
        return _UNLIMITED | {"inputs": [self._clock, *inputs], "js": script}

    def _ending(self, run: Run, visit: Visit) -> Values:
        if run.is_stopped or run.outcome is None:
            return self._line("Stopped.")
        if isinstance(run.outcome, str):
            return self._line(run.outcome, "alert")
        visit.shown = run.outcome.kept
        return run.outcome.values | self._line(run.outcome.message)

    def _busy(self, progress: Progress) -> Values:
        value = "" if progress.share is None else f' value="{progress.share}"'
        return self._line(f"{progress.message}…", bar=f"<progress{value}></progress>")

    def _line(self, message: str, role: str = "status", bar: str = "") -> Values:
        line = f'<p class="tfx tfx-status" role="{role}">{bar}{escape(visible(message))}</p>'
        return {self._status: line, self._stop: gr.update(visible=bool(bar))}


async def _stop(clicked: float, visit: Visit) -> None:
    """As a coroutine, it cannot run in the middle of another click's start."""
    visit.stop_for(clicked)


async def _changes(run: Run) -> AsyncIterator[Progress]:
    """The progress at once, and then as it changes, until the run is over."""
    told, due = None, 0.0
    while told is None or not (run.is_stopped or run.outcome is not None):
        if run.progress != told or time.monotonic() > due:
            told, due = run.progress, time.monotonic() + _SILENT_SECONDS
            yield told
        await asyncio.sleep(_POLL_SECONDS)
