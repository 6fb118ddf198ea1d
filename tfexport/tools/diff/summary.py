"""Statistics over a corpus, in memory that does not grow with it."""

import copy
import heapq
from dataclasses import dataclass

import numpy as np

from tfexport.tools.diff.comparison import KINDS, Comparison, Kind
from tfexport.tools.diff.frequent import Frequent
from tfexport.tools.diff.side import Side
from tfexport.tools.diff.spans import spans

_LISTED = 10
_SPANS_HELD = 20_000
_LONGEST_SPAN_BYTES = 256
_PREVIEW_CHARACTERS = 100


@dataclass(frozen=True)
class SideTotals:
    name: str
    match: str
    engine: str
    tokens: int
    bytes_per_token: float
    # Entries with distinct bytes, and the share of them that the other side has too.
    vocabulary: int
    vocabulary_overlap: float


@dataclass(frozen=True)
class Share:
    groups: int
    share: float


@dataclass(frozen=True)
class FrequentSpan:
    """It disagreed from `count` to `count_at_most` times. The tokens are one occurrence's."""

    text: str
    kind: str
    count: int
    count_at_most: int
    student_ids: list[int]
    student_pieces: list[str]
    teacher_ids: list[int]
    teacher_pieces: list[str]


@dataclass(frozen=True)
class WorstText:
    number: int
    preview: str
    groups: int
    disagreeing: int
    share: float
    student_tokens: int
    teacher_tokens: int


@dataclass(frozen=True)
class Summary:
    """docs/diff.md describes each field."""

    texts: int
    bytes: int
    groups: int
    student: SideTotals
    teacher: SideTotals
    kinds: dict[str, Share]
    shared_vocabulary: int
    frequent_spans: list[FrequentSpan]
    worst_texts: list[WorstText]


class Totals:
    def __init__(self, student: Side, teacher: Side) -> None:
        self._student, self._teacher = student, teacher
        self.texts = self._bytes = self._student_tokens = self._teacher_tokens = 0
        self._kinds = np.zeros(len(KINDS), np.int64)
        self._spans: Frequent[bytes, tuple[Kind, list[int], list[int]]] = Frequent(_SPANS_HELD)
        self._worst: list[tuple[float, int, int, Comparison]] = []

    def add(self, row: Comparison) -> None:
        self.texts += 1
        self._bytes += len(row.data)
        self._student_tokens += len(row.student.ids)
        self._teacher_tokens += len(row.teacher.ids)
        self._kinds += np.bincount(row.kinds, minlength=len(KINDS))
        if row.disagreeing:
            self._count_spans(row)
            self._rank(row)

    def _count_spans(self, row: Comparison) -> None:
        for span in spans(row, only_disagreeing=True):
            key = row.data[span.start : span.end]
            if len(key) <= _LONGEST_SPAN_BYTES and not self._spans.count_again(key):
                ours, theirs = row.student.ids[span.student], row.teacher.ids[span.teacher]
                self._spans.insert(key, (span.kind, ours.tolist(), theirs.tolist()))

    def _rank(self, row: Comparison) -> None:
        disagreeing = row.disagreeing
        rank = disagreeing / len(row.end), disagreeing, -row.number
        if len(self._worst) == _LISTED:
            if rank < self._worst[0][:3]:
                return
            heapq.heappop(self._worst)
        # The row's arrays are views, which would keep its whole batch in memory.
        heapq.heappush(self._worst, (*rank, copy.deepcopy(row)))

    @property
    def worst(self) -> list[Comparison]:
        """The texts that disagree most, the worst first."""
        return [entry[-1] for entry in sorted(self._worst, reverse=True)]

    def summary(self) -> Summary:
        student, teacher = self._student, self._teacher
        shared, groups = len(student.vocabulary & teacher.vocabulary), int(self._kinds.sum())
        counts = {name: int(self._kinds[kind]) for kind, name in KINDS.items()}
        return Summary(
            texts=self.texts,
            bytes=self._bytes,
            groups=groups,
            student=self._side(student, self._student_tokens, shared),
            teacher=self._side(teacher, self._teacher_tokens, shared),
            kinds={name: Share(count, _ratio(count, groups)) for name, count in counts.items()},
            shared_vocabulary=shared,
            frequent_spans=self._frequent_spans(),
            worst_texts=[_worst_text(row) for row in self.worst],
        )

    def _side(self, side: Side, tokens: int, shared: int) -> SideTotals:
        size, density = len(side.vocabulary), _ratio(self._bytes, tokens)
        overlap = _ratio(shared, size)
        return SideTotals(side.name, side.match, side.engine, tokens, density, size, overlap)

    def _frequent_spans(self) -> list[FrequentSpan]:
        listed = []
        for data, tally in self._spans.top(_LISTED):
            kind, ours, theirs = tally.example
            counts = tally.count, tally.count + tally.missed
            tokens = ours, self._student.pieces(ours), theirs, self._teacher.pieces(theirs)
            listed.append(FrequentSpan(data.decode(), KINDS[kind], *counts, *tokens))
        return listed


def _worst_text(row: Comparison) -> WorstText:
    preview = row.data.decode()
    if len(preview) > _PREVIEW_CHARACTERS:
        preview = preview[: _PREVIEW_CHARACTERS - 1] + "…"
    groups, disagreeing = len(row.end), row.disagreeing
    tokens = len(row.student.ids), len(row.teacher.ids)
    return WorstText(row.number, preview, groups, disagreeing, disagreeing / groups, *tokens)


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
