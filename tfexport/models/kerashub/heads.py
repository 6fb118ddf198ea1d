"""The heads of KerasHub's classifiers, sentence embedders and masked language models."""

from typing import Any

import keras
import keras_hub

from tfexport.errors import UnsupportedError
from tfexport.models.kerashub import layers, tasks
from tfexport.models.tuned.weights import (
    Classifier,
    Dense,
    LazyWeight,
    Linear,
    SentenceHead,
    TokenHead,
)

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
    return numbered_classifier(dense, classes, ending)


def numbered_classifier(layers: tuple[Dense, ...], classes: int, ending: str) -> Classifier:
    """Returns a head whose labels are numbers. `ending` is the activation of its last layer."""
    activation: Any = "sigmoid" if ending == "sigmoid" or classes == 1 else "softmax"
    return Classifier(layers, tuple(map(str, range(classes))), activation)


def read_sentence_head(task: Any) -> SentenceHead | None:
    """The pooling of a `TextEmbedder`, or None for another task."""
    if not hasattr(task, "pooling_mode"):
        return None
    pooling: Any = "lasttoken" if task.pooling_mode == "last" else task.pooling_mode
    return SentenceHead((pooling,), (), bool(task.normalize))


def read_masked_lm(task: Any) -> TokenHead:
    head = getattr(task, "masked_lm_head", None)
    in_body = set(tasks.overrides(task.backbone))
    if not (head and tasks.is_stock(type(head))) or set(tasks.overrides(task)) - in_body:
        raise UnsupportedError("it is code of your own")
    if head.activation not in (None, keras.activations.linear):
        raise UnsupportedError("it ends in an activation")
    bias = layers.lazy(head._bias) if hasattr(head, "_bias") else None
    # Keras starts it at zero, and the first step of training moves it.
    if bias and not bias.numpy().any():
        raise UnsupportedError("it is untrained, as from_preset leaves it")
    dense = [Dense(Linear(layers.embedding_and_head(head.token_embedding)[1].kernel, bias))]
    # RoFormer V2's has no layer before the last.
    if first := getattr(head, "_intermediate_dense", None):
        norm = layers.norm(head._intermediate_layer_norm)
        dense.insert(0, Dense(layers.linear(first), layers.activation(first.activation), norm))
    return TokenHead("fill_mask", tuple(dense))


def tied(head: TokenHead, backbone: Any, tokens: LazyWeight) -> TokenHead:
    """With the body's own `tokens`, so that the export holds them once."""
    *first, last = head.layers
    if backbone.token_embedding.tie_weights:
        last = Dense(Linear(tokens, last.linear.bias))
    return head._replace(layers=(*first, last))
