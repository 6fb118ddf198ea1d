"""A text encoder and its heads as plain data. One shape covers the BERT family and CLIP."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import tensorflow as tf

from tfexport.models.weights import Blocks, Linear, Norm

Activation = Literal["linear", "tanh", "relu", "gelu", "gelu-tanh", "quick-gelu"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class EncoderConfig:
    heads: int
    activation: Activation
    # CLIP's layout: a token sees only those before it, each block normalizes its input, and
    # `norm` comes last. In BERT's, each block normalizes its output and `norm` comes first.
    causal: bool = False
    # Transformers' RoBERTa counts positions from after this id, and gives it no place of its own.
    uncounted_id: int | None = None


class EncoderWeights(NamedTuple):
    tokens: tf.Variable
    positions: tf.Variable
    # One row for each text of a pair, or one for both.
    segments: tf.Variable | None
    blocks: Blocks
    norm: Norm


class Dense(NamedTuple):
    linear: Linear
    activation: Activation


class Classifier(NamedTuple):
    """Layers on the first token's hidden state. The last gives the logits."""

    layers: tuple[Dense, ...]
    labels: tuple[str, ...]
    # Whether each label has a probability of its own, by a sigmoid.
    independent: bool


class SentenceHead(NamedTuple):
    """The poolings side by side, then the layers."""

    poolings: tuple[Pooling, ...]
    layers: tuple[Dense, ...]
    normalize: bool
