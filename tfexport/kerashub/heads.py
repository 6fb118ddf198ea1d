"""The heads of KerasHub's classifiers and sentence embedders."""

from typing import Any

from tfexport.errors import UnsupportedError
from tfexport.kerashub import layers
from tfexport.modeling.weights import Classifier, Dense, SentenceHead


def read_classifier(task: Any) -> Classifier:
    if not hasattr(task, "output_dense"):
        raise UnsupportedError(
            f"This {type(task).__name__} has a head of its own, which tfexport cannot read. Use "
            "one of KerasHub's classifiers, or --tokenizer-only."
        )
    # BERT keeps the layer before the last in its backbone.
    pooler = (task if hasattr(task, "pooled_dense") else task.backbone).pooled_dense
    ending = getattr(task.output_dense.activation, "__name__", "")
    if ending not in ("linear", "softmax", "log_softmax", "sigmoid"):
        raise UnsupportedError(
            f"This classifier ends in {ending or 'a custom activation'}, which gives no "
            "probabilities. Build it with activation=None, 'softmax' or 'sigmoid'."
        )
    dense = (
        Dense(layers.linear(pooler), layers.activation(pooler.activation)),
        Dense(layers.linear(task.output_dense)),
    )
    classes = task.output_dense.units
    return Classifier(dense, tuple(map(str, range(classes))), ending == "sigmoid" or classes == 1)


def read_sentence_head(task: Any) -> SentenceHead | None:
    """The pooling of a `TextEmbedder`, or None for another task."""
    if not hasattr(task, "pooling_mode"):
        return None
    return SentenceHead((task.pooling_mode,), (), bool(task.normalize))
