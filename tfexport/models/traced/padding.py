"""Proves that a Keras model ignores its padding, so that an export may cut it.

Equal outputs on samples prove nothing: a threshold or a maximum hides a difference on most texts.
So the model runs with no padding, and again with padding whose embeddings are loud noise, and
every value inside it is compared.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

_ADDED_COLUMNS, _NOISE = 16, 10.0
SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
# These turn floats into steps, behind which a difference can hide.
_STEP_OPS = frozenset(
    [
        *("Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual", "ApproximateEqual"),
        *("ArgMax", "ArgMin", "TopKV2", "Bucketize", "Where", "UpperBound", "LowerBound"),
        *("Floor", "FloorDiv", "Ceil", "Round", "Rint", "Sign"),
    ]
)


class PaddingProbe:
    """The traced code asks this how wide to pad, and shows it the padded tensors."""

    def __init__(self, added_columns: tf.Tensor) -> None:
        self._added_columns, self._longest = added_columns, tf.constant(0)
        self.padded: list[tf.Tensor] = []
        self.embedded: list[tf.Tensor] = []

    def width(self, longest: tf.Tensor | int) -> tf.Tensor:
        self._longest = tf.maximum(self._longest, longest)
        return longest + self._added_columns

    def watch(self, padded: Any) -> None:
        self.padded += tf.nest.flatten(padded)

    def with_noise(self, vectors: tf.Tensor) -> tf.Tensor:
        """Adds noise to the padding of `vectors`, `[rows, tokens, features]`."""
        is_padding = tf.range(tf.shape(vectors)[1]) >= self._longest
        noise = _NOISE * tf.random.stateless_normal(tf.shape(vectors), (0, 0))
        self.embedded.append(
            vectors + tf.cast(tf.where(is_padding[:, None], noise, 0.0), vectors.dtype)
        )
        return self.embedded[-1]


def ignores_padding(
    run: Callable[..., object],
    specs: Sequence[tf.TensorSpec],
    samples: Iterable[Sequence[tf.Tensor]],
    tolerance: float,
) -> bool:
    """Tells whether padding provably changes nothing in `run(probe, *tensors)`.

    Each sample has a tensor for each of `specs`. `tolerance` is for values up to 1.
    """
    compared: list[tf.Tensor] = []
    stepped: list[tf.Tensor] = []
    probes: list[PaddingProbe] = []
    embed = keras.layers.Embedding.call

    def noisy_embed(layer: Any, *args: Any, **kwargs: Any) -> Any:
        vectors = embed(layer, *args, **kwargs)
        is_dense = isinstance(vectors, tf.Tensor) and vectors.shape.rank == 3
        return probes[0].with_noise(vectors) if is_dense else vectors

    def inner_values(added_columns: tf.Tensor, *tensors: tf.Tensor) -> list[list[tf.Tensor]]:
        probes.append(probe := PaddingProbe(added_columns))
        with patch.object(keras.layers.Embedding, "call", noisy_embed):
            run(probe, *tensors)
        # A width is a whole number that differs by design. One that reaches a float is compared.
        compared.extend(x for x in _downstream(probe.padded) if x.dtype.is_floating)
        from_values = _downstream(probe.padded, SHAPE_OPS)
        compared.extend(x for x in from_values if x.shape.rank and _is_whole(x.dtype))
        from_embeddings = _downstream(probe.embedded, SHAPE_OPS)
        stepped.extend(x for x in from_embeddings if any(_steps(op, x) for op in x.consumers()))
        return [compared, [tf.shape(x) for x in stepped]]

    function = tf.function(inner_values, autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([], tf.int32), *specs)
    if not probes[0].padded:
        return not _has_open_axis(traced.graph)
    if not probes[0].embedded:
        return False
    for tensors in samples:
        (bare, bare_shapes), (padded, padded_shapes) = (
            traced(tf.constant(columns), *tensors) for columns in (0, _ADDED_COLUMNS)
        )
        # A step on each token's own value would hide what the padding did to that token.
        if not all(map(np.array_equal, bare_shapes, padded_shapes)):
            return False
        # A value that keeps its shape has no axis of tokens any more.
        pairs = ((a, b) for a, b in zip(bare, padded, strict=True) if a.shape == b.shape)
        if not all(_are_close(a.numpy(), b.numpy(), tolerance) for a, b in pairs):
            return False
    return True


def _is_whole(dtype: tf.DType) -> bool:
    return dtype.is_integer or dtype.is_bool


def _are_close(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    a, b = np.asarray(a, float), np.asarray(b, float)
    largest = np.abs(a[np.isfinite(a)]).max(initial=1)
    return np.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True)


def _downstream(sources: Iterable[tf.Tensor], barriers: Collection[str] = ()) -> list[tf.Tensor]:
    """Returns `sources` and all that is computed from them, but not through ops of these types."""
    found, waiting = {}, list(sources)
    while waiting:
        if (tensor := waiting.pop()).ref() not in found:
            found[tensor.ref()] = tensor
            waiting += (
                x for op in tensor.consumers() if op.type not in barriers for x in op.outputs
            )
    return list(found.values())


def _steps(op: tf.Operation, operand: tf.Tensor) -> bool:
    """Tells whether `op`, or a loop or a branch inside it, turns floats into steps."""
    if not (operand.dtype.is_floating or operand.dtype == tf.variant):
        return False
    library = op.graph._functions
    return any(map(_is_step, _nodes(op.node_def, library)))


def _nodes(node: Any, library: Any) -> Iterator[Any]:
    yield node
    for value in node.attr.values():
        for name in filter(None, (function.name for function in (value.func, *value.list.func))):
            for inner in library[name].definition.node_def:
                yield from _nodes(inner, library)


def _is_step(node: Any) -> bool:
    def is_float(attribute: str) -> bool:
        return attribute in node.attr and tf.as_dtype(node.attr[attribute].type).is_floating

    if node.op == "Cast":
        return is_float("SrcT") and not is_float("DstT")
    return node.op in _STEP_OPS and is_float("T")


def _has_open_axis(graph: tf.Graph) -> bool:
    """Tells whether a float tensor may be padded to the longest row by the model's own code."""
    floats = (x for op in graph.get_operations() for x in op.outputs if x.dtype.is_floating)
    return any(not x.shape[1:].is_fully_defined() for x in floats if x.shape.rank != 0)
