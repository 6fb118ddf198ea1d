"""Holds a model's weights as a tree of `LazyWeight`s, which `load` turns into variables."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfexport.models.tuned.spec import Activation, Spec
from tfexport.ops.buffers import aligned_array, shared_tensor

Tree = TypeVar("Tree")
# A weight is a `LazyWeight` at first, a variable after `load`, and a tensor after `read`. One tree
# type serves all three stages, so this cannot be a union.
Weight = Any
# These are sentence-transformers' pooling modes, except for one.
# "own" is the output of a traced model, which pools and runs its head itself.
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "own"]


def _ignore_progress(num_bytes: int) -> None:
    pass


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """Stands for a float32 tensor that has not been read yet."""

    shape: tuple[int, ...]
    # Each function reads one part of the values, in any float type. The parts lie end to end.
    parts: tuple[Callable[[], np.ndarray], ...]

    def numpy(self) -> np.ndarray:
        """Reads the values, as an array of `shape` that may be a view of their source."""
        if len(self.parts) == 1:
            return np.asarray(self.parts[0](), np.float32).reshape(self.shape)
        return self.copy()

    def copy(
        self, on_read: Callable[[int], object] = _ignore_progress, dtype: npt.DTypeLike = np.float32
    ) -> np.ndarray:
        """Reads the values into a new array of `shape`. `on_read` gets each part's float32 size.

        Each part is written in place, so that no weight is ever held twice.
        """
        whole = aligned_array([math.prod(self.shape)], dtype)
        offset = 0
        for read_part in self.parts:
            part = read_part()
            whole[offset : offset + part.size].reshape(part.shape)[...] = part
            offset += part.size
            on_read(part.size * tf.float32.size)
        return whole.reshape(self.shape)

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "LazyWeight":
        """Returns a weight that applies `change` to these values when it is read.

        `change` must only view its argument, or be cheap: it is tried once for the shape.
        """
        shape = change(np.broadcast_to(np.float32(0), self.shape)).shape
        return LazyWeight(shape, (lambda: change(self.numpy()),))


class Linear(NamedTuple):
    """Holds the weights of a matrix product."""

    # This is `[outputs, inputs]`: the layout that streams fastest, and a tied embedding table's.
    kernel: Weight
    # This is `[outputs]`.
    bias: Weight | None = None


class Norm(NamedTuple):
    """Holds a LayerNorm or an RMSNorm. `scale` and `bias` are `[features]`."""

    kind: Literal["layer", "rms"]
    epsilon: float
    scale: Weight
    bias: Weight | None = None


class CrossAttention(NamedTuple):
    """Holds the weights with which a decoder's layer attends to the encoder's states."""

    norm: Norm
    query: Linear
    key_value: Linear
    output: Linear


class Block(NamedTuple):
    """Holds the weights of one layer, or of all layers stacked on a first axis.

    The graph loops over that axis, so its size and the server's time to load it do not grow
    with depth. A slice of a first axis is not a copy.
    """

    attention_norm: Norm
    # Its outputs are the queries, then the keys, then the values.
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    # In a gated MLP, its outputs are the gate and then the value.
    up: Linear
    down: Linear
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    # Gemma 2 also normalizes what each half adds to the residual stream.
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    cross: CrossAttention | None = None


class Stack(NamedTuple):
    """Holds an encoder or a decoder: its embeddings and its layers."""

    spec: Spec
    # The token embeddings, `[vocab_size, width]`.
    tokens: Weight
    blocks: Block
    # The learned position embeddings, `[positions, width]`.
    positions: Weight | None = None
    # The segment embeddings `[segments, width]`: one for each text of a pair, or one for both.
    segments: Weight | None = None
    # The learned relative position bias, as in T5, `[buckets, heads]`.
    relative_bias: Weight | None = None
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None

    @property
    def width(self) -> int:
        """Returns the size of a hidden state."""
        return self.tokens.shape[1]

    @property
    def max_length(self) -> int | None:
        """Returns how many tokens the table of positions has room for, if there is one."""
        if self.positions is None:
            return None
        skipped = 0 if self.spec.uncounted_id is None else self.spec.uncounted_id + 1
        return self.positions.shape[0] - skipped


class Dense(NamedTuple):
    """Holds one layer of a head: a matrix product, then an activation, then a norm."""

    linear: Linear
    activation: Activation = "linear"
    norm: Norm | None = None


@dataclass(frozen=True)
class PairPrompt:
    """Holds what a chat template puts before, between and after a query and its document."""

    texts: tuple[str, str, str]
    # A row that is cut to the window still ends in these ids, which ask for the verdict.
    closing_ids: tuple[int, ...]


class Classifier(NamedTuple):
    """Holds the layers on the pooled hidden states. The last gives the logits."""

    layers: tuple[Dense, ...]
    labels: tuple[str, ...]
    # What makes probabilities of the logits. A regression has none.
    activation: Literal["softmax", "sigmoid", "none"]
    pooling: Pooling = "cls"
    # BART pools its decoder's states, over the text shifted right behind this id.
    decoder_start_id: int | None = None
    # What sentence-transformers' `CrossEncoder` does to the logit.
    rerank_activation: str = "sigmoid"
    # A language model that reranks has no layers. Its logit is that of the first of these tokens,
    # less that of any second, after the text that `pair_prompt` makes of a pair.
    verdict_ids: tuple[int, ...] = ()
    pair_prompt: PairPrompt | None = None


class TokenHead(NamedTuple):
    """Holds the layers on each token's hidden state. `kind` is the signature that serves it."""

    kind: Literal["tag", "answer", "fill_mask"]
    layers: tuple[Dense, ...]
    labels: tuple[str, ...] = ()
    # Whether it was trained on questions that have no answer.
    may_abstain: bool = False


@dataclass(frozen=True)
class SentenceSettings:
    """Describes what sentence-transformers does before the model, and after its modules."""

    # Each name has a text that can be put before the input.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    # Whether the prompt's tokens count in the pooling.
    pools_prompt: bool = True
    lower_case: bool = False
    # Embeddings are cut to this many dimensions.
    truncate_dim: int | None = None

    @property
    def default_prompt(self) -> str:
        """Returns the text of the default prompt, which is empty if there is none."""
        return self.prompts.get(self.default_prompt_name or "", "")

    @property
    def by_name(self) -> dict[str, str]:
        """Returns each prompt's text by its name. The empty name stands for the default."""
        return self.prompts | {"": self.default_prompt}


# "normalize" scales a vector to the length 1.
SentenceLayer = Dense | Norm | Literal["normalize"]


class SentenceHead(NamedTuple):
    """Describes a sentence embedding: the poolings side by side, then the layers."""

    poolings: tuple[Pooling, ...]
    layers: tuple[SentenceLayer, ...]
    # Whether the result is scaled to the length 1.
    normalize: bool
    settings: SentenceSettings = SentenceSettings()

    @property
    def dense_widths(self) -> list[int]:
        """Returns the number of outputs of each dense layer."""
        return [x.linear.kernel.shape[0] for x in self.layers if isinstance(x, Dense)]


@dataclass(frozen=True)
class SparseHead:
    """Describes SPLADE, which pools a masked language model's logits over a text's tokens."""

    pooling: Literal["max", "sum"] = "max"
    # How many times `log(1 + x)` is applied to the positive logits.
    num_logs: int = 1
    settings: SentenceSettings = SentenceSettings()


class Model(NamedTuple):
    """Holds all of a model's weights: an encoder, a decoder or both, and any heads."""

    encoder: Stack | None = None
    decoder: Stack | None = None
    # It turns the decoder's last hidden state into logits. A tied one's kernel is `decoder.tokens`.
    lm_head: Linear | None = None
    classifier: Classifier | None = None
    sentence: SentenceHead | None = None
    token_head: TokenHead | None = None
    sparse: SparseHead | None = None

    @property
    def body(self) -> Stack:
        """Returns the stack that reads the text."""
        stack = self.encoder or self.decoder
        assert stack
        return stack

    @property
    def is_seq2seq(self) -> bool:
        """Tells whether the model has both an encoder and a decoder."""
        return bool(self.encoder and self.decoder)


def fused(*layers: Linear) -> Linear:
    """Joins lazy layers that read the same input into one, whose outputs are theirs in order."""

    def join(*weights: Weight) -> LazyWeight | None:
        if weights[0] is None:
            return None
        shape = (sum(weight.shape[0] for weight in weights), *weights[0].shape[1:])
        return LazyWeight(shape, tuple(part for weight in weights for part in weight.parts))

    return tf.nest.map_structure(join, *layers)


def stacked(layers: Sequence[Block]) -> Block:
    """Joins lazy layers into one block, in which each weight is `[layers, ...]`."""

    def stack(*leaves: Any) -> Any:
        first = leaves[0]
        if not isinstance(first, LazyWeight):
            # Such a leaf, like a norm's epsilon, is taken from the first layer.
            return first
        parts = tuple(part for leaf in leaves for part in leaf.parts)
        return LazyWeight((len(leaves), *first.shape), parts)

    return tf.nest.map_structure(stack, *layers)


def leaves_of(tree: object) -> list[Weight]:
    """Returns each weight of the tree once, however many places hold it."""
    weights = (x for x in tf.nest.flatten(tree) if isinstance(x, LazyWeight | tf.Variable))
    return list({id(leaf): leaf for leaf in weights}.values())


def parameter_count(tree: object) -> int:
    """Returns the number of values in the tree's weights. Tied weights count once."""
    return sum(math.prod(leaf.shape) for leaf in leaves_of(tree))


def variable(value: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Variable:
    """Returns a variable that holds `value`, of any shape, and is not trained."""
    return tf.Variable(value, dtype=dtype, trainable=False)


def kernels_of(model: Model) -> list[Weight]:
    """Returns the token embeddings and the layers' matrices, which are nearly all the weights."""
    kernels = [model.lm_head.kernel] if model.lm_head else []
    for stack in (model.encoder, model.decoder):
        if stack is None:
            continue
        kernels.append(stack.tokens)
        parts = (*stack.blocks, *(stack.blocks.cross or ()))
        kernels += [part.kernel for part in parts if isinstance(part, Linear)]
    return kernels


def load(
    tree: Tree,
    on_read: Callable[[int], object] = _ignore_progress,
    in_bfloat16: Collection[Weight] = (),
) -> Tree:
    """Returns the tree with variables for its lazy weights, in float32 unless `in_bfloat16`.

    `on_read` gets each part's size in bytes.
    """
    # A part is in memory twice as it is copied, so the largest go first, while there is room.
    lazy = sorted(leaves_of(tree), key=lambda leaf: -math.prod(leaf.shape) / len(leaf.parts))
    loaded = {}
    for leaf in lazy:
        dtype = tf.bfloat16 if leaf in in_bfloat16 else tf.float32
        loaded[id(leaf)] = variable(shared_tensor(leaf.copy(on_read, dtype.as_numpy_dtype)), dtype)
    return tf.nest.map_structure(lambda leaf: loaded.get(id(leaf), leaf), tree)


def release(tree: object) -> None:
    """Frees the variables' values now, since traced functions keep the variables alive longer."""
    for leaf in leaves_of(tree):
        tf.raw_ops.AssignVariableOp(resource=leaf.handle, value=tf.zeros([0], leaf.dtype))


def read(tree: Tree) -> Tree:
    """Returns the tree with tensors for its variables.

    A gather on a variable itself would make every later read copy it.
    """
    return tf.nest.map_structure(
        lambda leaf: leaf.read_value() if isinstance(leaf, tf.Variable) else leaf, tree
    )
