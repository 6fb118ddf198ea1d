"""The heads of KerasHub's classifiers and sentence embedders."""

from typing import Any

import keras
import keras_hub

from tfexport.errors import UnsupportedError
from tfexport.kerashub import layers
from tfexport.modeling.weights import Classifier, Dense, SentenceHead

_INERT = (keras.layers.InputLayer, keras.layers.Dropout, keras_hub.models.Preprocessor)


def read_classifier(task: Any) -> Classifier:
    read = [getattr(task, name, None) for name in ("backbone", "pooled_dense", "output_dense")]
    others = [x for x in task.layers if x not in read and not isinstance(x, _INERT)]
    if others or not hasattr(task, "output_dense"):
        raise UnsupportedError(f"This {type(task).__name__} has a head of its own.")
    # BERT keeps the layer before the last in its backbone.
    pooler = (task if hasattr(task, "pooled_dense") else task.backbone).pooled_dense
    ending = getattr(task.output_dense.activation, "__name__", "")
    if ending not in ("linear", "softmax", "log_softmax", "sigmoid"):
        raise UnsupportedError(f"This classifier ends in {ending or 'a custom activation'}.")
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
    pooling: Any = "lasttoken" if task.pooling_mode == "last" else task.pooling_mode
    return SentenceHead((pooling,), (), bool(task.normalize))
