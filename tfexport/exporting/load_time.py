"""Spares a server work as it prepares each signature. Nothing here changes a result.

For every signature, a server copies the whole graph several times and optimizes its share.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from tensorflow.core.framework import types_pb2
from tensorflow.core.protobuf import config_pb2

from tfexport.ops.noinline import CPU, UNOPTIMIZED
from tfexport.ops.resources import ARRAY_NAME_PREFIX

# These ops have the runtime prepare a function as a graph of its own.
_GRAPH_STARTERS = ("MapDataset", "ParallelMapDatasetV2", "BatchFunction")
_MARKER = "not_for_xla"


def shorten(meta_graph: Any, aliases: Mapping[str, str]) -> None:
    """Rewrites a `MetaGraphDef` so that a server loads it sooner.

    `aliases` names, for a signature, another that does the same.
    """
    # With the same inputs and outputs, two signatures are prepared once.
    for alias, name in aliases.items():
        meta_graph.signature_def[alias].CopyFrom(meta_graph.signature_def[name])
    # Saving drops devices, and a noinline function must be on the same one as all that it reads.
    for node in meta_graph.graph_def.node:
        if node.op == "VarHandleOp" and node.name.startswith(ARRAY_NAME_PREFIX):
            node.device = CPU
    functions = {f.signature.name: f for f in meta_graph.graph_def.library.function}
    _mark_callees_unoptimized(functions)
    for function in functions.values():
        _drop_output_shapes(function, functions)
        _share_constants(function)
    for nodes in (meta_graph.graph_def.node, *(f.node_def for f in functions.values())):
        _inline_calls(nodes)
    _skip_xla_search(meta_graph, functions)


def _skip_xla_search(meta_graph: Any, functions: Mapping[str, Any]) -> None:
    """Keeps the runtime from searching through every call of every function, for each signature.

    Even with XLA off, it builds each callee anew to look for TF1's reference variables, which XLA
    cannot compile. It does not look into a call that follows one, so each graph gets an unused one.
    """
    outputs = (
        x for signature in meta_graph.signature_def.values() for x in signature.outputs.values()
    )
    signature_calls = {output.name.partition(":")[0] for output in outputs}
    top_nodes = meta_graph.graph_def.node
    graphs = [(top_nodes, [node for node in top_nodes if node.name in signature_calls])]
    started = {
        node.attr["f"].func.name
        for function in functions.values()
        for node in function.node_def
        if node.op in _GRAPH_STARTERS
    }
    graphs += [(functions[name].node_def, functions[name].node_def) for name in sorted(started)]
    for nodes, candidates in graphs:
        calls = [x for x in candidates if any(name in functions for name in _possible_callees(x))]
        for call in calls:
            call.input.append(f"^{_MARKER}")
        if calls:
            marker = nodes.add(name=_MARKER, op="VariableV2", device=CPU)
            marker.attr["dtype"].type = types_pb2.DT_BOOL
            marker.attr["shape"].shape.SetInParent()


def _inline_calls(nodes: Iterable[Any]) -> None:
    """Has the runtime inline every call, with no optimizer.

    Inlining is the optimizer's job by default, and a call that remains starts an optimizer of its
    own.
    """
    for node in nodes:
        if node.op.endswith("PartitionedCall"):
            node.attr["_lower_as_multi_device_function"].b = True
            config = config_pb2.ConfigProto.FromString(node.attr["config_proto"].s)
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            node.attr["config_proto"].s = config.SerializeToString()


def _mark_callees_unoptimized(functions: Mapping[str, Any]) -> None:
    """Passes the `UNOPTIMIZED` mark on to every function that a marked one calls.

    The optimizer passes this mark on by itself, but forgets it after any other function.
    """
    waiting = [function for function in functions.values() if UNOPTIMIZED in function.attr]
    while waiting:
        for node in waiting.pop().node_def:
            for name in _possible_callees(node):
                callee = functions.get(name)
                if callee is not None and UNOPTIMIZED not in callee.attr:
                    callee.attr[UNOPTIMIZED].b = True
                    waiting.append(callee)


def _possible_callees(node: Any) -> Iterator[str]:
    """Yields the names by which a node may call a function: its op, and those in its attributes."""
    yield node.op
    for value in node.attr.values():
        for function in (value.func, *value.list.func):
            yield function.name


def _drop_output_shapes(function: Any, functions: Container[str]) -> None:
    """Deletes the stored shapes that the runtime works out for itself. A call keeps its own."""
    for node in function.node_def:
        calls = node.op in functions or any(value.HasField("func") for value in node.attr.values())
        if "_output_shapes" in node.attr and not calls:
            del node.attr["_output_shapes"]


def _share_constants(function: Any) -> None:
    """Keeps one node for each distinct constant of a function.

    Half of all nodes are constants, and most of those are 0, 1 or -1.
    """
    first_with_value: dict[bytes, str] = {}
    replacements: dict[str, str] = {}
    for node in function.node_def:
        if node.op == "Const" and not node.input:
            value = node.attr["value"].SerializeToString(deterministic=True)
            if (name := first_with_value.setdefault(value, node.name)) != node.name:
                replacements[node.name] = name

    def shared(reference: str) -> str:
        """Points a reference, NAME:OUTPUT:INDEX or ^NAME, at the constant that is kept."""
        name = reference.lstrip("^").partition(":")[0]
        return reference.replace(name, replacements[name], 1) if name in replacements else reference

    for index in reversed(range(len(function.node_def))):
        node = function.node_def[index]
        if node.name in replacements:
            del function.node_def[index]
        else:
            node.input[:] = [shared(reference) for reference in node.input]
    for results in (function.ret, function.control_ret):
        results.update({name: shared(reference) for name, reference in results.items()})
