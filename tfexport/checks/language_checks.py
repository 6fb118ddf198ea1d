"""Calls each language-model signature, and compares it with KerasHub's stored answers."""

from collections.abc import Sequence

import numpy as np

from tfexport.archive.contract import Tensors, trimmed
from tfexport.archive.manifest import Manifest
from tfexport.checks.expected import Continuation, Expected
from tfexport.checks.parity import Served, ask, require

# How far float32 rounding can move a logit or a log-probability.
TOLERANCE = 1e-3


def agreed_ids(wanted: Continuation, got: list[int], end_ids: Sequence[int]) -> list[int]:
    """The reference's ids, following `got` from a step where the top two tie within rounding."""
    for step, id_ in enumerate(wanted.ids):
        ours = got[step] if step < len(got) else None
        if ours != (None if id_ in end_ids else id_):
            second = wanted.runners_up[step]
            tied = wanted.margins[step] < TOLERANCE
            if tied and ours == (None if second in end_ids else second):
                return got
            break
    return [id_ for id_ in wanted.ids if id_ not in end_ids]


class LanguageChecks:
    def __init__(self, served: Served, manifest: Manifest, expected: Expected) -> None:
        assert manifest.model
        self._served, self._model = served, manifest.model
        self._texts, self._cases = list(expected.continuations), [*expected.continuations.values()]

    def _compare(self, signature: str, reply: Tensors, most: int | None = None) -> None:
        rows = trimmed(reply["token_ids"], reply["length"])
        for row, (text, case, got) in enumerate(zip(self._texts, self._cases, rows, strict=False)):
            require(
                f"{signature} (prompt_length)", text, reply["prompt_length"][row], len(case.prompt)
            )
            got = got[: len(case.ids)]
            require(signature, text, got, agreed_ids(case, got, self._model["end_ids"])[:most])

    def serving_default(self) -> None:
        reply = ask(self._served, "serving_default", self._texts[:1])
        self._compare("serving_default", reply, self._model["max_new_tokens"])

    def generate(self) -> None:
        steps = [len(case.ids) for case in self._cases]
        self._compare("generate", ask(self._served, "generate", self._texts, max_new_tokens=steps))

    def generate_ids(self) -> None:
        prompts, steps = [c.prompt for c in self._cases], [len(c.ids) for c in self._cases]
        self._compare(
            "generate_ids", ask(self._served, "generate_ids", prompts, max_new_tokens=steps)
        )

    def score_ids(self) -> None:
        reply = ask(self._served, "score_ids", [case.prompt + case.ids for case in self._cases])
        for text, case, row in zip(self._texts, self._cases, reply["logprobs"], strict=True):
            _require_close(
                "score_ids", text, row[len(case.prompt) :][: len(case.ids)], case.logprobs
            )

    def score(self) -> None:
        before = len(self._model["prompt_prefix"])
        reply = ask(self._served, "score", self._texts)
        by_ids = ask(self._served, "score_ids", [case.prompt for case in self._cases])["logprobs"]
        for row, (text, case) in enumerate(zip(self._texts, self._cases, strict=True)):
            size = reply["length"][row]
            require("score", text, reply["token_ids"][row, :size].tolist(), case.prompt[before:])
            _require_close(
                "score", text, reply["logprobs"][row, :size], by_ids[row, before:][:size]
            )


def _require_close(
    signature: str, text: str, got: np.ndarray, wanted: Sequence[float] | np.ndarray
) -> None:
    if not np.allclose(got, wanted, rtol=0, atol=TOLERANCE):
        require(signature, text, got.tolist(), list(wanted))
