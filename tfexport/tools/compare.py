"""How two exports or served models answer the same texts differently."""

import heapq
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tfexport.client.api import Client
from tfexport.contract.limits import BATCH_ROWS
from tfexport.errors import InputError, RowError


class Thresholds(NamedTuple):
    # Shares of the rows.
    ids: float = 0
    labels: float = 0
    # The largest in any row.
    embeddings: float = 1e-4
    logprobs: float = 1e-2
    outputs: float = 1e-3


class Gap(NamedTuple):
    """How far apart one row's two answers are, and what to show of each."""

    size: float
    a: Any
    b: Any


@dataclass
class Measure:
    name: str
    unit: str
    threshold: float
    # Whether the threshold is on the share of rows that differ, or on the largest gap.
    counts_rows: bool
    rows: int = 0
    differing: int = 0
    # Refused alike by both sides, or with nothing to compare.
    skipped: int = 0
    total: float = 0
    largest: float = 0
    worst: list[tuple[float, int, str, Any, Any]] = field(default_factory=list)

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


def _ids(a: list[int], b: list[int]) -> Gap:
    """The share of the ids from the first difference on, which is where they are shown from."""
    pairs = enumerate(zip(a, b, strict=False))
    same = next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))
    return Gap(1 - same / max(len(a), len(b)) if a != b else 0, a[same:][:12], b[same:][:12])


def _labels(a: Any, b: Any) -> Gap:
    """A change is worse the surer both sides are."""
    sure = [row.probabilities[row.label_id] for row in (a, b)]
    shown = (f"{row.label} ({chance:.3f})" for row, chance in zip((a, b), sure, strict=True))
    return Gap(0 if a.label == b.label else max(min(sure), 1e-9), *shown)


def _probabilities(a: Any, b: Any) -> Gap:
    return _values(a.probabilities, b.probabilities)


def _embeddings(a: Any, b: Any) -> Gap:
    names = ["embedding"] + ["sentence_embedding"] * (a.sentence_embedding is not None)
    return max((_cosine(getattr(a, name), getattr(b, name) or []) for name in names), key=_size)


def _cosine(a: Sequence[float], b: Sequence[float]) -> Gap:
    if len(a) != len(b):
        return Gap(math.inf, f"{len(a)} values", f"{len(b)} values")
    distance = 0 if a == b else 1 - np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
    return Gap(max(float(distance), 0), *(np.round(x[:4], 4).tolist() for x in (a, b)))


def _logprobs(a: Any, b: Any) -> Gap | None:
    if a.token_ids != b.token_ids:
        return None
    start = max(a.scored_from, b.scored_from)
    return _values(a.logprobs[start:], b.logprobs[start:]) if a.logprobs[start:] else None


def _outputs(a: dict[str, Any], b: dict[str, Any]) -> Gap:
    gaps = {name: _values(a[name], b.get(name)) for name in a}
    name, gap = max(gaps.items(), key=lambda item: _size(item[1]))
    return Gap(gap.size, f"{name}: {gap.a}", f"{name}: {gap.b}")


def _values(a: Any, b: Any) -> Gap:
    """At the place where they differ most."""
    x, y = np.asarray(a), np.asarray(b)
    if x.shape != y.shape:
        return Gap(math.inf, f"shape {list(x.shape)}", f"shape {list(y.shape)}")
    if not x.size:
        return Gap(0, [], [])
    are_numbers = {x.dtype.kind, y.dtype.kind} <= set("bif")
    gaps = np.where(x == y, 0, np.abs(x.astype(float) - y) if are_numbers else math.inf)
    at = int(np.argmax(gaps))
    return Gap(float(gaps.flat[at]), x.ravel().tolist()[at], y.ravel().tolist()[at])


def _size(gap: Gap) -> float:
    return math.inf if math.isnan(gap.size) else gap.size


# For each measure: its signature, threshold, unit, and how a row is compared.
_MEASURES: dict[str, tuple[str, str, str, Callable[[Any, Any], Gap | None]]] = {
    "ids": ("tokenize", "ids", "share of rows", _ids),
    "labels": ("classify", "labels", "share of rows", _labels),
    "probabilities": ("classify", "outputs", "absolute difference", _probabilities),
    "embeddings": ("embed", "embeddings", "cosine distance", _embeddings),
    "encode": ("encode", "embeddings", "cosine distance", _cosine),
    "tags": ("tag", "labels", "share of rows", lambda a, b: _ids(a.label_id, b.label_id)),
    "logprobs": ("score", "logprobs", "absolute difference", _logprobs),
    "outputs": ("predict", "outputs", "absolute difference", _outputs),
}


class ModelComparison:
    """Holds only the worst `kept` rows of each measure. The clients must return their errors."""

    def __init__(self, a: Client, b: Client, thresholds: Thresholds, kept: int) -> None:
        self._clients, self._kept, self.rows = (a, b), kept, 0
        first, second = set(a.signatures()), set(b.signatures())
        self.only_a, self.only_b = sorted(first - second), sorted(second - first)
        shared = first & second
        # A dataset gives texts alone.
        self.not_compared = ["predict"] * (
            "predict" in shared and any(len(x.info()["predictor"]["inputs"]) > 1 for x in (a, b))
        )
        self.measures = [
            Measure(name, unit, getattr(thresholds, threshold), unit == "share of rows")
            for name, (signature, threshold, unit, _) in _MEASURES.items()
            if signature in shared and signature not in self.not_compared
        ]
        if not self.measures:
            raise InputError("The two share no signature that can be compared. See tfexport show.")

    @property
    def passed(self) -> bool:
        return not self.only_a and all(measure.passed for measure in self.measures)

    def reading(self, texts: Iterable[str]) -> Iterator[int]:
        """Yields how many texts are done."""
        waiting = iter(texts)
        while batch := list(islice(waiting, BATCH_ROWS)):
            signatures = dict.fromkeys(_MEASURES[measure.name][0] for measure in self.measures)
            answers = {s: [getattr(x, s)(batch) for x in self._clients] for s in signatures}
            for measure in self.measures:
                signature, *_, gap_of = _MEASURES[measure.name]
                rows = zip(batch, *answers[signature], strict=True)
                for row, (text, a, b) in enumerate(rows, self.rows):
                    is_refused = isinstance(a, RowError) or isinstance(b, RowError)
                    measure.add(row, text, (_refusal if is_refused else gap_of)(a, b), self._kept)
            self.rows += len(batch)
            yield self.rows

    def to_json(self) -> dict[str, Any]:
        names = "passed", "rows", "only_a", "only_b", "not_compared"
        measures = {measure.name: measure.to_json() for measure in self.measures}
        return {name: getattr(self, name) for name in names} | {"measures": measures}


def _refusal(a: Any, b: Any) -> Gap | None:
    codes = [one.code if isinstance(one, RowError) else "an answer" for one in (a, b)]
    return None if codes[0] == codes[1] else Gap(math.inf, *codes)
