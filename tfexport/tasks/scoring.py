"""`score` and `score_ids`: the log-probability of each token under a decoder."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.batching.columns import packed, placed, unpacked
from tfexport.batching.queue import BatchQueue
from tfexport.references.parity import ask, require
from tfexport.tasks.base import Task
from tfexport.tasks.checking import CheckRun
from tfexport.tasks.errors import Errors, Outputs
from tfexport.tasks.prompts import TOLERANCE, Prompts
from tfexport.tokenizer.flat import lengths_of, select, to_dense
from tfexport.tokenizer.template import FIRST, InputTemplate, slots
from tfexport.tokenizer.templating import TokenRows


class Scoring(Task):
    """It is checked on the continuations that `Generation` records."""

    signatures = ("score", "score_ids")
    runs_model = True

    def offered(self) -> Sequence[str]:
        return (
            self.signatures if self.bundle.generation and not self.plan.network.has_encoder else ()
        )

    @cached_property
    def _run(self) -> Any:
        def batch(rows: tf.Tensor) -> tf.Tensor:
            ids, splits = unpacked(rows, tf.int32)
            length = lengths_of(splits)
            scores = self.plan.network.log_probabilities(to_dense(ids, splits), length)
            return packed(select(scores, tf.sequence_mask(length)), splits)

        def run(ids: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
            rows = TokenRows.from_padded(ids, length)
            queue = BatchQueue(self.plan.batch_thread, "score", batch)
            order, scores = queue.in_slices(packed(rows.ids, rows.splits), length)
            scores = unpacked(placed(scores, order, tf.size(length)), tf.float32)
            return to_dense(*scores, tf.shape(ids)[1])

        return tf.function(
            run,
            input_signature=[tf.TensorSpec([None] * rank, tf.int32) for rank in (2, 1)],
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
            logprobs=self._run(ids, length)[:, before:],
            scored_from=errors.clear(tf.fill([errors.rows], 0 if before else 1)),
        )

    def score_ids(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors = Errors(length, self.limits)
        return errors.reply(
            logprobs=self._run(*self._checked(errors, token_ids, length)),
            scored_from=errors.clear(tf.ones_like(length)),
        )

    def _checked(
        self, errors: Errors, ids: tf.Tensor, length: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        ids, length = Prompts(self.plan).checked(errors, ids, length)
        errors.check_model_tokens(length)
        return tf.where(errors.ok[:, None], ids, 0), errors.clear(length)

    @staticmethod
    def check_score_ids(run: CheckRun) -> None:
        cases = run.expected.continuations
        reply = ask(run.served, "score_ids", [case.prompt + case.ids for case in cases.values()])
        for (text, case), row in zip(cases.items(), reply["logprobs"], strict=True):
            _require_close(
                "score_ids", text, row[len(case.prompt) :][: len(case.ids)], case.logprobs
            )

    @staticmethod
    def check_score(run: CheckRun) -> None:
        assert run.manifest.model
        texts, prefix = list(run.expected.continuations), run.manifest.model["prompt_prefix"]
        reply = ask(run.served, "score", texts)
        by_ids = ask(run.served, "score_ids", [prefix + run.ids[text] for text in texts])[
            "logprobs"
        ]
        for row, text in enumerate(texts):
            size = reply["length"][row]
            require("score", text, reply["token_ids"][row, :size].tolist(), run.ids[text])
            _require_close(
                "score", text, reply["logprobs"][row, :size], by_ids[row, len(prefix) :][:size]
            )


def _require_close(
    signature: str, text: str, got: np.ndarray, wanted: Sequence[float] | np.ndarray
) -> None:
    if not np.allclose(got, wanted, rtol=0, atol=TOLERANCE):
        require(signature, text, got.tolist(), list(wanted))
