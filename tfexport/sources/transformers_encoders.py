"""Reads an encoder and its classifier from a Transformers folder, as Transformers does.

KerasHub's converters cannot stand in: they have no CLIP and no heads, give BERT another GELU, and
drop RoBERTa's token type.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfexport.errors import InputError, UnsupportedError
from tfexport.models.encoder_weights import (
    Activation,
    Classifier,
    Dense,
    EncoderConfig,
    EncoderWeights,
)
from tfexport.models.weights import Blocks, Linear, Norm, loaded, stacked, variable
from tfexport.sources.checkpoint import Checkpoint


@dataclass(frozen=True)
class Family:
    """Where a family keeps each part. The defaults are BERT's."""

    tokens: str = "embeddings.word_embeddings"
    positions: str = "embeddings.position_embeddings"
    segments: str | None = "embeddings.token_type_embeddings"
    norm: str = "embeddings.LayerNorm"
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    # The classifier's layers. {} is the body's prefix.
    head: tuple[tuple[str, Activation], ...] = (
        ("{}pooler.dense", "tanh"),
        ("classifier", "linear"),
    )
    causal: bool = False
    # RoBERTa's way: positions count from after the padding id, and a pair has one token type.
    counts_from_padding: bool = False
    # The family's own names for BERT's settings, and its defaults where they differ.
    renamed: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)


_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "pad_token_id": 1,
}
_ROBERTA = Family(
    head=(("classifier.dense", "tanh"), ("classifier.out_proj", "linear")), counts_from_padding=True
)
_CLIP = Family(
    tokens="embeddings.token_embedding",
    positions="embeddings.position_embedding",
    segments=None,
    norm="final_layer_norm",
    layer="encoder.layers",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    attention_norm="layer_norm1",
    up="mlp.fc1",
    down="mlp.fc2",
    mlp_norm="layer_norm2",
    head=(),
    causal=True,
    defaults={"num_attention_heads": 8, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
)
FAMILIES = {
    "bert": Family(),
    "distilbert": Family(
        segments=None,
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
        head=(("pre_classifier", "relu"), ("classifier", "linear")),
        renamed={
            "n_layers": "num_hidden_layers",
            "n_heads": "num_attention_heads",
            "activation": "hidden_act",
        },
        defaults={"num_hidden_layers": 6},
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "clip": _CLIP,
    "clip_text_model": _CLIP,
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "quick_gelu": "quick-gelu",
    "relu": "relu",
}
_ASSUMED = {"position_embedding_type": "absolute", "is_decoder": False, "quantization_config": None}


def _settings(family: Family, config: dict[str, Any]) -> dict[str, Any]:
    # A whole CLIP model has the text encoder's settings inside its own.
    own = config.get("text_config_dict") or config.get("text_config") or config
    given = {family.renamed.get(key, key): v for key, v in own.items() if v is not None}
    settings = _DEFAULTS | family.defaults | given
    wrong = [key for key, value in _ASSUMED.items() if settings.get(key, value) != value]
    wrong += [] if str(settings["hidden_act"]) in _ACTIVATIONS else ["hidden_act"]
    if wrong:
        raise UnsupportedError(
            f"config.json has {wrong[0]}={settings[wrong[0]]!r}, which tfexport's encoder does "
            "not cover. Use --tokenizer-only to export the tokenizer alone."
        )
    return settings


def read_linear(
    checkpoint: Checkpoint, *names: str, inputs: int | None, outputs: int | None = None
) -> Linear:
    """Layers that read the same input, as one. Its leaves are functions."""
    return Linear(
        lambda: np.concatenate([checkpoint.tensor(f"{n}.weight", outputs, inputs) for n in names]),
        lambda: np.concatenate([checkpoint.tensor(f"{n}.bias", outputs) for n in names]),
    )


def read_encoder(
    checkpoint: Checkpoint, config: dict[str, Any]
) -> tuple[EncoderConfig, EncoderWeights]:
    family = FAMILIES[config["model_type"]]
    settings, body = _settings(family, config), checkpoint.prefix_of(f"{family.tokens}.weight")
    tokens = variable(checkpoint.tensor(f"{body}{family.tokens}.weight", None, None))
    width, heads, depth = (
        tokens.shape[1],
        settings["num_attention_heads"],
        settings["num_hidden_layers"],
    )
    if not all(isinstance(n, int) and n > 0 for n in (heads, depth)) or width % heads:
        raise InputError(
            f"config.json has {depth!r} layers of {heads!r} heads, which does not fit weights of "
            f"width {width}. Save or download the model again."
        )

    def table(name: str) -> np.ndarray:
        return checkpoint.tensor(f"{body}{name}.weight", None, width)

    def norm(name: str) -> Norm:
        return Norm(
            lambda: checkpoint.tensor(f"{name}.weight", width),
            lambda: checkpoint.tensor(f"{name}.bias", width),
            settings["layer_norm_eps"],
        )

    def block(at: str) -> Blocks:
        square = {"inputs": width, "outputs": width}
        return Blocks(
            attention_norm=norm(at + family.attention_norm),
            qkv=read_linear(checkpoint, *(at + name for name in family.qkv), **square),
            query_norm=None,
            key_norm=None,
            output=read_linear(checkpoint, at + family.output, **square),
            mlp_norm=norm(at + family.mlp_norm),
            up=read_linear(checkpoint, at + family.up, inputs=width),
            down=read_linear(checkpoint, at + family.down, inputs=None, outputs=width),
        )

    types = 1 if family.counts_from_padding else None
    weights = EncoderWeights(
        tokens=tokens,
        positions=variable(table(family.positions)),
        segments=variable(table(family.segments)[:types]) if family.segments else None,
        blocks=stacked([block(f"{body}{family.layer}.{i}.") for i in range(depth)]),
        norm=loaded(norm(body + family.norm)),
    )
    uncounted = settings["pad_token_id"] if family.counts_from_padding else None
    activation = _ACTIVATIONS[settings["hidden_act"]]
    return EncoderConfig(heads, activation, family.causal, uncounted), weights


def read_classifier(checkpoint: Checkpoint, config: dict[str, Any], width: int) -> Classifier:
    family, layers = FAMILIES[config["model_type"]], []
    body = checkpoint.prefix_of(f"{family.tokens}.weight")
    for name, activation in family.head:
        linear = loaded(read_linear(checkpoint, name.format(body), inputs=width))
        layers.append(Dense(linear, activation))
        width = linear.kernel.shape[0]
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(width)}
    if not isinstance(names, dict) or set(names) != set(map(str, range(width))):
        raise InputError(
            f"id2label in config.json does not name exactly the head's {width} classes. Number "
            f"its labels from 0 to {width - 1}."
        )
    independent = width == 1 or config.get("problem_type") == "multi_label_classification"
    return Classifier(tuple(layers), tuple(str(names[str(i)]) for i in range(width)), independent)
