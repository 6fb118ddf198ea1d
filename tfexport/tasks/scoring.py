"""`score` and `score_ids`: the log-probability of each token under a decoder."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.references.parity import (
    ask,
    require,
)
from tfexport.tasks.base import Task
from tfexport.tasks.checking import CheckRun
from tfexport.tasks.errors import Errors, Outputs
from tfexport.tasks.prompts import TOLERANCE, Prompts
from tfexport.tokenizer.template import FIRST, InputTemplate, slots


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
        return tf.function(
            self.plan.network.log_probabilities,
            input_signature=[tf.TensorSpec([None] * rank, tf.int32) for rank in (2, 1)],
            autograph=False,
        )

    def score(self, text: tf.Tensor) -> Outputs:
        errors, prompts = Errors(text, self.limits), Prompts(self.plan)
        before = len(prefix := prompts.settings.prompt.prefix)
        template = InputTemplate(slots([*prefix, FIRST]), length=prompts.window)
        ids, length = prompts.checked(errors, *prompts.of_text(errors, text, template))
        return errors.reply(
            token_ids=ids[:, before:],
            length=tf.maximum(length - before, 0),
            logprobs=self._run(ids, length)[:, before:],
            scored_from=errors.clear(tf.fill([errors.rows], 0 if before else 1)),
        )

    def score_ids(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors = Errors(length, self.limits)
        return errors.reply(
            logprobs=self._run(*Prompts(self.plan).checked(errors, token_ids, length)),
            scored_from=errors.clear(tf.ones_like(length)),
        )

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
