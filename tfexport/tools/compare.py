"""Measures how differently two exports or served models answer the same texts."""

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
from tfexport.tools.gaps import Gap, Row, gap_between, severity


class Thresholds(NamedTuple):
    """This says how far two models may differ. Each field is an option, such as `--max-ids`."""

    # These are the shares of the rows whose token ids, and whose label, may differ.
    ids: float = 0
    labels: float = 0
    # These are the largest gaps allowed in any one row, in the units of `_UNITS`.
    embeddings: float = 1e-4
    logprobs: float = 1e-2
    outputs: float = 1e-3
    # This is the share of the rows whose completion may differ.
    completions: float = 0


_SHARE = "share of rows"
_UNITS = {
    "ids": _SHARE,
    "labels": _SHARE,
    "completions": _SHARE,
    "embeddings": "cosine distance",
    "logprobs": "absolute difference",
    "outputs": "absolute difference",
}


class DifferingRow(NamedTuple):
    """This is a row on which the two models differ. `row` is its index in the dataset."""

    row: int
    text: str
    gap: Gap


@dataclass
class Measure:
    """This sums up one kind of difference over all rows, and is one line of the report."""

    name: str
    unit: str
    threshold: float
    # These count the rows that were compared, and those of them that differ.
    rows: int = 0
    differing: int = 0
    # This counts the rows that both sides refused alike, or that had nothing to compare.
    skipped: int = 0
    # These are the sum and the maximum of the rows' gaps.
    total: float = 0
    largest: float = 0
    # The largest gap comes first, and the earlier row wins a tie.
    worst: list[DifferingRow] = field(default_factory=list)

    @property
    def counts_rows(self) -> bool:
        """Tells whether the threshold is on the share of rows that differ, not the largest gap."""
        return self.unit == _SHARE

    @property
    def mean(self) -> float:
        return self.total / max(self.rows, 1)

    @property
    def passed(self) -> bool:
        difference = self.differing / max(self.rows, 1) if self.counts_rows else self.largest
        return difference <= self.threshold

    def add(self, row: int, text: str, gap: Gap | None, max_worst: int) -> None:
        """Counts one row. `gap` is None if the row could not be compared."""
        if gap is None:
            self.skipped += 1
            return
        size = severity(gap)
        self.rows += 1
        self.total += size
        self.largest = max(self.largest, size)
        if size > (0 if self.counts_rows else self.threshold):
            self.differing += 1
            candidates = [*self.worst, DifferingRow(row, text, gap._replace(size=size))]
            self.worst = heapq.nlargest(max_worst, candidates, key=lambda x: (x.gap.size, -x.row))

    def to_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "rows": self.rows,
            "differing": self.differing,
            "skipped": self.skipped,
        }
        if not self.counts_rows:
            result |= {"mean": self.mean, "largest": self.largest}
        result |= {"unit": self.unit, "threshold": self.threshold, "passed": self.passed}
        result["worst"] = [
            {"row": row, "text": text, "gap": gap.size, "a": gap.a, "b": gap.b}
            for row, text, gap in self.worst
        ]
        # JSON has no NaN or infinity, so they become null.
        return json.loads(json.dumps(result), parse_constant=lambda _: None)


class ModelComparison:
    """This sends the same texts to models A and B, and sums up how their replies differ.

    It holds only the `max_worst` worst rows of each measure. Both clients must have been made with
    `errors="return"`.
    """

    def __init__(
        self, a: Client[RowError], b: Client[RowError], thresholds: Thresholds, max_worst: int
    ) -> None:
        self._clients = a, b
        self._max_worst = max_worst
        self.rows = 0
        signatures_a, signatures_b = set(a.signatures()), set(b.signatures())
        self.only_a = sorted(signatures_a - signatures_b)
        self.only_b = sorted(signatures_b - signatures_a)
        # A served export of KerasHub's own graph has no `info`, and no model.
        manifests = [client.model.find_manifest() for client in (a, b)]
        self.task = manifests[0].task if manifests[0] else "tokenize"
        # For each side, this names the signature whose task `serving_default` does.
        self._defaults = [x.default_signature if x else "tokenize" for x in manifests]
        records = [*SIGNATURES.values(), SIGNATURES[self._defaults[0]].as_default()]
        # For each measure's name, this has its signature and how the replies are compared.
        self._comparisons = {
            comparison.name or record.name: (record, comparison)
            for record in records
            if record.name in signatures_a & signatures_b
            for comparison in record.comparisons
        }
        self.measures = [
            Measure(name, _UNITS[comparison.threshold], getattr(thresholds, comparison.threshold))
            for name, (_, comparison) in self._comparisons.items()
        ]
        self.measures.sort(key=self._is_spot_check)
        if not self.measures:
            raise InputError("The two share no signature that can be compared. See tfexport show.")

    @property
    def compared_task(self) -> bool:
        """Tells whether both sides answered some row of A's own task."""
        for measure in self.measures:
            record, _ = self._comparisons[measure.name]
            if record.name == self.task and measure.rows:
                return True
        return False

    @property
    def passed(self) -> bool:
        return self.compared_task and not self.only_a and all(x.passed for x in self.measures)

    def add_texts(self, texts: Iterable[str]) -> Iterator[int]:
        """Compares the models on `texts`, and yields after each batch how many texts are done."""
        remaining = iter(texts)
        while batch := list(islice(remaining, BATCH_ROWS)):
            rows = ExampleRows(batch, self._clients[0])
            # Several measures may read the replies of one signature, which is called only once.
            replies = {}
            for measure in self.measures:
                if self._is_spot_check(measure) and measure.rows:
                    continue
                record, comparison = self._comparisons[measure.name]
                if record.name == "serving_default" and len(set(self._defaults)) > 1:
                    gaps: list[Gap | None] = [Gap(math.inf, *self._defaults)] * len(batch)
                else:
                    if record.name not in replies:
                        replies[record.name] = [self._call(x, record, rows) for x in self._clients]
                    gaps = list(map(partial(gap_between, comparison), *replies[record.name]))
                for row, (text, gap) in enumerate(zip(batch, gaps, strict=True), self.rows):
                    measure.add(row, text, gap, self._max_worst)
            self.rows += len(batch)
            yield self.rows

    def _is_spot_check(self, measure: Measure) -> bool:
        """Tells whether the measure stops after the first batch in which it compares a row."""
        _, comparison = self._comparisons[measure.name]
        return comparison.name is None

    def _call(
        self, client: Client[RowError], record: Signature, rows: ExampleRows
    ) -> list[Row | RowError]:
        first_input, other_inputs = rows.inputs_of(record)
        try:
            return client.call(record.name, first_input, **other_inputs)
        except InputError as error:
            # The rows were made for A, and B may take other inputs.
            if client is self._clients[0]:
                raise
            return [RowError(row, f"other_inputs: {error}") for row in range(len(first_input))]

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "rows": self.rows,
            "only_a": self.only_a,
            "only_b": self.only_b,
            "task": self.task,
            "compared_task": self.compared_task,
            "measures": {measure.name: measure.to_json() for measure in self.measures},
        }
