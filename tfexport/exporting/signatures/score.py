"""`score`, `score_ids` and `top_logprobs`: the log-probability of each token under a decoder."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.pooled_states import plain
from tfexport.exporting.signatures.shared.prompts import Prompts
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs, widest
from tfexport.format.signatures import MOST_TOP_K
from tfexport.models.decoding.scoring import ScoreTable
from tfexport.ops.batching.columns import packed, placed, unpacked
from tfexport.ops.batching.queue import BatchQueue
from tfexport.ops.ragged import row_of, select, splits_of, to_dense
from tfexport.sources.references.expected import Continuation, Expected
from tfexport.sources.references.hard_texts import PASSAGE
from tfexport.sources.references.models import Forward, features
from tfexport.sources.references.parity import ask, require
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import FIRST, InputTemplate, slots

# Of the likeliest tokens at a place.
_CHECKED, _STORED = 3, 32
_TOP_OUTPUTS = ("logprobs", "top_ids", "top_logprobs")


class Scoring(Task):
    """It is checked on the continuations that `GenerationTask` records."""

    signatures = ("score", "score_ids", "top_logprobs")
    builds_on, runs_model = "generate", True

    def available(self) -> Sequence[str]:
        return (
            self.signatures if self.bundle.generation and not self.plan.network.has_encoder else ()
        )

    @cached_property
    def _run(self) -> Any:
        """Gives a `ScoreTable` for each row, as `[B, T, 1 + 2k]`."""

        def batch(columns: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            (ids, splits), k = unpacked(columns[0], tf.int32), columns[1]
            scores = ScoreTable(TokenRows(ids, tf.zeros_like(ids), splits), widest(k))
            table = self.plan.network.log_probabilities(scores)
            wanted = tf.sequence_mask(tf.gather(1 + 2 * k, row_of(splits)), tf.shape(table)[1])
            return packed(select(table, wanted), splits_of(scores.length * (1 + 2 * k)))

        def run(ids: tf.Tensor, length: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
            rows = TokenRows.from_padded(ids, length)
            queue = BatchQueue(self.plan.batch_thread, "score", batch)
            columns = packed(rows.ids, rows.splits), tf.fill(tf.shape(length), k)
            order, found = queue.in_slices(columns, length)
            flat = unpacked(placed(found, order, tf.size(length)), tf.float32)
            shape = [tf.size(length), tf.shape(ids)[1], 1 + 2 * k]
            return tf.reshape(to_dense(*flat, shape[1] * shape[2]), shape)

        return tf.function(
            run,
            input_signature=[tf.TensorSpec([None] * rank, tf.int32) for rank in (2, 1, 0)],
            autograph=False,
        )

    def score(self, text: tf.Tensor) -> Outputs:
        errors, prompts = Errors(text, self.limits, padded_outputs=2), Prompts(self.plan)
        before = len(prefix := prompts.settings.prompt.prefix)
        template = InputTemplate(slots([*prefix, FIRST]), length=prompts.window)
        ids, length = self._checked(errors, *prompts.of_text(errors, text, template))
        return errors.reply(
            token_ids=ids[:, before:],
            length=tf.maximum(length - before, 0),
            logprobs=self._run(ids, length, 0)[:, before:, 0],
            scored_from=errors.clear(tf.fill([errors.rows], 0 if before else 1)),
        )

    def score_ids(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors = Errors(length, self.limits)
        return errors.reply(
            logprobs=self._run(*self._checked(errors, token_ids, length), 0)[:, :, 0],
            scored_from=errors.clear(tf.ones_like(length)),
        )

    def top_logprobs(self, token_ids: tf.Tensor, length: tf.Tensor, k: tf.Tensor) -> Outputs:
        errors, most = (
            Errors(length, self.limits, padded_outputs=3),
            min(MOST_TOP_K, self.plan.network.entries),
        )
        errors.add((k < 1) | (k > most), "invalid_option", f"k must be from 1 to {most}")
        ids, length = Prompts(self.plan).checked(errors, token_ids, length)
        errors.check_width(length * widest(errors.clear(k)))
        ids, length = self._checked(errors, ids, errors.clear(length))
        k = errors.clear(k)
        table = self._run(ids[:, : widest(length)], length, widest(k))
        wanted = tf.sequence_mask(k, widest(k))[:, None]
        return errors.reply(
            top_ids=tf.cast(tf.where(wanted, table[:, :, 1::2], 0.0), tf.int32),
            top_logprobs=tf.where(wanted, table[:, :, 2::2], 0.0),
            logprobs=table[:, :, 0],
            scored_from=errors.clear(tf.ones_like(length)),
        )

    def _checked(
        self, errors: Errors, ids: tf.Tensor, length: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        ids, length = Prompts(self.plan).checked(errors, ids, length)
        errors.check_model_tokens(length)
        return tf.where(errors.ok[:, None], ids, 0), errors.clear(length)

    def record(self, expected: Expected, forward: Forward) -> None:
        """The reference's likeliest tokens all through a passage, for `measure_distance`."""
        if self.plan.network.dtype == "float32":
            return
        prompts, entries = Prompts(self.plan), self.plan.network.entries
        (own,) = self.bundle.tokenizer.reference([PASSAGE])
        ids = [*prompts.settings.prompt.prefix, *(x for x in own if 0 <= x < entries)]
        ids = ids[: prompts.window]
        (table,) = forward.next_tokens([features(ids[:-1])], [len(ids) - 1])
        best = np.argsort(-table, kind="stable")[:, :_STORED]
        found = {"top_ids": best, "top_logprobs": np.take_along_axis(table, best, 1)}
        expected.encoder["distance"] = [plain(found | {"token_ids": ids})]

    @staticmethod
    def check_score_ids(run: CheckRun) -> None:
        for cases in run.continuations():
            reply = ask(run.served, "score_ids", [x.prompt + x.ids for x in cases.values()])
            for (text, case), row in zip(cases.items(), reply["logprobs"], strict=True):
                got = row[len(case.prompt) :][: len(case.ids)]
                _require_close(run, "score_ids", text, got, case.logprobs)

    @staticmethod
    def check_top_logprobs(run: CheckRun) -> None:
        for cases in run.continuations():
            rows = [case.prompt + case.ids for case in cases.values()]
            reply = ask(run.served, "top_logprobs", rows, k=_CHECKED)
            for row, (text, case) in enumerate(cases.items()):
                own = slice(len(case.prompt), len(rows[row]))
                _check_likeliest(run, text, case, *(reply[x][row, own] for x in _TOP_OUTPUTS))

    @staticmethod
    def check_score(run: CheckRun) -> None:
        """The first request shows that a text is scored as its ids are."""
        assert run.manifest.model
        cases, prefix = next(run.continuations()), run.manifest.model.prompt_prefix
        suffix = run.manifest.model.prompt_suffix
        rows = [case.prompt[: len(case.prompt) - len(suffix)] for case in cases.values()]
        reply = ask(run.served, "score", list(cases))
        by_ids = ask(run.served, "score_ids", rows)["logprobs"]
        for row, text in enumerate(cases):
            size, wanted = reply["length"][row], rows[row][len(prefix) :]
            require("score", text, reply["token_ids"][row, :size].tolist(), wanted)
            _require_close(
                run, "score", text, reply["logprobs"][row, :size], by_ids[row, len(prefix) :][:size]
            )


def _check_likeliest(
    run: CheckRun,
    text: str,
    case: Continuation,
    logprobs: np.ndarray,
    top_ids: np.ndarray,
    top_logprobs: np.ndarray,
) -> None:
    """`logprobs` is `[steps]`, and the other two arrays are `[steps, k]`."""
    _require_close(run, "top_logprobs", text, logprobs, case.logprobs)
    wanted = np.array(case.top_logprobs)
    _require_close(run, "top_logprobs", text, top_logprobs, wanted[:, :_CHECKED])
    # From the first near tie on, the order is open.
    settled = np.cumprod(-np.diff(wanted) > 2 * run.rounding.logits, 1, bool)[:, :_CHECKED]
    ids = top_ids, np.array(case.top_ids)[:, :_CHECKED]
    require("top_logprobs (ids)", text, *(one[settled].tolist() for one in ids))


def _require_close(
    run: CheckRun, signature: str, text: str, got: np.ndarray, wanted: Sequence[float] | np.ndarray
) -> None:
    if not np.allclose(got, wanted, rtol=0, atol=run.rounding.logits):
        require(signature, text, got.tolist(), list(wanted))
