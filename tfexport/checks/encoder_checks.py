"""Calls each signature that gives embeddings or labels, and compares it with stored answers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfexport.archive.contract import Tensors
from tfexport.archive.manifest import Manifest
from tfexport.checks.expected import Answers, Expected
from tfexport.checks.parity import Served, ask, require

# For values up to 1. Rounding grows with a vector's largest value, and so does what is allowed.
TOLERANCE = 1e-4


class EncoderChecks:
    def __init__(self, served: Served, manifest: Manifest, expected: Expected) -> None:
        self._served, self._classifier, self._answers = (
            served,
            manifest.classifier,
            expected.encoder,
        )

    def _replies(self, signature: str, cases: list[Answers]) -> Iterator[tuple[Answers, Tensors]]:
        if not cases:
            return
        second = {"text_pair": [c["text_pair"] for c in cases]} if "text_pair" in cases[0] else {}
        reply = ask(self._served, signature, [case["text"] for case in cases], **second)
        for index, case in enumerate(cases):
            row = {name: values[index] for name, values in reply.items()}
            require(f"{signature} (truncated)", _shown(case), row["truncated"], case["truncated"])
            yield case, row

    def serving_default(self) -> None:
        check = self._labels if self._classifier else self._embeddings
        for case, row in self._replies("serving_default", self._answers["texts"][:2]):
            check("serving_default", case, row)

    def embed(self) -> None:
        for case, row in self._replies("embed", self._answers["texts"]):
            self._embeddings("embed", case, row)

    def inspect(self) -> None:
        for case, row in self._replies("inspect", self._answers["texts"]):
            length, features = row["length"], len(case["token_embeddings"][0])
            require("inspect", case["text"], row["token_ids"][:length].tolist(), case["token_ids"])
            self._embeddings("inspect", case, row)
            states = row["token_embeddings"][:length]
            _require_close("inspect", "token_embeddings", case, states[:, :features], states)

    def classify(self) -> None:
        for case, row in self._replies("classify", self._answers["texts"]):
            self._labels("classify", case, row)

    def classify_pair(self) -> None:
        for case, row in self._replies("classify_pair", self._answers["pairs"]):
            self._labels("classify_pair", case, row)

    def neighbours(self) -> None:
        (case,) = self._answers["neighbours"]
        reply = ask(self._served, "neighbours", [case["token_ids"]])
        count = reply["similarity"].shape[2]
        # The reference has one more, to show where the last place is a tie.
        wanted = np.array(case["similarity"])
        case = case | {"text": case["token_ids"], "similarity": wanted[:, :count]}
        _require_close("neighbours", "similarity", case, reply["similarity"][0])
        settled = np.cumprod(-np.diff(wanted) > TOLERANCE, 1, bool)
        ids = reply["neighbour_ids"][0], np.array(case["neighbour_ids"])[:, :count]
        require("neighbours", case["token_ids"], *(one[settled].tolist() for one in ids))

    def _embeddings(self, signature: str, case: Answers, row: Tensors) -> None:
        _require_close(signature, "embedding", case, row["embedding"])
        size = np.linalg.norm(row["embedding"])
        _require_close(signature, "distance_from_unknown", case, row["distance_from_unknown"], size)
        if "sentence_embedding" in case:
            _require_close(signature, "sentence_embedding", case, row["sentence_embedding"])

    def _labels(self, signature: str, case: Answers, row: Tensors) -> None:
        assert self._classifier
        _require_close(signature, "probabilities", case, row["probabilities"])
        wanted, best = case["probabilities"], int(row["label_id"])
        if wanted[best] < max(wanted) - 2 * TOLERANCE:
            require(f"{signature} (label_id)", _shown(case), best, int(np.argmax(wanted)))
        label = self._classifier["labels"][best]
        require(f"{signature} (label)", _shown(case), bytes(row["label"]).decode(), label)


def _shown(case: Answers) -> Any:
    return (case["text"], case["text_pair"]) if "text_pair" in case else case["text"]


def _require_close(
    signature: str, name: str, case: Answers, got: np.ndarray, whole: Any = None
) -> None:
    """`whole` is the vector that `got` is part of, or comes from."""
    wanted = np.array(case[name])
    largest = np.abs(np.nan_to_num(wanted if whole is None else whole, posinf=0, neginf=0)).max()
    limit = TOLERANCE * max(1.0, largest)
    if got.shape != wanted.shape:
        require(f"{signature} (the shape of {name})", _shown(case), got.shape, wanted.shape)
    if not (gap := np.abs(got - wanted).max()) <= limit:
        what = f"{signature} ({name}, by {gap:.2g})"
        require(what, _shown(case), got.tolist(), wanted.tolist())
