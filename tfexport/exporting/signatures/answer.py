"""`answer` and `answer_document`: the span of a context that best answers a question."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.shared.checks import CheckRun, shown
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.exporting.signatures.shared.token_heads import TokenTask
from tfexport.exporting.signatures.shared.tolerances import BFLOAT16, FLOAT32
from tfexport.exporting.signatures.shared.windows import (
    CUT,
    ReferenceWindow,
    checked_overlap,
    reference_cases,
    windows_of,
)
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.format.signatures import Tensors, request
from tfexport.models.tuned.heads import through
from tfexport.models.tuned.layers import MASKED
from tfexport.ops.batching.columns import take_rows
from tfexport.ops.ragged import row_of
from tfexport.sources.references.expected import Answers, Expected
from tfexport.sources.references.models import Forward, log_softmax
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import TokenRows

_STORED_SPANS = 32
# SQuAD's own bound. With none, a span could run from one good answer to the end of another.
MAX_ANSWER_TOKENS = 30


class _Best(NamedTuple):
    """For each window, its best span and its "no answer": the sum of two logits, and a chance."""

    # These count from the context's first token in the window.
    first: tf.Tensor
    last: tf.Tensor
    logit: tf.Tensor
    chance: tf.Tensor
    null_logit: tf.Tensor
    null_chance: tf.Tensor


class Answering(TokenTask):
    signatures = ("answer", "answer_document")

    def answer(self, text: tf.Tensor, text_pair: tf.Tensor) -> Outputs:
        return self._run(text, text_pair, tf.fill(tf.shape(text), CUT), tf.fill(tf.shape(text), ""))

    def answer_document(self, text: tf.Tensor, text_pair: tf.Tensor, overlap: tf.Tensor) -> Outputs:
        errors = Errors(text, self.limits)
        found = self._run(text, text_pair, checked_overlap(errors, overlap), errors.messages)
        return {name: values for name, values in found.items() if name != "truncated"}

    @cached_property
    def _run(self) -> Any:
        return self.shared_by_signatures(self._answer, tf.string, tf.string, tf.int32, tf.string)

    def _answer(
        self, question: tf.Tensor, context: tf.Tensor, overlap: tf.Tensor, messages: tf.Tensor
    ) -> Outputs:
        errors = Errors(question, self.limits)
        errors.messages = messages
        windows = windows_of(self.plan, errors, context, overlap, question)
        found = self.in_batches(windows.framed, self._read, (windows.offset, windows.size))
        row = row_of(windows.splits)
        # A row with no window, or an empty one, gets the zeros that are added at the end.
        found, first = tf.nest.map_structure(lambda x: tf.pad(x, [[0, 1]]), (found, windows.first))
        row = tf.where(windows.size > 0, row, -1)
        at, at_null = (_argmax(x[:-1], row, errors.rows) for x in (found.logit, -found.null_logit))
        best, null = take_rows(found, at), take_rows(found, at_null)
        abstains = (null.null_logit > best.logit) & self.head.may_abstain
        has_answer = (at < tf.size(row)) & ~abstains
        first = tf.gather(first, at)
        edges = windows.edges(first + best.first, first + best.last, best.first == 0)
        start, end = (tf.where(has_answer, edge, 0) for edge in edges)
        return errors.reply(
            answer=tf.strings.substr(context, start, end - start),
            start=start,
            end=end,
            score=tf.where(abstains, null.null_chance, best.chance),
            truncated=windows.truncated,
        )

    def _read(self, hidden: tf.Tensor, rows: TokenRows, columns: Any) -> _Best:
        logits, row = through(self.layers(), hidden), row_of(rows.splits)
        offset, size = take_rows(columns, row)
        column, count = tf.range(tf.size(row)) - tf.gather(rows.splits, row), tf.size(columns[0])
        inside = (column >= offset) & (column < offset + size)
        # The token that opens a row stands for no answer, and shares the softmax.
        counted = tf.where((inside | (column == 0))[:, None], logits, MASKED)
        counted -= tf.gather(tf.math.unsorted_segment_max(counted, row, count), row)
        totals = tf.math.unsorted_segment_sum(tf.exp(counted), row, count)
        chances = tf.exp(counted) / tf.gather(totals, row)

        reach = tf.range(MAX_ANSWER_TOKENS)
        is_valid = inside[:, None] & (reach < (offset + size - column)[:, None])
        ends = tf.where(is_valid, tf.range(tf.size(row))[:, None] + reach, 0)
        sums = tf.where(is_valid, logits[:, :1] + tf.gather(logits[:, 1], ends), MASKED)
        first = _argmax(tf.reduce_max(sums, 1), row, count)
        last = first + tf.argmax(tf.gather(sums, first), 1, tf.int32)

        def span(first: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logit = tf.gather(logits[:, 0], first) + tf.gather(logits[:, 1], last)
            return logit, tf.gather(chances[:, 0], first) * tf.gather(chances[:, 1], last)

        opening = rows.splits[:-1]
        base = opening + columns[0]
        return _Best(first - base, last - base, *span(first, last), *span(opening, opening))

    def warm_up(self, signature: str) -> Tensors:
        signature = "answer" if signature == "serving_default" else signature
        return request(signature, ["Who?"], text_pair="Warm up tfexport.")

    def facts(self) -> dict[str, Any]:
        return {"token_head": TokenHeadInfo("answer", no_answer=self.head.may_abstain)}

    def record(self, expected: Expected, forward: Forward) -> None:
        expected.encoder |= {name: [] for name in self.signatures}
        for signature, case, windows in reference_cases(self.plan, "answer", "Who?"):
            logits = self.reference_logits(forward, [window.row for window in windows])
            case["spans"] = _likeliest(windows, logits, self.head.may_abstain)
            expected.encoder[signature].append(case)

    @staticmethod
    def check_answer(run: CheckRun, signature: str = "answer") -> None:
        for case, row in run.answers(signature, signature):
            got = [int(row["start"]), int(row["end"])]
            most = FLOAT32.values if run.rounding == FLOAT32 else run.rounding.logits
            near = [span for span in case["spans"] if span.get("gap", 0) <= most]
            tied = [span for span in near if span["edges"] == got] or near
            wanted = min(tied, key=lambda span: abs(span["score"] - row["score"]))
            require(signature, shown(case), got, wanted["edges"])
            run.require_close(signature, "score", case | wanted, row["score"])
            text = case["text_pair"].encode()[got[0] : got[1]]
            require(f"{signature} (answer)", shown(case), bytes(row["answer"]), text)

    @classmethod
    def check_answer_document(cls, run: CheckRun) -> None:
        cls.check_answer(run, "answer_document")


def _argmax(values: tf.Tensor, row: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """For each row, the index of its highest value, or the number of values if it has none."""
    highest, size = tf.math.unsorted_segment_max(values, row, rows), tf.size(values)
    at = tf.where(values < tf.gather(highest, tf.maximum(row, 0)), size, tf.range(size))
    return tf.minimum(tf.math.unsorted_segment_min(at, row, rows), size)


def _likeliest(
    windows: Sequence[ReferenceWindow], logits: Sequence[np.ndarray], may_abstain: bool
) -> list[Answers]:
    """Every span is tried. The best comes first, and then those within rounding of it."""
    found, nulls = [], []
    for window, table in zip(windows, logits, strict=True):
        own = table[[0, *window.places]].T
        (starts, ends), chances = own.tolist(), np.exp(log_softmax(own)).tolist()
        nulls.append((starts[0] + ends[0], [0, 0], chances[0][0] * chances[1][0]))
        for i in range(1, len(starts)):
            for j in range(i, min(i + MAX_ANSWER_TOKENS, len(ends))):
                edges = [window.spans[i - 1][0], window.spans[j - 1][1]]
                found.append((starts[i] + ends[j], edges, chances[0][i] * chances[1][j]))
    # No answer competes with its lowest logit over the windows.
    lowest = min(nulls)[0]
    best = max([span[0] for span in found] + [lowest] * may_abstain)
    close = [(best - span[0], span) for span in found]
    close += [(max(best, null[0]) - lowest, null) for null in nulls if may_abstain]
    close = sorted(close)[:_STORED_SPANS]
    return [
        {"edges": edges, "score": round(chance, 7), "gap": round(gap, 6)}
        for gap, (_, edges, chance) in close
        if gap < BFLOAT16.logits
    ]
