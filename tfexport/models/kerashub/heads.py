"""Reads the heads of KerasHub's classifiers, sentence embedders and masked language models.

An `UnsupportedError` from here has no `fix`. The caller traces the model instead, or quotes the
reason in an error of its own.
"""

from typing import Any

import keras
import keras_hub
import numpy as np

from tfexport.errors import UnsupportedError
from tfexport.models.kerashub import layers, tasks
from tfexport.models.tuned.weights import (
    Classifier,
    Dense,
    LazyWeight,
    Linear,
    Pooling,
    SentenceHead,
    TokenHead,
)

# In inference, these layers of a task do nothing between its token ids and its logits.
_PASSIVE_LAYERS = (keras.layers.InputLayer, keras.layers.Dropout, keras_hub.models.Preprocessor)


def read_classifier(task: Any) -> Classifier:
    """Returns the head of a `TextClassifier`, which must be a pooler and one dense layer."""
    expected = [getattr(task, name, None) for name in ("backbone", "pooled_dense", "output_dense")]
    has_other_layers = any(
        layer not in expected and not isinstance(layer, _PASSIVE_LAYERS) for layer in task.layers
    )
    if has_other_layers or not hasattr(task, "output_dense"):
        raise UnsupportedError(f"This {type(task).__name__} has a head of its own.")
    # BERT keeps the pooler in its backbone.
    pooler = task.pooled_dense if hasattr(task, "pooled_dense") else task.backbone.pooled_dense
    last_activation = getattr(task.output_dense.activation, "__name__", "")
    if last_activation not in ("linear", "softmax", "log_softmax", "sigmoid"):
        name = last_activation or "a custom activation"
        raise UnsupportedError(f"This classifier ends in {name}.")
    dense_layers = (
        Dense(layers.linear(pooler), layers.activation(pooler.activation)),
        Dense(layers.linear(task.output_dense)),
    )
    return numbered_classifier(dense_layers, task.output_dense.units, last_activation)


def numbered_classifier(
    dense_layers: tuple[Dense, ...], num_classes: int, last_activation: str
) -> Classifier:
    """Returns a classifier whose labels are numbers. `last_activation` is Keras's name for it."""
    labels = tuple(map(str, range(num_classes)))
    is_independent = last_activation == "sigmoid" or num_classes == 1
    return Classifier(dense_layers, labels, "sigmoid" if is_independent else "softmax")


def read_sentence_head(task: Any) -> SentenceHead | None:
    """Returns the pooling of a `TextEmbedder`, or None for another task."""
    if not hasattr(task, "pooling_mode"):
        return None
    pooling: Pooling = "lasttoken" if task.pooling_mode == "last" else task.pooling_mode
    return SentenceHead((pooling,), (), bool(task.normalize))


def read_masked_lm(task: Any) -> TokenHead:
    """Returns the head of a `MaskedLM`. The reason of a refusal is a clause about the head."""
    head = getattr(task, "masked_lm_head", None)
    head_overrides = set(tasks.overrides(task)) - set(tasks.overrides(task.backbone))
    if not head or not tasks.is_stock(type(head)) or head_overrides:
        raise UnsupportedError("it is code of your own")
    if head.activation not in (None, keras.activations.linear):
        raise UnsupportedError("it ends in an activation")
    bias = layers.lazy(head._bias) if hasattr(head, "_bias") else None
    # Keras starts the bias at zero, and the first step of training moves it.
    if bias and not bias.numpy().any():
        raise UnsupportedError("it is untrained, as from_preset leaves it")
    if head.token_embedding is None:
        # ESM's head has a kernel of its own, `[width, vocabulary]`.
        kernel = layers.lazy(head._kernel).map(np.transpose)
    else:
        kernel = layers.embedding_and_head(head.token_embedding)[1].kernel
    decoder = Dense(Linear(kernel, bias))
    dense = getattr(head, "_intermediate_dense", None)
    if not dense:
        # RoFormer V2's head has no layer before the last.
        return TokenHead("fill_mask", (decoder,))
    norm = layers.norm(head._intermediate_layer_norm)
    hidden = Dense(layers.linear(dense), layers.activation(dense.activation), norm)
    return TokenHead("fill_mask", (hidden, decoder))


def tie_to_embeddings(head: TokenHead, backbone: Any, tokens: LazyWeight) -> TokenHead:
    """Returns `head` with `tokens` as its last kernel, if the backbone ties the two.

    `tokens` are the backbone's embeddings `[vocabulary, width]`, which the export then holds once.
    """
    *hidden, decoder = head.layers
    if backbone.token_embedding.tie_weights:
        decoder = Dense(Linear(tokens, decoder.linear.bias))
    return head._replace(layers=(*hidden, decoder))
