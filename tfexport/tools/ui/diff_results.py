"""The Diff tab's result, and paging through its texts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gradio as gr

from tfexport.tools.diff import markup
from tfexport.tools.diff.comparison import Comparison
from tfexport.tools.diff.report import DiffReport
from tfexport.tools.ui import parts
from tfexport.tools.ui.archive import Archive
from tfexport.tools.ui.monitor import Visit
from tfexport.tools.ui.parts import Values

_JUMP = """
element.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-text]");
  if (!link) return;
  event.preventDefault();
  trigger("select", { number: Number(link.dataset.text) });
  document.getElementById("pager").scrollIntoView();
});
"""


@dataclass
class Pages:
    """One comparison's texts, and the number of the one that is shown."""

    report: DiffReport
    archive: Archive
    number: int = 1

    def turn_to(self, number: int) -> Comparison:
        """That text, or the nearest one that is held."""
        worst = {row.number: row for row in self.report.shown + self.report.totals.worst}
        self.number = number if number in worst else max(min(number, self.archive.size), 1)
        return worst.get(self.number) or self.archive.get(self.number)


class DiffResults:
    def __init__(self, visit: gr.State) -> None:
        # Unlike False, "hidden" keeps the state of the white-space switch.
        with gr.Column(visible="hidden") as self._column:
            self._heading = parts.html()
            with gr.Row(elem_id="pager", equal_height=True):
                self._previous = gr.Button("Previous", size="md")
                self._position = parts.html(elem_id="position")
                self._go_to = gr.Textbox(
                    label="Go to text",
                    placeholder="Go to text…",
                    container=False,
                    max_lines=1,
                    min_width=100,
                )
                self._next = gr.Button("Next", size="md")
            parts.html(markup.legend())
            self._groups = parts.html()
            with gr.Accordion("Tokens side by side", open=False):
                self._tokens = parts.html()
            self._summary = parts.html(js_on_load=_JUMP)
        self._connect(visit)

    def _connect(self, state: gr.State) -> None:
        def back(visit: Visit) -> Any:
            return self._turn(visit, lambda number: number - 1)

        def forward(visit: Visit) -> Any:
            return self._turn(visit, lambda number: number + 1)

        def jump(visit: Visit, event: gr.EventData) -> Any:
            return self._turn(visit, lambda _: int(event.number))

        def go_to(visit: Visit, typed: str) -> Any:
            if not (digits := (typed or "").strip().replace(",", "")[:18]).isdecimal():
                gr.Info("Give a text's number, such as 12.")
                return gr.skip()
            return self._turn(visit, lambda _: int(digits))

        page = {self._previous, self._position, self._go_to, self._next, self._groups, self._tokens}
        # One queue keeps a visitor's turns in their order.
        options = parts.EVENT | {"outputs": page, "concurrency_id": "paging"}
        self._previous.click(back, state, **options)
        self._next.click(forward, state, **options)
        self._summary.select(jump, state, **options)
        self._go_to.submit(go_to, [state, self._go_to], **options)

    def blank(self) -> Values:
        views = self._heading, self._position, self._groups, self._tokens, self._summary
        controls = {control: gr.skip() for control in (self._previous, self._go_to, self._next)}
        return dict.fromkeys(views, "") | controls | {self._column: gr.update(visible="hidden")}

    def filled(self, heading: str, summary: str, pages: Pages) -> Values:
        return self._page(pages, 1) | {
            self._column: gr.update(visible=True),
            self._heading: parts.fresh(heading),
            self._summary: parts.fresh(summary),
        }

    def _turn(self, visit: Visit, to: Callable[[int], int]) -> Any:
        if (pages := visit.shown) is None:
            expired = {self._position: "This comparison has expired. Run it again."}
            return gr.skip() if visit.run else expired
        page = self._page(pages, to(pages.number))
        # A long text takes a while to draw, and another run may have begun since.
        return page if visit.shown is pages else gr.skip()

    def _page(self, pages: Pages, number: int) -> Values:
        report, row = pages.report, pages.turn_to(number)
        return {
            self._position: f"Text {row.number:,} of {report.totals.texts:,}",
            self._go_to: "",
            self._previous: gr.update(interactive=row.number > 1),
            self._next: gr.update(interactive=row.number < pages.archive.size),
            self._groups: parts.fresh(markup.text_view(report, row)),
            self._tokens: parts.fresh(markup.token_view(report, row)),
        }
