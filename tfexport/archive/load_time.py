"""Spares a server work as it prepares each signature. Nothing here changes a result."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf import saved_model_pb2

from tfexport.tokenizer.short_cut import LOWERED

# The graph optimizer passes over functions with this attribute, which tf.data gives its own.
_LEFT_ALONE = "_tf_data_function"


def shorten(file: Path, aliases: Mapping[str, str]) -> None:
    """`aliases` names, for a signature, another that does the same."""
    model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = model.meta_graphs
    # With the same inputs and outputs, two signatures are prepared once.
    for alias, name in aliases.items():
        meta_graph.signature_def[alias].CopyFrom(meta_graph.signature_def[name])
    _optimize_branches_once({f.signature.name: f for f in meta_graph.graph_def.library.function})
    file.write_bytes(model.SerializeToString())


def _optimize_branches_once(functions: dict[str, Any]) -> None:
    """The optimizer inlines all that a branch calls, and would then go over each of those too."""
    nodes = (node for function in functions.values() for node in function.node_def)
    whole = [node for node in nodes if LOWERED in node.attr and not node.attr[LOWERED].b]
    waiting = [functions[name] for node in whole for name in _called(node)]
    while waiting:
        for node in waiting.pop().node_def:
            for function in map(functions.__getitem__, _called(node)):
                function.attr[_LEFT_ALONE].b = True
                waiting.append(function)


def _called(node: Any) -> Iterator[str]:
    return (value.func.name for value in node.attr.values() if value.HasField("func"))
