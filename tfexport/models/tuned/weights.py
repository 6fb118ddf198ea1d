"""A model's weights as a tree. Its leaves start as `LazyWeight`s, and `load` makes variables."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tfexport.models.tuned.spec import Activation, Spec
from tfexport.ops.buffers import aligned_array, shared_tensor

Tree = TypeVar("Tree")
# A `LazyWeight`, a variable or a tensor.
Weight = Any
# "own" is the output of a traced model, which pools and runs its head itself.
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "own"]


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """A float32 tensor that has not been read. Its parts lie end to end, and are read in turn."""

    shape: tuple[int, ...]
    parts: tuple[Callable[[], np.ndarray], ...]

    def numpy(self) -> np.ndarray:
        return self.parts[0]().reshape(self.shape) if len(self.parts) == 1 else self.copy()

    def copy(self, on_read: Callable[[int], object] = int, dtype: Any = np.float32) -> np.ndarray:
        """Each part is written in place, so that no weight is ever held twice."""
        whole, done = aligned_array([math.prod(self.shape)], dtype), 0
        for read in self.parts:
            part = read()
            whole[done : done + part.size].reshape(part.shape)[...] = part
            done += part.size
            on_read(part.nbytes)
        return whole.reshape(self.shape)

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "LazyWeight":
        """`change` must only view its argument, or be cheap: it is tried once for the shape."""
        shape = change(np.broadcast_to(np.float32(0), self.shape)).shape
        return LazyWeight(shape, (lambda: change(self.numpy()),))


class Linear(NamedTuple):
    # [outputs, inputs]: the layout that streams fastest, and that of a tied embedding table.
    kernel: Weight
    bias: Weight | None = None


class Norm(NamedTuple):
    kind: Literal["layer", "rms"]
    epsilon: float
    scale: Weight
    bias: Weight | None = None


class CrossAttention(NamedTuple):
    norm: Norm
    query: Linear
    key_value: Linear
    output: Linear


class Block(NamedTuple):
    """One layer, or all of them stacked on a first axis.

    The graph loops over a stack, so its size and the server's time to optimize it do not grow
    with depth. A slice of a first axis is not a copy.
    """

    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    # In a gated MLP, the gate and then the value.
    up: Linear
    down: Linear
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    # Gemma 2 also normalizes what each half adds to the residual stream.
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    cross: CrossAttention | None = None


class Stack(NamedTuple):
    """An encoder or a decoder."""

    spec: Spec
    # [vocabulary, width]
    tokens: Weight
    blocks: Block
    positions: Weight | None = None
    # One row for each text of a pair, or one for both.
    segments: Weight | None = None
    # [buckets, heads]
    relative_bias: Weight | None = None
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    @property
    def max_length(self) -> int | None:
        """How many tokens the table of positions has room for."""
        skipped = 0 if self.spec.uncounted_id is None else self.spec.uncounted_id + 1
        return None if self.positions is None else self.positions.shape[0] - skipped


class Dense(NamedTuple):
    linear: Linear
    activation: Activation = "linear"
    norm: Norm | None = None


class Classifier(NamedTuple):
    """Layers on the pooled hidden states. The last gives the logits."""

    layers: tuple[Dense, ...]
    labels: tuple[str, ...]
    # What makes probabilities of the logits. A regression has none.
    activation: Literal["softmax", "sigmoid", "none"]
    pooling: Pooling = "cls"
    # BART pools its decoder's states, over the text shifted right behind this id.
    decoder_start_id: int | None = None
    # What sentence-transformers' `CrossEncoder` does to the logit.
    rerank_activation: str = "sigmoid"


class TokenHead(NamedTuple):
    """Layers on each token's hidden state. `kind` is the signature that serves it."""

    kind: Literal["tag", "answer", "fill_mask"]
    layers: tuple[Dense, ...]
    labels: tuple[str, ...] = ()
    # Whether it was trained on questions that have no answer.
    may_abstain: bool = False


@dataclass(frozen=True)
class SentenceSettings:
    """What sentence-transformers does before the model, and after its modules."""

    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    lower_case: bool = False
    truncate_dim: int | None = None

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "", "")


# "normalize" scales a vector to the length 1.
SentenceLayer = Dense | Norm | Literal["normalize"]


class SentenceHead(NamedTuple):
    """The poolings side by side, then the layers."""

    poolings: tuple[Pooling, ...]
    layers: tuple[SentenceLayer, ...]
    normalize: bool
    settings: SentenceSettings = SentenceSettings()

    @property
    def dense_widths(self) -> list[int]:
        return [x.linear.kernel.shape[0] for x in self.layers if isinstance(x, Dense)]


class Model(NamedTuple):
    encoder: Stack | None = None
    decoder: Stack | None = None
    # From the decoder's last hidden state to the logits. A tied one holds `tokens` itself.
    lm_head: Linear | None = None
    classifier: Classifier | None = None
    sentence: SentenceHead | None = None
    token_head: TokenHead | None = None

    @property
    def body(self) -> Stack:
        """The stack that reads the text."""
        stack = self.encoder or self.decoder
        assert stack
        return stack

    @property
    def is_seq2seq(self) -> bool:
        return bool(self.encoder and self.decoder)


def fused(*layers: Linear) -> Linear:
    """Lazy layers that read the same input, as one."""

    def join(*weights: Any) -> LazyWeight | None:
        if weights[0] is None:
            return None
        shape = (sum(weight.shape[0] for weight in weights), *weights[0].shape[1:])
        return LazyWeight(shape, tuple(part for weight in weights for part in weight.parts))

    return tf.nest.map_structure(join, *layers)


def stacked(layers: Sequence[Block]) -> Block:
    def stack(*leaves: Any) -> Any:
        if not isinstance(first := leaves[0], LazyWeight):
            return first
        parts = tuple(part for leaf in leaves for part in leaf.parts)
        return LazyWeight((len(leaves), *first.shape), parts)

    return tf.nest.map_structure(stack, *layers)


def leaves_of(tree: Any) -> list[Weight]:
    """Each weight once, however many places hold it."""
    found = (x for x in tf.nest.flatten(tree) if isinstance(x, LazyWeight | tf.Variable))
    return list({id(leaf): leaf for leaf in found}.values())


def parameter_count(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in leaves_of(tree))


def variable(value: Any, dtype: Any = tf.float32) -> tf.Variable:
    return tf.Variable(value, dtype=dtype, trainable=False)


def kernels_of(model: Model) -> list[Weight]:
    """The embedding tables and the matrices of the layers, which are nearly all of the weights."""
    found = [model.lm_head.kernel] if model.lm_head else []
    for stack in filter(None, (model.encoder, model.decoder)):
        layers = (*stack.blocks, *(stack.blocks.cross or ()))
        found += stack.tokens, *(layer.kernel for layer in layers if isinstance(layer, Linear))
    return found


def load(
    tree: Tree, on_read: Callable[[int], object] = int, narrow: Collection[Weight] = ()
) -> Tree:
    """The tree with variables for its weights, in bfloat16 for the `narrow` ones.

    `on_read` gets the bytes of each part.
    """
    # A part is in memory twice as it is copied, so the largest go first, while there is room.
    lazy = sorted(leaves_of(tree), key=lambda leaf: -math.prod(leaf.shape) / len(leaf.parts))
    loaded = {}
    for leaf in lazy:
        dtype = tf.bfloat16 if leaf in narrow else tf.float32
        loaded[id(leaf)] = variable(shared_tensor(leaf.copy(on_read, dtype.as_numpy_dtype)), dtype)
    return tf.nest.map_structure(lambda leaf: loaded.get(id(leaf), leaf), tree)


def release(tree: Any) -> None:
    """Free the values now. Traced functions keep the variables themselves alive for longer."""
    for leaf in leaves_of(tree):
        tf.raw_ops.AssignVariableOp(resource=leaf.handle, value=tf.zeros([0], leaf.dtype))


def read(tree: Tree) -> Tree:
    """The values as tensors. A gather on a variable would make every later read copy it."""
    return tf.nest.map_structure(
        lambda leaf: leaf.read_value() if isinstance(leaf, tf.Variable) else leaf, tree
    )
