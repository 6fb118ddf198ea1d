"""Gathers statistics over a corpus, in memory that does not grow with it."""

import copy
import heapq
from dataclasses import dataclass

import numpy as np

from tfexport.tools.diff.comparison import KINDS, Comparison, Kind
from tfexport.tools.diff.frequent import Frequent
from tfexport.tools.diff.side import Side
from tfexport.tools.diff.spans import spans

# How many frequent spans, and how many worst texts, a summary lists.
_LISTED = 10
# Counts of spans are exact until twice this many distinct spans have disagreed.
_SPANS_HELD = 20_000
# A longer span is not counted.
_LONGEST_SPAN_BYTES = 256
_PREVIEW_CHARACTERS = 100


@dataclass(frozen=True)
class SideTotals:
    """Holds the figures of one side over the corpus."""

    name: str
    match: str
    engine: str
    tokens: int
    bytes_per_token: float
    # How many entries have distinct bytes, and the share of them that the other side has too.
    vocabulary: int
    vocabulary_overlap: float


@dataclass(frozen=True)
class Share:
    """Holds how many groups are of one kind, and their share of all groups."""

    groups: int
    share: float


@dataclass(frozen=True)
class FrequentSpan:
    """Describes a span that disagreed from `count` to `count_at_most` times.

    The ids and the pieces are those of one occurrence.
    """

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
    """Describes a text with a high `share` of groups that are not one to one."""

    number: int
    preview: str
    groups: int
    disagreeing: int
    share: float
    student_tokens: int
    teacher_tokens: int


@dataclass(frozen=True)
class Summary:
    """Holds the statistics of a corpus. docs/guides/comparing-tokenizers.md describes them."""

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
    """Adds up comparisons one at a time, and gives their `Summary`."""

    def __init__(self, student: Side, teacher: Side) -> None:
        self._student, self._teacher = student, teacher
        self.texts = self._bytes = self._student_tokens = self._teacher_tokens = 0
        self._kinds = np.zeros(len(KINDS), np.int64)
        self._spans: Frequent[bytes, tuple[Kind, list[int], list[int]]] = Frequent(_SPANS_HELD)
        # A min-heap of the worst texts, each after its rank, so that the mildest is dropped first.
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
                student_ids, teacher_ids = (
                    row.student.ids[span.student],
                    row.teacher.ids[span.teacher],
                )
                self._spans.insert(key, (span.kind, student_ids.tolist(), teacher_ids.tolist()))

    def _rank(self, row: Comparison) -> None:
        """Keeps `row` if it is among the worst: by share, then by count, and then the earliest."""
        disagreeing = row.disagreeing
        rank = disagreeing / len(row.end), disagreeing, -row.number
        if len(self._worst) == _LISTED:
            mildest_rank = self._worst[0][:-1]
            if rank < mildest_rank:
                return
            heapq.heappop(self._worst)
        # The row's arrays are views, which would keep its whole batch in memory.
        heapq.heappush(self._worst, (*rank, copy.deepcopy(row)))

    @property
    def worst(self) -> list[Comparison]:
        """Returns the texts that disagree most, the worst first."""
        return [entry[-1] for entry in sorted(self._worst, reverse=True)]

    def summary(self) -> Summary:
        student, teacher = self._student, self._teacher
        shared = len(student.vocabulary & teacher.vocabulary)
        groups = int(self._kinds.sum())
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
        return SideTotals(
            name=side.name,
            match=side.match,
            engine=side.engine,
            tokens=tokens,
            bytes_per_token=_ratio(self._bytes, tokens),
            vocabulary=len(side.vocabulary),
            vocabulary_overlap=_ratio(shared, len(side.vocabulary)),
        )

    def _frequent_spans(self) -> list[FrequentSpan]:
        listed = []
        for data, tally in self._spans.top(_LISTED):
            kind, student_ids, teacher_ids = tally.example
            span = FrequentSpan(
                text=data.decode(),
                kind=KINDS[kind],
                count=tally.count,
                count_at_most=tally.count + tally.missed,
                student_ids=student_ids,
                student_pieces=self._student.pieces(student_ids),
                teacher_ids=teacher_ids,
                teacher_pieces=self._teacher.pieces(teacher_ids),
            )
            listed.append(span)
        return listed


def _worst_text(row: Comparison) -> WorstText:
    preview = row.data.decode()
    if len(preview) > _PREVIEW_CHARACTERS:
        preview = preview[: _PREVIEW_CHARACTERS - 1] + "…"
    groups = len(row.end)
    return WorstText(
        number=row.number,
        preview=preview,
        groups=groups,
        disagreeing=row.disagreeing,
        share=row.disagreeing / groups,
        student_tokens=len(row.student.ids),
        teacher_tokens=len(row.teacher.ids),
    )


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
