"""Runs a `Program` as TensorFlow ops, eagerly or inside a `tf.function`."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfexport.models.pytorch.aten import LOWERINGS, Call
from tfexport.models.pytorch.aten.registry import as_dtype
from tfexport.models.pytorch.program import Node, Program, Ref

Tensors = dict[str, tf.Tensor]


def missing_ops(program: Program) -> set[str]:
    """Returns the ops of `program` that have no lowering."""
    return {node.op for node in program.nodes} - LOWERINGS.keys()


def run(
    program: Program,
    weights: Mapping[str, tf.Variable],
    inputs: Mapping[str, tf.Tensor],
    has_long_rows: bool = False,
) -> Tensors:
    """Returns the outputs of `program` by name. `wrappers.py` gives their shapes."""
    values: dict[str, Any] = {}
    for name, (dtype, shape) in program.inputs.items():
        values[name] = tf.ensure_shape(tf.cast(inputs[name], dtype), shape)

    def value_of(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [value_of(item) for item in argument]
        if not isinstance(argument, Ref):
            return argument
        if argument.name not in values:
            # A gather on the variable itself would make every later read copy it.
            values[argument.name] = weights[argument.name].read_value()
        return values[argument.name]

    shared: dict[object, Any] = {}
    for node in program.nodes:
        dtype, shape = node.type or ("float32", ())
        call = Call(tf.as_dtype(dtype), shape, has_long_rows, shared)
        keywords = {name: value_of(value) for name, value in node.kwargs.items()}
        values[node.name] = _typed(LOWERINGS[node.op](call, *value_of(node.args), **keywords), node)
    return {name: value_of(output) for name, output in program.outputs.items()}


def _typed(result: Any, node: Node) -> Any:
    """Gives a result PyTorch's dtype, and the sizes that PyTorch knows and TensorFlow may not."""
    if node.type is None:
        return result
    result = as_dtype(result, tf.as_dtype(node.type.dtype))
    result.set_shape(node.type.shape)
    return result
