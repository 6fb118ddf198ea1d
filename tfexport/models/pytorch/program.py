"""Describes a captured PyTorch graph as plain data. It imports neither PyTorch nor TensorFlow."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

# What a model is served for. The first three run over a whole row at once.
Task = Literal["embed", "classify", "token_logits", "causal_lm", "seq2seq_lm"]
# How a decoder is stepped: any number of tokens over its cache, one token over its cache, or the
# whole row again for each token.
Stepping = Literal["chunks", "tokens", "no_cache"]
# An axis has a fixed size, or follows the batch, the tokens so far, or the encoder's tokens.
Axis = int | Literal["rows", "past", "source"]

# One pass of an encoder takes at most this many tokens with their padding, or else a single row.
GROUP_TOKENS = 512
# One pass of a decoder takes at most this many tokens of a row.
CHUNK_TOKENS: dict[Stepping, int] = {"chunks": 256, "tokens": 1, "no_cache": 2**22}


@dataclass(frozen=True)
class ModelFiles:
    """Says which class of Transformers loads a folder, and how that model is called."""

    class_name: str
    folder: Path
    # The folder of a PEFT adapter.
    adapter: Path | None = None
    # The size of the embedding table, where an adapter may have changed it.
    vocab_size: int | None = None
    # These go to `from_pretrained`.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Whether the tokenizer gives the model `token_type_ids`.
    takes_segments: bool = False


@dataclass(frozen=True)
class Ref:
    """Stands for the value of an input, of a weight or of a node, by its name."""

    name: str


class TensorType(NamedTuple):
    """Holds a NumPy dtype's name, and a shape with None for each size that varies."""

    dtype: str
    shape: tuple[int | None, ...]


class Node(NamedTuple):
    """Holds one call of an op, such as `add.Tensor`. Its arguments are complete and in order."""

    name: str
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The type of its result, or None if that is a list of tensors.
    type: TensorType | None


@dataclass(frozen=True)
class Program:
    """A program is a list of nodes with no side effects, each after those that it reads."""

    inputs: Mapping[str, TensorType]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Ref]
    # Whether some size depends on the inputs' values, and not just on their shapes.
    has_data_dependent_shapes: bool = False

    def only(self, *outputs: str) -> Self:
        """Returns the part that computes `outputs`, with only the inputs that it reads."""
        kept_outputs = {name: self.outputs[name] for name in outputs}
        needed = set(names_in(kept_outputs.values()))
        nodes = []
        for node in reversed(self.nodes):
            if node.name in needed:
                nodes.append(node)
                needed.update(names_in([node.args, node.kwargs.values()]))
        inputs = {name: type_ for name, type_ in self.inputs.items() if name in needed}
        return replace(self, inputs=inputs, nodes=tuple(reversed(nodes)), outputs=kept_outputs)

    def has_op(self, op: str) -> bool:
        return any(node.op == op for node in self.nodes)

    def last_size(self, output: str) -> int:
        """Returns the fixed size of an output's last axis."""
        (node,) = (node for node in self.nodes if node.name == self.outputs[output].name)
        assert node.type and node.type.shape[-1]
        return node.type.shape[-1]

    def weight_names(self) -> set[str]:
        """Returns the names that it reads, and that are neither inputs nor nodes."""
        arguments = [[node.args, node.kwargs.values()] for node in self.nodes]
        read = set(names_in([arguments, self.outputs.values()]))
        return read - self.inputs.keys() - {node.name for node in self.nodes}


def names_in(value: object) -> Iterator[str]:
    """Yields the name of each `Ref` in nested lists."""
    if isinstance(value, Ref):
        yield value.name
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value:
            yield from names_in(item)


class CacheTensor(NamedTuple):
    """Describes one tensor of a decoder's cache."""

    dtype: str
    axes: tuple[Axis, ...]

    @property
    def grows_with(self) -> Literal["rows", "past", "source"]:
        """Returns the axis that it has an entry for. A recurrent state has one for each row."""
        if "past" in self.axes:
            return "past"
        return "source" if "source" in self.axes else "rows"


@dataclass(frozen=True)
class Capture:
    """Holds the programs of one model. Sizes are named as in `wrappers.py`."""

    # It runs over whole rows: an encoder, or a decoder that does not generate.
    encoder: Program | None = None
    # It runs a decoder over its cache.
    step: Program | None = None
    # It turns hidden states into logits for each token.
    head: Program | None = None
    cache: tuple[CacheTensor, ...] = ()
    stepping: Stepping = "chunks"
    # Whether the programs take more than one row.
    takes_batches: bool = True

    @property
    def programs(self) -> list[Program]:
        return [program for program in (self.encoder, self.step, self.head) if program]


class ModelFacts(NamedTuple):
    """Holds what only the loaded model can tell."""

    parameters: int
    # The name of the input embeddings among the weights.
    embeddings: str
    # The most tokens that its table of positions has room for, if it has one with an offset.
    max_length: int | None
    is_causal: bool
    # The bias of the last dense layer.
    last_bias: list[float] | None
    # The tensors that the class has and the checkpoint lacks, and the other way round.
    missing_keys: list[str]
    unexpected_keys: list[str]
