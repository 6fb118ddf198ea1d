"""How two exports or served models answer the same texts differently."""

import heapq
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tfexport.client.api import Client
from tfexport.errors import InputError, RowError
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.signature_record import Signature
from tfexport.format.signatures import SIGNATURES
from tfexport.tools.example_rows import ExampleRows
from tfexport.tools.gaps import Gap, Row, gap_between


class Thresholds(NamedTuple):
    # Shares of the rows.
    ids: float = 0
    labels: float = 0
    # The largest in any row.
    embeddings: float = 1e-4
    logprobs: float = 1e-2
    outputs: float = 1e-3
    # The share of the rows.
    completions: float = 0


_SHARE = "share of rows"
_UNITS = dict.fromkeys(("ids", "labels", "completions"), _SHARE) | {
    "embeddings": "cosine distance",
    "logprobs": "absolute difference",
    "outputs": "absolute difference",
}


@dataclass
class Measure:
    name: str
    unit: str
    threshold: float
    rows: int = 0
    differing: int = 0
    # Refused alike by both sides, or with nothing to compare.
    skipped: int = 0
    total: float = 0
    largest: float = 0
    worst: list[tuple[float, int, str, Any, Any]] = field(default_factory=list)

    @property
    def counts_rows(self) -> bool:
        """The threshold is on the share of rows that differ, or else on the largest gap."""
        return self.unit == _SHARE

    @property
    def passed(self) -> bool:
        found = self.differing / max(self.rows, 1) if self.counts_rows else self.largest
        return found <= self.threshold

    def add(self, row: int, text: str, gap: Gap | None, kept: int) -> None:
        if gap is None:
            self.skipped += 1
            return
        size = math.inf if math.isnan(gap.size) else gap.size
        self.rows, self.total, self.largest = (
            self.rows + 1,
            self.total + size,
            max(self.largest, size),
        )
        if size > (0 if self.counts_rows else self.threshold):
            self.differing += 1
            self.worst = heapq.nlargest(kept, [*self.worst, (size, -row, text, gap.a, gap.b)])

    def to_json(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("rows", "differing", "skipped")}
        gaps = {"mean": self.total / max(self.rows, 1), "largest": self.largest}
        worst = [
            {"row": -row, "text": text, "gap": size, "a": a, "b": b}
            for size, row, text, a, b in self.worst
        ]
        verdict = {"unit": self.unit, "threshold": self.threshold, "passed": self.passed}
        found = counts | ({} if self.counts_rows else gaps) | verdict | {"worst": worst}
        # JSON has no NaN or infinity.
        return json.loads(json.dumps(found), parse_constant=lambda _: None)


class ModelComparison:
    """Holds only the worst `kept` rows of each measure. The clients must return their errors."""

    def __init__(
        self, a: Client[RowError], b: Client[RowError], thresholds: Thresholds, kept: int
    ) -> None:
        self._clients, self._kept, self.rows = (a, b), kept, 0
        first, second = set(a.signatures()), set(b.signatures())
        self.only_a, self.only_b = sorted(first - second), sorted(second - first)
        # A served export of KerasHub's own graph has no `info`, and no model.
        manifests = [client.model.find_manifest() for client in (a, b)]
        self.task = manifests[0].task if manifests[0] else "tokenize"
        self._defaults = [x.default_signature if x else "tokenize" for x in manifests]
        records = [*SIGNATURES.values(), SIGNATURES[self._defaults[0]].as_default()]
        # For each measure's name, its signature and how the replies are compared.
        self._comparisons = {
            comparison.name or record.name: (record, comparison)
            for record in records
            if record.name in first & second
            for comparison in record.comparisons
        }
        self.measures = [
            Measure(name, _UNITS[comparison.threshold], getattr(thresholds, comparison.threshold))
            for name, (_, comparison) in self._comparisons.items()
        ]
        self.measures.sort(key=lambda measure: self._comparisons[measure.name][1].name is None)
        if not self.measures:
            raise InputError("The two share no signature that can be compared. See tfexport show.")

    @property
    def compared_task(self) -> bool:
        """This tells whether both sides answered some row of A's own task."""
        return any(x.rows for x in self.measures if self._comparisons[x.name][0].name == self.task)

    @property
    def passed(self) -> bool:
        return self.compared_task and not self.only_a and all(x.passed for x in self.measures)

    def reading(self, texts: Iterable[str]) -> Iterator[int]:
        """Yields how many texts are done."""
        waiting = iter(texts)
        while batch := list(islice(waiting, BATCH_ROWS)):
            rows, replies = ExampleRows(batch, self._clients[0]), {}
            for measure in self.measures:
                record, comparison = self._comparisons[measure.name]
                if comparison.name is None and measure.rows:
                    continue
                if record.name == "serving_default" and len(set(self._defaults)) > 1:
                    gaps: list[Gap | None] = [Gap(math.inf, *self._defaults)] * len(batch)
                else:
                    if record.name not in replies:
                        replies[record.name] = [self._ask(x, record, rows) for x in self._clients]
                    gaps = list(map(partial(gap_between, comparison), *replies[record.name]))
                for row, (text, gap) in enumerate(zip(batch, gaps, strict=True), self.rows):
                    measure.add(row, text, gap, self._kept)
            self.rows += len(batch)
            yield self.rows

    def _ask(
        self, client: Client[RowError], record: Signature, rows: ExampleRows
    ) -> list[Row | RowError]:
        first, others = rows.inputs_of(record)
        try:
            return client.call(record.name, first, **others)
        except InputError as error:
            # The rows were made for A, and B may take other inputs.
            if client is self._clients[0]:
                raise
            return [RowError(row, f"other_inputs: {error}") for row in range(len(first))]

    def to_json(self) -> dict[str, Any]:
        names = "passed", "rows", "only_a", "only_b", "task", "compared_task"
        measures = {measure.name: measure.to_json() for measure in self.measures}
        return {name: getattr(self, name) for name in names} | {"measures": measures}
