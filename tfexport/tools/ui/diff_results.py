"""Shows the Diff tab's result, and pages through its texts."""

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

# A longer page number is cut to this many digits, which fit in 64 bits.
_MAX_DIGITS = 18
# Turns a click on a text's link in the summary into a `select` event with that text's number.
_JUMP_SCRIPT = """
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
    """Holds one comparison's texts, and the number of the one that is shown."""

    report: DiffReport
    archive: Archive
    number: int = 1

    def turn_to(self, number: int) -> Comparison:
        """Moves to text `number`, or to the nearest one that is held, and returns it."""
        in_memory = {row.number: row for row in self.report.shown + self.report.totals.worst}
        self.number = number if number in in_memory else max(min(number, self.archive.size), 1)
        return in_memory.get(self.number) or self.archive.get(self.number)


class DiffResults:
    """Holds the components that show a comparison, and handles their paging."""

    def __init__(self, visit: gr.State) -> None:
        # The style hides this while it has no heading, which keeps the white-space switch's state.
        with gr.Column(elem_id="results"):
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
            self._summary = parts.html(js_on_load=_JUMP_SCRIPT)
        self._connect(visit)

    def _connect(self, state: gr.State) -> None:
        def back(visit: Visit) -> Any:
            return self._turn_page(visit, lambda number: number - 1)

        def forward(visit: Visit) -> Any:
            return self._turn_page(visit, lambda number: number + 1)

        def jump(visit: Visit, event: gr.EventData) -> Any:
            return self._turn_page(visit, lambda _: int(event.number))

        def go_to(visit: Visit, typed: str) -> Any:
            digits = (typed or "").strip().replace(",", "")[:_MAX_DIGITS]
            if not digits.isdecimal():
                gr.Info("Give a text's number, such as 12.")
                return gr.skip()
            return self._turn_page(visit, lambda _: int(digits))

        page = {self._previous, self._position, self._go_to, self._next, self._groups, self._tokens}
        # One queue keeps a visitor's page turns in their order.
        options = parts.EVENT | {"outputs": page, "concurrency_id": "paging"}
        self._previous.click(back, state, **options)
        self._next.click(forward, state, **options)
        self._summary.select(jump, state, **options)
        self._go_to.submit(go_to, [state, self._go_to], **options)

    def blank(self) -> Values:
        """Returns the components' values while there is no result."""
        views = self._heading, self._position, self._groups, self._tokens, self._summary
        controls = {control: gr.skip() for control in (self._previous, self._go_to, self._next)}
        return dict.fromkeys(views, "") | controls

    def filled(self, heading: str, summary: str, pages: Pages) -> Values:
        """Returns the components' values for a new result, open at its first text."""
        return self._page(pages, 1) | {
            self._heading: parts.fresh(heading),
            self._summary: parts.fresh(summary),
        }

    def _turn_page(self, visit: Visit, next_number: Callable[[int], int]) -> Any:
        """Returns the values for another page. `next_number` is given the current number."""
        if (pages := visit.shown) is None:
            expired = {self._position: "This comparison has expired. Run it again."}
            return gr.skip() if visit.run else expired
        page = self._page(pages, next_number(pages.number))
        # A long text takes a while to draw, and another run may have begun since.
        return page if visit.shown is pages else gr.skip()

    def _page(self, pages: Pages, number: int) -> Values:
        report = pages.report
        row = pages.turn_to(number)
        return {
            self._position: f"Text {row.number:,} of {report.totals.texts:,}",
            self._go_to: "",
            self._previous: gr.update(interactive=row.number > 1),
            self._next: gr.update(interactive=row.number < pages.archive.size),
            self._groups: parts.fresh(markup.text_view(report, row)),
            self._tokens: parts.fresh(markup.token_view(report, row)),
        }
