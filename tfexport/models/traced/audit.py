"""Finds the layer behind an op that cannot be served."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tfexport.errors import UnsupportedError


class _Fault(NamedTuple):
    """Describes a kind of op that cannot be served."""

    op_types: re.Pattern[str]
    # What a layer with such an op does. It follows the layer's name in the message.
    cause: str
    fix: str


_FAULTS = (
    _Fault(
        re.compile("PyFunc"),
        "calls back into Python, which TF-Serving does not have",
        "Write it in keras.ops or TensorFlow ops.",
    ),
    _Fault(
        re.compile("^_?Xla"),
        "needs XLA, which a stock TF-Serving has off",
        "Write it in other ops.",
    ),
    _Fault(
        re.compile("^Assign.*Variable|^ResourceScatter|^ResourceStridedSliceAssign"),
        "changes a variable at every call, as dropout with training=True does, so no answer could "
        "be verified",
        "Make it leave its state alone in inference.",
    ),
    _Fault(
        re.compile("^Random|^TruncatedNormal|^Multinomial"),
        "draws random numbers in inference, so no answer could be verified",
        "Draw them only when `training` is true.",
    ),
)


def require_servable(function: Any, layers: Collection[Any]) -> None:
    """Raises `UnsupportedError` if the concrete `function` has an op that cannot be served."""
    graph = function.graph.as_graph_def()
    layers_by_name = {layer.name: layer for layer in layers}
    nodes = list(graph.node)
    for inner_function in graph.library.function:
        nodes += inner_function.node_def
    for node in nodes:
        for fault in _FAULTS:
            if fault.op_types.search(node.op):
                subject = _owner(node.name, layers_by_name)
                raise UnsupportedError(f"{subject} {fault.cause}.", fault.fix)


def _owner(op_name: str, layers_by_name: Mapping[str, Any]) -> str:
    """Names the innermost layer around an op. Keras puts each op in a name scope for its layer."""
    for scope in reversed(op_name.split("/")[:-1]):
        # TensorFlow adds a number to a scope's name to keep it unique.
        for name in (re.sub(r"_\d+$", "", scope), scope):
            if name in layers_by_name:
                layer = layers_by_name[name]
                return f"The layer {layer.name!r} ({type(layer).__name__})"
    return "The model"
