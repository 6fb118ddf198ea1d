"""A reranker's score, from its logit and the manifest's `classifier`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfexport.errors import InputError
from tfexport.format.manifest_sections import ClassifierInfo


def scorer(classifier: ClassifierInfo) -> Callable[[float], float]:
    """From a reranker's logit to its score."""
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
    sigmoid = lambda x: math.exp(-np.logaddexp(0, -x))  # noqa: E731
    functions: Any = {"linear": float, "sigmoid": sigmoid, "tanh": math.tanh}
    return functions[classifier.rerank_activation]
