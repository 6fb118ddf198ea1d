"""Finds the layer behind an op that cannot be served."""

import re
from collections.abc import Collection
from typing import Any

from tfexport.errors import UnsupportedError

_FAULTS = {
    re.compile("PyFunc"): (
        "calls back into Python, which TF-Serving does not have. Write it in keras.ops or "
        "TensorFlow ops"
    ),
    re.compile("^_?Xla"): "needs XLA, which a stock TF-Serving has off. Write it in other ops",
    re.compile("^Assign.*Variable|^ResourceScatter|^ResourceStridedSliceAssign"): (
        "changes a variable at every call, as dropout with training=True does, so no answer could "
        "be verified. Make it leave its state alone in inference"
    ),
    re.compile("^Random|^TruncatedNormal|^Multinomial"): (
        "draws random numbers in inference, so no answer could be verified. Draw them only when "
        "`training` is true"
    ),
}


def require_servable(function: Any, layers: Collection[Any]) -> None:
    """`function` is concrete. Keras puts each op in a name scope for its layer."""
    graph, named = function.graph.as_graph_def(), {layer.name: layer for layer in layers}
    for node in (*graph.node, *(n for inner in graph.library.function for n in inner.node_def)):
        if fault := next((text for op, text in _FAULTS.items() if op.search(node.op)), None):
            scopes = reversed(node.name.split("/")[:-1])
            names = (name for scope in scopes for name in (re.sub(r"_\d+$", "", scope), scope))
            layer = next((named[name] for name in names if name in named), None)
            who = f"The layer {layer.name!r} ({type(layer).__name__})" if layer else "The model"
            raise UnsupportedError(f"{who} {fault}.")
