"""Captures a module with `torch.export`, and writes its graph down as a `Program`."""

import operator
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.experimental._config as fx_config
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from transformers.exporters import exporter_dynamo  # noqa: F401  It registers the patches.
from transformers.exporters.utils import apply_patches

from tfexport.models.pytorch.guards import Guards, read_guards
from tfexport.models.pytorch.program import Node, Program, Ref, TensorType
from tfexport.models.pytorch.wrappers import Tensors

# These arguments say where and how a tensor is stored. A node's type already has its `dtype`.
_STORAGE_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
# These ops give nothing, and stand for checks. `guards.py` reads those that are about sizes.
_CHECKS = ("_assert", "sym_constrain_range")
# A constant is worked out at export unless it is larger than this, and than what it is made from.
_SMALL_CONSTANT = 2**16
_SYMBOLIC_DTYPES = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


class Weights:
    """Names the constant tensors of a model's programs. Tied weights get one name."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[object, str] = {}

    def name_of(self, tensor: torch.Tensor) -> str:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        name = self._names.setdefault(key, f"weight.{len(self._names)}")
        self.tensors[name] = tensor.detach()
        return name


@contextmanager
def exportable_transformers() -> Iterator[None]:
    """Has Transformers run the code that it has for `torch.export`."""
    # The variable keeps grouped keys and values from being copied for every query head.
    with (
        torch.no_grad(),
        apply_patches("dynamo"),
        patch.dict(os.environ, TRANSFORMERS_SDPA_FORCE_GQA="1"),
    ):
        yield


class _SharedSizes(torch.nn.Module):
    """Tells PyTorch at once which axes are equal. Finding that out layer by layer takes minutes."""

    def __init__(self, module: torch.nn.Module, axes: Mapping[str, tuple[Any, ...]]) -> None:
        super().__init__()
        self.module = module
        self._axes = axes

    def forward(self, inputs: Tensors) -> Tensors:
        sizes: dict[str, Any] = {}
        for name, tensor in inputs.items():
            for size, axis in zip(tensor.shape, self._axes[name], strict=True):
                if isinstance(axis, str):
                    torch._check(size == sizes.setdefault(axis, size))
        return self.module(inputs)


def capture(
    module: torch.nn.Module,
    sample: Tensors,
    axes: Mapping[str, tuple[Any, ...]],
    weights: Weights,
    known_ops: Collection[str],
) -> tuple[Program, Guards]:
    """Captures `module(sample)`. `axes` has a name for each size that varies, and else the size."""
    dynamic = {
        name: {i: torch.export.Dim.AUTO for i, axis in enumerate(names) if isinstance(axis, str)}
        for name, names in axes.items()
    }
    # Without this setting, PyTorch assumes that no size is 0 or 1.
    with fx_config.patch(backed_size_oblivious=True):
        exported = torch.export.export(
            _SharedSizes(module, axes), (sample,), dynamic_shapes=(dynamic,), strict=False
        )
        _require_dynamic(_input_values(exported, sample), axes)
        guards = [read_guards(_input_values(exported, sample), axes)]
        # Decomposing takes as long as the capture, and most models have no need of it.
        if any(op not in known_ops for op in _ops_of(exported)):
            table = torch.export.default_decompositions()
            for op in [op for op in table.keys() if _op_name(op) in known_ops]:  # noqa: SIM118
                del table[op]
            exported = exported.run_decompositions(table)
            guards.append(read_guards(_input_values(exported, sample), axes))
    program = _ProgramWriter(exported, list(sample), weights).program()
    return program, lambda *sizes: sum((read(*sizes) for read in guards), ())


def _input_values(exported: Any, names: Collection[str]) -> dict[str, Any]:
    """Returns the fake tensor of each input, whose sizes are symbols."""
    nodes = {node.name: node for node in exported.graph.nodes}
    inputs = zip(names, exported.graph_signature.user_inputs, strict=True)
    return {name: nodes[placeholder].meta["val"] for name, placeholder in inputs}


def _require_dynamic(values: Mapping[str, Any], axes: Mapping[str, tuple[Any, ...]]) -> None:
    for name, value in values.items():
        for size, axis in zip(_type_of(value).shape, axes[name], strict=True):
            if size is not None and isinstance(axis, str):
                raise ValueError(f"its graph holds only for a fixed number of {axis}")


def _op_name(target: Any) -> str:
    """Returns a name such as `add.Tensor` for an ATen op, or `operator.add` for Python's."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"operator.{getattr(target, '__name__', target)}"


def _ops_of(exported: Any) -> set[str]:
    names = {_op_name(node.target) for node in exported.graph.nodes if node.op == "call_function"}
    return {name for name in names if not name.startswith(_CHECKS)}


def _type_of(value: Any) -> TensorType:
    """Returns the type of a tensor, or that of a scalar for a number."""
    if not isinstance(value, torch.Tensor):
        python_dtypes = {int: "int64", float: "float64", bool: "bool"}
        return TensorType((_SYMBOLIC_DTYPES | python_dtypes)[type(value)], ())
    shape = tuple(
        size if isinstance(size, int) else size.node.maybe_as_int() for size in value.shape
    )
    return TensorType(str(value.dtype).removeprefix("torch."), shape)


class _ProgramWriter:
    """Copies an `ExportedProgram`, and works out whatever depends on the weights alone."""

    def __init__(self, exported: Any, input_names: list[str], weights: Weights) -> None:
        self._exported = exported
        self._weights = weights
        signature = exported.graph_signature
        self._input_names = dict(zip(signature.user_inputs, input_names, strict=True))
        stored = exported.state_dict | exported.constants
        self._constants: dict[str, Any] = {
            spec.arg.name: stored[spec.target] for spec in signature.input_specs if spec.target
        }
        if changed := [spec.target for spec in signature.output_specs if spec.target]:
            raise ValueError(f"it changes {changed[0]} at every call")

    def program(self) -> Program:
        graph_nodes = list(self._exported.graph.nodes)
        calls = [node for node in graph_nodes if node.op == "call_function"]
        calls = [node for node in calls if not _op_name(node.target).startswith(_CHECKS)]
        nodes = tuple(self._node(node) for node in calls if not self._folds(node))
        results = [self._argument(result) for result in graph_nodes[-1].args[0]]
        inputs = {
            self._input_names[node.name]: _type_of(node.meta["val"])
            for node in graph_nodes
            if node.name in self._input_names
        }
        outputs = self._exported.call_spec.out_spec.unflatten(results)
        values = (node.meta.get("val") for node in calls)
        is_data_dependent = any(
            free_unbacked_symbols(value) for value in values if isinstance(value, torch.Tensor)
        )
        return Program(inputs, nodes, outputs, is_data_dependent).only(*outputs)

    def _folds(self, node: torch.fx.Node) -> bool:
        """Works the node out now if it reads only constants, and tells whether it did."""
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or any(x.name not in self._constants for x in node.all_input_nodes):
            return False
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: self._constants[x.name])
        value = node.target(*args, **kwargs)
        if isinstance(value, torch.Tensor) and node.target is not operator.getitem:
            read = (self._constants[x.name] for x in node.all_input_nodes)
            size_read = sum(x.numel() for x in read if isinstance(x, torch.Tensor))
            if value.numel() > max(size_read, _SMALL_CONSTANT):
                return False
        self._constants[node.name] = value
        return True

    def _node(self, node: torch.fx.Node) -> Node:
        op = _op_name(node.target)
        args, kwargs = list(node.args), dict(node.kwargs)
        if schema := getattr(node.target, "_schema", None):
            given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
            args, kwargs = [], {}
            for argument in schema.arguments:
                if argument.name not in _STORAGE_ARGUMENTS:
                    value = given.get(argument.name, argument.default_value)
                    if argument.kwarg_only:
                        kwargs[argument.name] = value
                    else:
                        args.append(value)
        op, args, kwargs = self._with_kernel_first(op, args, kwargs)
        result = node.meta.get("val")
        result_type = None if isinstance(result, list | tuple | None) else _type_of(result)
        keywords = {name: self._argument(value) for name, value in kwargs.items()}
        return Node(f"node.{node.name}", op, tuple(self._argument(args)), keywords, result_type)

    def _with_kernel_first(
        self, op: str, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[str, list[Any], dict[str, Any]]:
        """Turns a product with a weight into `linear`, whose layout TensorFlow is fastest at."""

        def kernel(argument: torch.fx.Node, rank: int) -> torch.Tensor | None:
            weight = self._constants.get(argument.name)
            return weight.mT if weight is not None and weight.ndim == rank else None

        if op in ("mm", "matmul") and (weight := kernel(args[1], 2)) is not None:
            return "linear", [args[0], weight, None], {}
        is_plain_sum = op == "addmm" and set(kwargs.values()) == {1}
        if is_plain_sum and (weight := kernel(args[2], 2)) is not None:
            return "linear", [args[1], weight, args[0]], {}
        if op == "transformers.grouped_mm_fallback" and (weight := kernel(args[1], 3)) is not None:
            return "grouped_linear", [args[0], weight, args[2]], {}
        return op, args, kwargs

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.Tensor):
            return Ref(self._weights.name_of(value))
        if not isinstance(value, torch.fx.Node):
            return value if isinstance(value, int | float | str | None) else str(value)
        if value.name in self._constants:
            return self._argument(self._constants[value.name])
        return Ref(self._input_names.get(value.name, f"node.{value.name}"))
