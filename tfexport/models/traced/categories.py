"""Finds the inputs of a user's model that take only certain values, such as a genre's name."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import keras
import tensorflow as tf

from tfexport.models.traced.padding import SHAPE_OPS

# Ops that hand a value on as it is, though perhaps in another shape.
_COPYING_OPS = ("Identity", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "EnsureShape")


class Category(NamedTuple):
    """Lists values that an input is known to take."""

    values: list[Any]
    # Whether every other value is known to make the model fail.
    is_complete: bool


def closed_lookups(layers: Sequence[Any]) -> list[Any]:
    """Returns the lookup layers that have no slot for an unknown value."""
    kinds = keras.layers.StringLookup, keras.layers.IntegerLookup
    lookups = [layer for layer in layers if isinstance(layer, kinds)]
    return [layer for layer in lookups if not (layer.num_oov_indices or layer.invert)]


def find_categories(
    trace: Callable[[], Any], names: Sequence[str], layers: Sequence[Any]
) -> dict[str, Category]:
    """Returns the values of each input that reaches a closed lookup or is parsed as a number.

    `trace` gives a concrete function of the model, whose inputs have these `names`.
    """
    # Each tensor that a lookup layer was called on, with that layer's vocabulary.
    looked_up: list[tuple[tf.Tensor, list[Any]]] = []

    def recording_call(values: list[Any], call: Callable[..., Any], inputs: Any) -> Any:
        looked_up.append((getattr(inputs, "flat_values", inputs), values))
        return call(inputs)

    with ExitStack() as stack:
        for layer in closed_lookups(layers):
            values = [str(x) if isinstance(x, str) else int(x) for x in layer.get_vocabulary()]
            stack.enter_context(
                patch.dict(vars(layer), call=partial(recording_call, values, layer.call))
            )
        function = trace()
    inputs = {tensor.ref(): name for tensor, name in zip(function.inputs, names, strict=False)}
    categories = {}
    for op in function.graph.get_operations():
        if op.type == "StringToNumber":
            for source, _ in _sources(op.inputs[0], inputs):
                categories[inputs[source.ref()]] = Category(["0", "1"], is_complete=False)
    for tensor, values in looked_up:
        sources = _sources(tensor, inputs)
        for source, is_copy in sources:
            if (source.dtype == tf.string) == (tensor.dtype == tf.string):
                is_complete = is_copy and len(sources) == 1
                categories[inputs[source.ref()]] = Category(values, is_complete)
    return categories


def _sources(tensor: tf.Tensor, inputs: dict[Any, str]) -> list[tuple[tf.Tensor, bool]]:
    """Returns the inputs that `tensor` is computed from, and whether it only copies each."""
    seen = set()
    sources = []
    waiting = [(tensor, True)]
    while waiting:
        tensor, is_copy = waiting.pop()
        if tensor.ref() in seen or tensor.op.type in SHAPE_OPS:
            continue
        seen.add(tensor.ref())
        if tensor.ref() in inputs:
            sources.append((tensor, is_copy))
        widens = tensor.op.type == "Cast" and tensor.op.inputs[0].dtype.is_integer
        # A slice with a new axis keeps every value, and any other has fewer of them.
        slices = tensor.op.type == "StridedSlice" and not tensor.op.get_attr("new_axis_mask")
        is_copy &= widens or (tensor.op.type in _COPYING_OPS and not slices)
        waiting += ((operand, is_copy) for operand in tensor.op.inputs)
    return sources
