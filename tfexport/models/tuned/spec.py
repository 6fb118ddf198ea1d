"""The choices that make one transformer differ from another. Each is a field of its own."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["linear", "tanh", "relu", "silu", "gelu", "gelu-tanh", "quick-gelu"]


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings (RoPE), which turn the first `2 * len(frequencies)` features."""

    # Radians a position, for each pair of features.
    frequencies: tuple[float, ...]
    # YaRN and LongRoPE multiply the sines and cosines by this.
    scale: float = 1.0
    # LongRoPE: every token of a sequence of more than `short_length` gets `long_frequencies`.
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None


@dataclass(frozen=True)
class LayerSpec:
    rope: Rope | None = None
    # A token sees only those less than this far away.
    sliding_window: int | None = None


@dataclass(frozen=True)
class Spec:
    """One stack of layers. Which norms, biases and tables it has, its weights say."""

    layers: tuple[LayerSpec, ...]
    heads: int
    # Fewer than `heads` in grouped-query attention (GQA).
    key_value_heads: int
    head_dim: int
    activation: Activation
    causal: bool
    # Whether a block normalizes its input, as GPT-2 does, or its sum, as BERT does.
    pre_norm: bool
    # Whether the MLP is `activation(gate) * value`.
    gated: bool = False
    # What multiplies the queries, if not `head_dim ** -0.5`.
    attention_scale: float | None = None
    attention_softcap: float | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    # RoBERTa counts positions from after its padding id, and gives that id no place of its own.
    uncounted_id: int | None = None
    # The row of `relative_bias` for each key's position less the query's, from -N to N.
    relative_buckets: tuple[int, ...] = ()
    # ModernBERT's first layer has no norm before attention, since the embeddings just had one.
    skips_first_norm: bool = False

    @property
    def query_scale(self) -> float:
        return self.attention_scale or self.head_dim**-0.5

    @property
    def short_length(self) -> int | None:
        """The length past which LongRoPE changes its frequencies."""
        return next((layer.rope.short_length for layer in self.layers if layer.rope), None)
