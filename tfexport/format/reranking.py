"""Computes a reranker's score from its logit and the manifest's `classifier`."""

import math
from collections.abc import Callable

import numpy as np

from tfexport.errors import InputError
from tfexport.format.manifest_sections import ClassifierInfo


def _sigmoid(logit: float) -> float:
    # This form does not overflow for a very negative logit.
    return math.exp(-np.logaddexp(0, -logit))


_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "linear": float,
    "sigmoid": _sigmoid,
    "tanh": math.tanh,
}


def scorer(classifier: ClassifierInfo) -> Callable[[float], float]:
    """Returns the function that turns a reranker's logit into its score."""
    if len(classifier.labels) != 1:
        raise InputError(
            f"rerank needs a model with one score, and this has {len(classifier.labels)} "
            "labels. Use classify_pair."
        )
    if classifier.rerank_activation == "unknown":
        raise InputError("This export does not say how its model scores. Export it again.")
    if classifier.rerank_activation is None:
        raise InputError(
            "This CrossEncoder has a prompt, a module or an activation of its own, which rerank "
            "does not follow. classify_pair gives the bare logits."
        )
    return _ACTIVATIONS[classifier.rerank_activation]
