"""Runs two sides over a corpus. Keeps the totals, and the first few texts for the views."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from tfexport.errors import InputError, RowError
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff.comparison import KINDS, Comparison
from tfexport.tools.diff.side import Side
from tfexport.tools.diff.summary import Totals

_BATCH_TEXTS = 512
_BATCH_CHARACTERS = 2**18


class DiffReport:
    """Compares two sides on texts, and keeps the first `show` comparisons as `shown`."""

    def __init__(self, student: Side, teacher: Side, show: int) -> None:
        self.student, self.teacher = student, teacher
        self._show = show
        self.shown: list[Comparison] = []
        self.totals = Totals(student, teacher)

    def reading(
        self, texts: Iterable[str], keep: Callable[[Comparison], None] | None = None
    ) -> Iterator[int]:
        """Compares a batch at each step, and yields how many texts are done.

        `keep` is called with each text's comparison.
        """
        for batch in _batches(texts):
            sides = self._encode(self.student, batch), self._encode(self.teacher, batch)
            for text, student, teacher in zip(batch, *sides, strict=True):
                comparison = Comparison.of(self.totals.texts + 1, text, student, teacher)
                self.totals.add(comparison)
                if len(self.shown) < self._show:
                    self.shown.append(comparison)
                if keep:
                    keep(comparison)
            yield self.totals.texts

    def _encode(self, side: Side, batch: list[str]) -> list[TokenSpans]:
        try:
            return side.encode(batch)
        except RowError as error:
            number = self.totals.texts + error.row + 1
            raise InputError(f"{side.name} refused text {number}: {error.message}.") from error

    def to_json(self) -> dict[str, Any]:
        """Returns what `tfexport diff --json` prints."""
        texts = [self._text_to_json(comparison) for comparison in self.shown]
        return {"summary": asdict(self.totals.summary()), "texts": texts}

    def _text_to_json(self, row: Comparison) -> dict[str, Any]:
        result: dict[str, Any] = {"number": row.number, "text": row.data.decode()}
        for role, side, tokens, bounds in (
            ("student", self.student, row.student, row.student_bounds),
            ("teacher", self.teacher, row.teacher, row.teacher_bounds),
        ):
            ids = tokens.ids.tolist()
            result[f"{role}_ids"] = ids
            result[f"{role}_pieces"] = side.pieces(ids)
            result[f"{role}_groups"] = [list(range(*pair)) for pair in pairwise(bounds.tolist())]
        kinds = [KINDS[kind] for kind in row.kinds.tolist()]
        return result | {"group_end": row.end.tolist(), "group_kind": kinds}


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if len(batch) == _BATCH_TEXTS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
