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

# How many tokens of padding the padded run has.
_ADDED_COLUMNS = 16
# The standard deviation of the noise in the padding's embeddings.
_NOISE_STDDEV = 10.0
# Ops that read a tensor's shape, and none of its values.
SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
# Ops that are step functions of floats. A small difference in their input may not show after them.
_STEP_OPS = frozenset(
    [
        *("Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual", "ApproximateEqual"),
        *("ArgMax", "ArgMin", "TopKV2", "Bucketize", "Where", "UpperBound", "LowerBound"),
        *("Floor", "FloorDiv", "Ceil", "Round", "Rint", "Sign"),
    ]
)


class PaddingProbe:
    """Tells the traced code how wide to pad, and records the tensors that it pads and embeds."""

    def __init__(self, added_columns: tf.Tensor) -> None:
        """`added_columns` is a scalar: how much padding follows the longest row."""
        self._added_columns = added_columns
        self._longest = tf.constant(0)
        self.padded: list[tf.Tensor] = []
        self.embedded: list[tf.Tensor] = []

    def width(self, longest: tf.Tensor | int) -> tf.Tensor:
        """Returns the width to pad to, a scalar, given the length of the longest row."""
        self._longest = tf.maximum(self._longest, longest)
        return longest + self._added_columns

    def watch(self, padded: Any) -> None:
        """Records a padded tensor, `[rows, tokens]`, or a structure of them."""
        self.padded += tf.nest.flatten(padded)

    def with_noise(self, vectors: tf.Tensor) -> tf.Tensor:
        """Adds noise to the padding of `vectors`, `[rows, tokens, features]`."""
        is_padding = tf.range(tf.shape(vectors)[1]) >= self._longest
        noise = _NOISE_STDDEV * tf.random.stateless_normal(tf.shape(vectors), (0, 0))
        noisy = vectors + tf.cast(tf.where(is_padding[:, None], noise, 0.0), vectors.dtype)
        self.embedded.append(noisy)
        return noisy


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
    step_inputs: list[tf.Tensor] = []
    probes: list[PaddingProbe] = []
    embed = keras.layers.Embedding.call

    def noisy_embed(layer: Any, *args: Any, **kwargs: Any) -> Any:
        vectors = embed(layer, *args, **kwargs)
        is_dense = isinstance(vectors, tf.Tensor) and vectors.shape.rank == 3
        return probes[0].with_noise(vectors) if is_dense else vectors

    def inner_values(added_columns: tf.Tensor, *tensors: tf.Tensor) -> list[list[tf.Tensor]]:
        """Returns the values to compare, and the shape of each input of a step function."""
        probe = PaddingProbe(added_columns)
        probes.append(probe)
        with patch.object(keras.layers.Embedding, "call", noisy_embed):
            run(probe, *tensors)
        # A width is a whole number that differs by design. One that reaches a float is compared.
        floats = (x for x in _downstream(probe.padded) if x.dtype.is_floating)
        compared.extend(x for x in floats if not _only_bounds_a_range(x))
        from_values = _downstream(probe.padded, SHAPE_OPS)
        compared.extend(x for x in from_values if x.shape.rank and _is_discrete(x.dtype))
        from_embeddings = _downstream(probe.embedded, SHAPE_OPS)
        for tensor in from_embeddings:
            if any(_applies_step(op, tensor) for op in tensor.consumers()):
                step_inputs.append(tensor)
        return [compared, [tf.shape(x) for x in step_inputs]]

    function = tf.function(inner_values, autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([], tf.int32), *specs)
    if not probes[0].padded:
        return not _has_open_axis(traced.graph)
    if not probes[0].embedded:
        return False
    for tensors in samples:
        unpadded, unpadded_shapes = traced(tf.constant(0), *tensors)
        padded, padded_shapes = traced(tf.constant(_ADDED_COLUMNS), *tensors)
        # A step on each token's own value would hide what the padding did to that token.
        if not all(map(np.array_equal, unpadded_shapes, padded_shapes)):
            return False
        # A value that keeps its shape has no axis of tokens any more.
        pairs = ((a, b) for a, b in zip(unpadded, padded, strict=True) if a.shape == b.shape)
        if not all(_are_close(a.numpy(), b.numpy(), tolerance) for a, b in pairs):
            return False
    return True


def _only_bounds_a_range(tensor: tf.Tensor) -> bool:
    """Tells whether a width became a float only to count positions, as in a causal mask."""
    return bool(tensor.consumers()) and all(op.type == "Range" for op in tensor.consumers())


def _is_discrete(dtype: tf.DType) -> bool:
    return dtype.is_integer or dtype.is_bool


def _are_close(unpadded: np.ndarray, padded: np.ndarray, tolerance: float) -> bool:
    """Tells whether two arrays of one shape agree. `tolerance` is for values up to 1."""
    unpadded, padded = np.asarray(unpadded, float), np.asarray(padded, float)
    largest = np.abs(unpadded[np.isfinite(unpadded)]).max(initial=1)
    return np.allclose(unpadded, padded, rtol=0, atol=tolerance * largest, equal_nan=True)


def _downstream(sources: Iterable[tf.Tensor], barriers: Collection[str] = ()) -> list[tf.Tensor]:
    """Returns `sources` and all that is computed from them, but not through ops of these types."""
    reached = {}
    waiting = list(sources)
    while waiting:
        tensor = waiting.pop()
        if tensor.ref() in reached:
            continue
        reached[tensor.ref()] = tensor
        for op in tensor.consumers():
            if op.type not in barriers:
                waiting += op.outputs
    return list(reached.values())


def _applies_step(op: tf.Operation, operand: tf.Tensor) -> bool:
    """Tells whether `op`, or a loop or a branch inside it, applies a step function to floats."""
    if not (operand.dtype.is_floating or operand.dtype == tf.variant):
        return False
    library = op.graph._functions
    return any(map(_is_step, _nodes(op.node_def, library)))


def _nodes(node: Any, library: Any) -> Iterator[Any]:
    """Yields a `NodeDef`, and those of the functions that it calls, at any depth."""
    yield node
    for attribute in node.attr.values():
        for function in (attribute.func, *attribute.list.func):
            if function.name:
                for inner in library[function.name].definition.node_def:
                    yield from _nodes(inner, library)


def _is_step(node: Any) -> bool:
    """Tells whether a `NodeDef` is a step function of floats."""

    def is_float(attribute: str) -> bool:
        return attribute in node.attr and tf.as_dtype(node.attr[attribute].type).is_floating

    if node.op == "Cast":
        return is_float("SrcT") and not is_float("DstT")
    return node.op in _STEP_OPS and is_float("T")


def _has_open_axis(graph: tf.Graph) -> bool:
    """Tells whether a float tensor may be padded to the longest row by the model's own code."""
    for op in graph.get_operations():
        for tensor in op.outputs:
            is_float_array = tensor.dtype.is_floating and tensor.shape.rank != 0
            if is_float_array and not tensor.shape[1:].is_fully_defined():
                return True
    return False
