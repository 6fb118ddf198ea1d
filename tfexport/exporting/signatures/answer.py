"""Builds `answer` and `answer_document`, which find the span that best answers a question."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.shared.checks import CheckRun, texts_of_case
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.token_heads import TokenHeadBuilder
from tfexport.exporting.signatures.shared.tolerances import BFLOAT16, FLOAT32
from tfexport.exporting.signatures.shared.windows import (
    SINGLE_WINDOW,
    ReferenceWindow,
    checked_overlap,
    reference_cases,
    windows_of,
)
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.format.payloads import Tensors, request
from tfexport.models.tuned.layers import MASKED
from tfexport.ops.batching.columns import take_rows
from tfexport.ops.ragged import row_of
from tfexport.sources.references.expected import Answers, Expected
from tfexport.sources.references.models import Forward, log_softmax
from tfexport.sources.references.parity import require
from tfexport.tokenizer.framing import TokenRows

# A stored case keeps at most this many spans that tie for the best.
_STORED_SPANS = 32
# This is SQuAD's usual bound. With none, a span could run from one good answer to another's end.
MAX_ANSWER_TOKENS = 30


class _BestSpans(NamedTuple):
    """Holds each window's best span and its "no answer" (null) span. Each field is `[windows]`.

    A span's logit is its start logit plus its end logit. Its probability is the product of theirs.
    """

    # The span's first and last token, counted from the context's first token in the window.
    first: tf.Tensor
    last: tf.Tensor
    logit: tf.Tensor
    probability: tf.Tensor
    null_logit: tf.Tensor
    null_probability: tf.Tensor


class _ReferenceSpan(NamedTuple):
    """Holds a span as the reference scores it."""

    logit: float
    # The span's start and end in the context, in bytes.
    edges: list[int]
    probability: float


class AnswerBuilder(TokenHeadBuilder):
    """Builds `answer` and `answer_document`, for a model with a question-answering head."""

    signatures = ("answer", "answer_document")

    def answer(self, text: tf.Tensor, text_pair: tf.Tensor) -> Outputs:
        """Answers the question `text` from the first window of the context `text_pair`.

        Both inputs are `[rows]`. So are the outputs: `answer`, its `start` and `end` in bytes,
        `score` and `truncated`.
        """
        one_window = tf.fill(tf.shape(text), SINGLE_WINDOW)
        no_errors = tf.fill(tf.shape(text), "")
        return self._run(text, text_pair, one_window, no_errors)

    def answer_document(self, text: tf.Tensor, text_pair: tf.Tensor, overlap: tf.Tensor) -> Outputs:
        """Answers from all of the context, in windows that share `overlap` tokens.

        Each input is `[rows]`. The outputs are those of `answer`, without `truncated`.
        """
        errors = RowErrors(text, self.limits)
        outputs = self._run(text, text_pair, checked_overlap(errors, overlap), errors.messages)
        return {name: values for name, values in outputs.items() if name != "truncated"}

    @cached_property
    def _run(self) -> Callable[..., Outputs]:
        """This is `_answer`, traced once for both signatures."""
        return self.shared_by_signatures(self._answer, tf.string, tf.string, tf.int32, tf.string)

    def _answer(
        self, question: tf.Tensor, context: tf.Tensor, overlap: tf.Tensor, messages: tf.Tensor
    ) -> Outputs:
        """Returns the outputs of `answer`. Inputs are `[rows]`; `messages` are earlier errors."""
        errors = RowErrors(question, self.limits)
        errors.messages = messages
        windows = windows_of(self.plan, errors, context, overlap, question)
        spans = self.in_batches(windows.framed, self._best_spans, (windows.offset, windows.size))
        row = row_of(windows.splits)
        # A row with no window, or an empty one, gets the zeros that are added at the end.
        spans, window_first = tf.nest.map_structure(
            lambda column: tf.pad(column, [[0, 1]]), (spans, windows.first)
        )
        row = tf.where(windows.size > 0, row, -1)
        best_window = _argmax_by_row(spans.logit[:-1], row, errors.rows)
        # "No answer" competes with its lowest logit over the windows.
        null_window = _argmax_by_row((-spans.null_logit)[:-1], row, errors.rows)
        best = take_rows(spans, best_window)
        null = take_rows(spans, null_window)
        abstains = (null.null_logit > best.logit) & self.head.may_abstain
        has_answer = (best_window < tf.size(row)) & ~abstains
        first = tf.gather(window_first, best_window)
        edges = windows.edges(first + best.first, first + best.last, best.first == 0)
        start, end = (tf.where(has_answer, edge, 0) for edge in edges)
        return errors.reply(
            answer=tf.strings.substr(context, start, end - start),
            start=start,
            end=end,
            score=tf.where(abstains, null.null_probability, best.probability),
            truncated=windows.truncated,
        )

    def _best_spans(
        self, hidden: tf.Tensor, rows: TokenRows, contexts: tuple[tf.Tensor, tf.Tensor]
    ) -> _BestSpans:
        """Finds the best span of each window, from its hidden states `[tokens, width]`.

        Each of `rows` is a window. `contexts` has where the context starts in each and how many
        tokens it has, both `[windows]`.
        """
        # `[tokens, 2]`: the logits of starting and of ending at each token.
        logits = self.plan.network.token_logits(hidden)
        window = row_of(rows.splits)
        offset, size = take_rows(contexts, window)
        position = tf.range(tf.size(window)) - tf.gather(rows.splits, window)
        num_windows = tf.size(contexts[0])
        in_context = (position >= offset) & (position < offset + size)

        # A softmax within each window. Its first token stands for no answer, and takes part.
        shifted = tf.where((in_context | (position == 0))[:, None], logits, MASKED)
        shifted -= tf.gather(tf.math.unsorted_segment_max(shifted, window, num_windows), window)
        totals = tf.math.unsorted_segment_sum(tf.exp(shifted), window, num_windows)
        probabilities = tf.exp(shifted) / tf.gather(totals, window)

        # `[tokens, MAX_ANSWER_TOKENS]`: the spans that start at each token, from the shortest up.
        distances = tf.range(MAX_ANSWER_TOKENS)
        is_valid = in_context[:, None] & (distances < (offset + size - position)[:, None])
        ends = tf.where(is_valid, tf.range(tf.size(window))[:, None] + distances, 0)
        span_logits = tf.where(is_valid, logits[:, :1] + tf.gather(logits[:, 1], ends), MASKED)
        first = _argmax_by_row(tf.reduce_max(span_logits, 1), window, num_windows)
        last = first + tf.argmax(tf.gather(span_logits, first), 1, tf.int32)

        def score(first: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """Returns the logit and the probability of one span a window, each `[windows]`."""
            logit = tf.gather(logits[:, 0], first) + tf.gather(logits[:, 1], last)
            start_probability = tf.gather(probabilities[:, 0], first)
            return logit, start_probability * tf.gather(probabilities[:, 1], last)

        window_start = rows.splits[:-1]
        context_start = window_start + contexts[0]
        return _BestSpans(
            first - context_start,
            last - context_start,
            *score(first, last),
            *score(window_start, window_start),
        )

    def warm_up_request(self, signature: str) -> Tensors:
        signature = "answer" if signature == "serving_default" else signature
        return request(signature, ["Who?"], text_pair="Warm up tfexport.")

    def manifest_fields(self) -> dict[str, Any]:
        return {"token_head": TokenHeadInfo("answer", no_answer=self.head.may_abstain)}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        expected.encoder |= {name: [] for name in self.signatures}
        for signature, case, windows in reference_cases(self.plan, "answer", "Who?"):
            logits = self.reference_logits(forward, [window.row for window in windows])
            case["spans"] = _likeliest_spans(windows, logits, self.head.may_abstain)
            expected.encoder[signature].append(case)

    @staticmethod
    def check_answer(run: CheckRun, signature: str = "answer") -> None:
        """Checks that the served span is the reference's best, or ties with it within rounding."""
        for case, row in run.answers(signature, signature):
            got = [int(row["start"]), int(row["end"])]
            max_gap = FLOAT32.values if run.rounding == FLOAT32 else run.rounding.logits
            near = [span for span in case["spans"] if span.get("gap", 0) <= max_gap]
            tied = [span for span in near if span["edges"] == got] or near
            wanted = min(tied, key=lambda span: abs(span["score"] - row["score"]))
            require(signature, texts_of_case(case), got, wanted["edges"])
            run.require_close(signature, "score", case | wanted, row["score"])
            text = case["text_pair"].encode()[got[0] : got[1]]
            require(f"{signature} (answer)", texts_of_case(case), bytes(row["answer"]), text)

    @classmethod
    def check_answer_document(cls, run: CheckRun) -> None:
        cls.check_answer(run, "answer_document")


def _argmax_by_row(values: tf.Tensor, row: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns the index of each row's highest value, `[rows]`, or `n` for a row that has none.

    `values` is `[n]`, and `row` `[n]` says which row each belongs to, with -1 for none.
    """
    highest = tf.math.unsorted_segment_max(values, row, rows)
    size = tf.size(values)
    index = tf.where(values < tf.gather(highest, tf.maximum(row, 0)), size, tf.range(size))
    return tf.minimum(tf.math.unsorted_segment_min(index, row, rows), size)


def _likeliest_spans(
    windows: Sequence[ReferenceWindow], logits: Sequence[np.ndarray], may_abstain: bool
) -> list[Answers]:
    """Tries every span, and returns the best and then those within rounding of it.

    `logits` has an array `[tokens, 2]` for each window.
    """
    spans, nulls = [], []
    for window, window_logits in zip(windows, logits, strict=True):
        # `[2, 1 + context tokens]`, where index 0 stands for no answer.
        context_logits = window_logits[[0, *window.places]].T
        start_logits, end_logits = context_logits.tolist()
        start_probs, end_probs = np.exp(log_softmax(context_logits)).tolist()
        nulls.append(
            _ReferenceSpan(start_logits[0] + end_logits[0], [0, 0], start_probs[0] * end_probs[0])
        )
        for i in range(1, len(start_logits)):
            for j in range(i, min(i + MAX_ANSWER_TOKENS, len(end_logits))):
                edges = [window.spans[i - 1][0], window.spans[j - 1][1]]
                logit = start_logits[i] + end_logits[j]
                spans.append(_ReferenceSpan(logit, edges, start_probs[i] * end_probs[j]))

    # "No answer" competes with its lowest logit over the windows.
    null_logit = min(nulls).logit
    competing = [span.logit for span in spans]
    if may_abstain:
        competing.append(null_logit)
    best_logit = max(competing)
    # A span's gap is how far the logits would have to move for it to win.
    gaps = [(best_logit - span.logit, span) for span in spans]
    if may_abstain:
        gaps += [(max(best_logit, null.logit) - null_logit, null) for null in nulls]
    return [
        {"edges": span.edges, "score": round(span.probability, 7), "gap": round(gap, 6)}
        for gap, span in sorted(gaps)[:_STORED_SPANS]
        if gap < BFLOAT16.logits
    ]
