"""Lists the choices that make one transformer differ from another, each as a field."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["linear", "tanh", "relu", "silu", "gelu", "gelu-tanh", "quick-gelu"]


@dataclass(frozen=True)
class Rope:
    """Describes rotary position embeddings (RoPE), on the first `2 * len(frequencies)` features."""

    # By how many radians each pair of features rotates from one position to the next.
    frequencies: tuple[float, ...]
    # YaRN and LongRoPE multiply the sines and cosines by this.
    scale: float = 1.0
    # LongRoPE: every token of a sequence of more than `short_length` gets `long_frequencies`.
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None


@dataclass(frozen=True)
class LayerSpec:
    """Holds the choices that may differ from layer to layer."""

    rope: Rope | None = None
    # A token sees only those less than this far away.
    sliding_window: int | None = None


@dataclass(frozen=True)
class Spec:
    """Describes one stack of layers. Its weights say which norms, biases and tables it has."""

    layers: tuple[LayerSpec, ...]
    heads: int
    # There are fewer of these than `heads` in grouped-query attention (GQA). Shapes in docstrings
    # call them `kv_heads`.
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
    # Attention scores become `cap * tanh(scores / cap)`, as in Gemma 2.
    attention_softcap: float | None = None
    # What multiplies the token embeddings.
    embedding_scale: float = 1.0
    # What multiplies the last hidden state before the language-model head.
    logit_scale: float = 1.0
    # The logits become `cap * tanh(logits / cap)`.
    logit_softcap: float | None = None
    # RoBERTa's padding id. Positions count from after it, and skip the tokens that have this id.
    uncounted_id: int | None = None
    # The row of `relative_bias` for each key's position less the query's, from -N to N.
    relative_buckets: tuple[int, ...] = ()
    # ModernBERT's first layer has no norm before attention, since the embeddings just had one.
    skips_first_norm: bool = False

    @property
    def query_scale(self) -> float:
        """Returns what multiplies the queries."""
        return self.attention_scale or self.head_dim**-0.5

    @property
    def group_size(self) -> int:
        """Returns how many query heads share a key."""
        return self.heads // self.key_value_heads

    @property
    def sliding_windows(self) -> list[int | None]:
        """Returns each layer's sliding window, which is None for full attention."""
        return [layer.sliding_window for layer in self.layers]

    @property
    def short_length(self) -> int | None:
        """Returns the length past which LongRoPE changes its frequencies, if the stack has it."""
        return next((layer.rope.short_length for layer in self.layers if layer.rope), None)
