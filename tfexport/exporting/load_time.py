"""Spares a server work as it prepares each signature. Nothing here changes a result.

For every signature, a server copies the whole graph several times and optimizes its share.
"""

from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf import config_pb2, saved_model_pb2

from tfexport.format.manifest import CONFIG_FILE, NO_OPTIMIZER
from tfexport.ops.noinline import CPU, UNOPTIMIZED
from tfexport.ops.resources import ARRAY


def shorten(folder: Path, aliases: Mapping[str, str], optimize: bool) -> None:
    """`aliases` names, for a signature, another that does the same."""
    file = folder / "saved_model.pb"
    model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = model.meta_graphs
    # With the same inputs and outputs, two signatures are prepared once.
    for alias, name in aliases.items():
        meta_graph.signature_def[alias].CopyFrom(meta_graph.signature_def[name])
    # Saving drops devices, and a noinline function must be on the same one as all that it reads.
    for node in meta_graph.graph_def.node:
        if node.op == "VarHandleOp" and node.name.startswith(ARRAY):
            node.device = CPU
    functions = {f.signature.name: f for f in meta_graph.graph_def.library.function}
    _hide_callees(functions)
    for function in functions.values():
        _drop_notes(function, functions)
        _share_constants(function)
    if not optimize:
        # The optimizer reads even the functions that it passes over, which is most of a load.
        (folder / CONFIG_FILE).write_bytes(NO_OPTIMIZER)
        for nodes in (meta_graph.graph_def.node, *(f.node_def for f in functions.values())):
            _inline_calls(nodes)
    file.write_bytes(model.SerializeToString())


def _inline_calls(nodes: Iterable[Any]) -> None:
    """Inlining is the optimizer's job by default, and a call that remains starts one of its own."""
    for node in nodes:
        if node.op.endswith("PartitionedCall"):
            node.attr["_lower_as_multi_device_function"].b = True
            config = config_pb2.ConfigProto.FromString(node.attr["config_proto"].s)
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            node.attr["config_proto"].s = config.SerializeToString()


def _hide_callees(functions: Mapping[str, Any]) -> None:
    """The optimizer passes this mark on by itself, but forgets it after any other function."""
    waiting = [function for function in functions.values() if UNOPTIMIZED in function.attr]
    while waiting:
        for node in waiting.pop().node_def:
            named = (f.name for value in node.attr.values() for f in (value.func, *value.list.func))
            for callee in filter(None, map(functions.get, (node.op, *named))):
                if UNOPTIMIZED not in callee.attr:
                    callee.attr[UNOPTIMIZED].b = True
                    waiting.append(callee)


def _drop_notes(function: Any, functions: Container[str]) -> None:
    """Shapes that the runtime works out for itself."""
    for node in function.node_def:
        calls = node.op in functions or any(value.HasField("func") for value in node.attr.values())
        if "_output_shapes" in node.attr and not calls:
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
