"""A decoder-only transformer as plain data. One shape covers GPT-2 and the Llama family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class DecoderConfig:
    heads: int
    key_value_heads: int
    head_dim: int
    mlp: Literal["gelu", "gated-silu"]
    # Radians per position for each pair of features; empty where positions are learned.
    rotary_frequencies: tuple[float, ...] = ()
    # How many tokens each one sees, itself included.
    sliding_window: int | None = None
    unrotated_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Prompting:
    # What goes before a text prompt.
    prefix: tuple[int, ...]
    # What stands in for a prompt that has no token at all.
    start_id: int | None
    end_ids: tuple[int, ...]
    context_window: int


class Linear(NamedTuple):
    # [outputs, inputs]: the layout that streams fastest, and that of a tied embedding table.
    kernel: tf.Variable
    bias: tf.Variable | None


class Norm(NamedTuple):
    """Layer normalization, or with no bias, RMS normalization."""

    scale: tf.Variable
    bias: tf.Variable | None
    epsilon: float


class Blocks(NamedTuple):
    """All layers, stacked on a first axis.

    The graph loops over them, so its size and the server's time to optimize it do not grow with
    depth. A slice of a first axis is not a copy.
    """

    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    # In a gated MLP, the gate and then the value.
    up: Linear
    down: Linear

    def layer(self, index: tf.Tensor) -> "Blocks":
        return tf.nest.map_structure(lambda leaf: leaf[index] if tf.is_tensor(leaf) else leaf, self)


class DecoderWeights(NamedTuple):
    tokens: tf.Variable
    positions: tf.Variable | None
    blocks: Blocks
    final_norm: Norm
    # None where the output layer is tied to `tokens`.
    head: tf.Variable | None

    @property
    def variables(self) -> list[tf.Variable]:
        return variables_of(self)


def variable(value: Any) -> tf.Variable:
    return tf.Variable(value, dtype=tf.float32, trainable=False)


def loaded(tree: Tree) -> Tree:
    """A tree whose leaves are functions, with a variable for what each gives."""
    return tf.nest.map_structure(lambda leaf: variable(leaf()) if callable(leaf) else leaf, tree)


def stacked(layers: Sequence[Blocks]) -> Blocks:
    """The leaves of `layers` are functions, so that only one stack is in memory twice."""

    def stack(*leaves: Any) -> Any:
        return variable(np.stack([get() for get in leaves])) if callable(leaves[0]) else leaves[0]

    return tf.nest.map_structure(stack, *layers)


def variables_of(tree: Any) -> list[tf.Variable]:
    return [leaf for leaf in tf.nest.flatten(tree) if isinstance(leaf, tf.Variable)]


def read(tree: Tree) -> Tree:
    """The values as tensors. A gather on a variable would make every later read copy it."""
    return tf.nest.map_structure(
        lambda leaf: leaf.read_value() if isinstance(leaf, tf.Variable) else leaf, tree
    )
