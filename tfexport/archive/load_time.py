"""Spares a server work as it prepares each signature. Nothing here changes a result.

For every signature, a server copies the whole graph several times and optimizes its share.
"""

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
    functions = meta_graph.graph_def.library.function
    _optimize_branches_once({function.signature.name: function for function in functions})
    for function in functions:
        _drop_notes(function)
        _share_constants(function)
    file.write_bytes(model.SerializeToString())


def _drop_notes(function: Any) -> None:
    """Shapes that the runtime works out for itself."""
    for node in function.node_def:
        if "_output_shapes" in node.attr and not any(_called(node)):
            del node.attr["_output_shapes"]


def _share_constants(function: Any) -> None:
    """Half of all nodes are constants, and most of those are 0, 1 or -1."""
    first: dict[bytes, str] = {}
    twins = {}
    for node in function.node_def:
        if node.op == "Const" and not node.input:
            value = node.attr["value"].SerializeToString(deterministic=True)
            if (name := first.setdefault(value, node.name)) != node.name:
                twins[node.name] = name

    def shared(reference: str) -> str:
        """A reference is NAME:OUTPUT:INDEX, or ^NAME."""
        name = reference.lstrip("^").partition(":")[0]
        return reference.replace(name, twins[name], 1) if name in twins else reference

    for index in reversed(range(len(function.node_def))):
        if (node := function.node_def[index]).name in twins:
            del function.node_def[index]
        else:
            node.input[:] = [shared(reference) for reference in node.input]
    for results in (function.ret, function.control_ret):
        results.update({name: shared(reference) for name, reference in results.items()})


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
