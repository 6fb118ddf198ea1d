"""Reads a KerasHub encoder's settings and weights, and its task's head, into our description."""

from collections.abc import Callable
from typing import Any

from tfexport.errors import UnsupportedError
from tfexport.models.encoder_weights import (
    Activation,
    Classifier,
    Dense,
    EncoderConfig,
    EncoderWeights,
    SentenceHead,
)
from tfexport.models.weights import Blocks, loaded, stacked, variable
from tfexport.sources.kerashub.decoders import in_float32
from tfexport.sources.kerashub.layers import array_of, linear_of, norm_of, stock_block

Reader = Callable[[Any], tuple[EncoderConfig, EncoderWeights]]

_ACTIVATIONS: dict[str, Activation] = {
    "linear": "linear",
    "tanh": "tanh",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_approximate": "gelu-tanh",
    "quick_gelu": "quick-gelu",
}
_HEAD_LAYERS = ("pooled_dense", "output_dense")


def _activation(layer: Any) -> Activation:
    name = getattr(layer.activation, "__name__", repr(layer.activation))
    if name not in _ACTIVATIONS:
        raise UnsupportedError(
            f"The layer {layer.name} has the activation {name}, which tfexport's encoder does not "
            "cover. Use --tokenizer-only to export the tokenizer alone."
        )
    return _ACTIVATIONS[name]


def _weights(embeddings: Any, blocks: list[Blocks], norm: Any) -> EncoderWeights:
    segments = getattr(embeddings, "segment_embedding", None)
    return EncoderWeights(
        tokens=variable(array_of(embeddings.token_embedding.embeddings)),
        positions=variable(array_of(embeddings.position_embedding.position_embeddings)),
        segments=None if segments is None else variable(array_of(segments.embeddings)),
        blocks=stacked(blocks),
        norm=loaded(norm_of(norm)),
    )


def _bert(backbone: Any) -> tuple[EncoderConfig, EncoderWeights]:
    layers = backbone.transformer_layers
    blocks = list(map(stock_block, layers))
    activation = _activation(layers[0]._feedforward_intermediate_dense)
    embeddings = getattr(backbone, "embeddings", backbone)
    weights = _weights(embeddings, blocks, backbone.embeddings_layer_norm)
    return EncoderConfig(backbone.num_heads, activation), weights


def _clip(backbone: Any) -> tuple[EncoderConfig, EncoderWeights]:
    def block(layer: Any) -> Blocks:
        attention = layer.attention
        return Blocks(
            attention_norm=norm_of(layer.layer_norm_1),
            qkv=linear_of(attention._query_dense, attention._key_dense, attention._value_dense),
            query_norm=None,
            key_norm=None,
            output=linear_of(attention._output_dense, input_axes=2),
            mlp_norm=norm_of(layer.layer_norm_2),
            up=linear_of(layer.dense_1),
            down=linear_of(layer.dense_2),
        )

    layers = backbone.encoder_layers
    config = EncoderConfig(backbone.num_heads, _activation(layers[0].activation), causal=True)
    return config, _weights(backbone.embedding, list(map(block, layers)), backbone.layer_norm)


READERS: dict[str, Reader] = {
    "BertBackbone": _bert,
    "DistilBertBackbone": _bert,
    "RobertaBackbone": _bert,
    "CLIPTextEncoder": _clip,
}


def reader_for(backbone_class: type) -> Reader | None:
    return next(
        (READERS[c.__name__] for c in backbone_class.__mro__ if c.__name__ in READERS), None
    )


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
    layers = (
        Dense(loaded(linear_of(pooler)), _activation(pooler)),
        Dense(loaded(linear_of(task.output_dense)), "linear"),
    )
    classes = task.output_dense.units
    return Classifier(layers, tuple(map(str, range(classes))), ending == "sigmoid" or classes == 1)


def read_sentence_head(task: Any) -> SentenceHead | None:
    """That of a `TextEmbedder`."""
    if not hasattr(task, "pooling_mode"):
        return None
    return SentenceHead((task.pooling_mode,), (), bool(task.normalize))


def task_in_float32(task: Any) -> Any:
    """The task, or a float32 copy if it computes in less."""
    if (backbone := in_float32(task.backbone)) is task.backbone:
        return task
    parts = {"backbone": backbone, "preprocessor": None}
    wide = type(task).from_config(task.get_config() | parts)
    for name in _HEAD_LAYERS:
        if hasattr(task, name):
            getattr(wide, name).set_weights(list(map(array_of, getattr(task, name).weights)))
    return wide
