"""Finds the sizes at which a captured graph may stop being the model's.

Where Python code branches on a size, `torch.export` records the branch that its sample took, and a
guard that says so. TensorFlow ignores guards. Most are harmless, such as `tokens != 1`, and only a
comparison with PyTorch on both sides can tell.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from tfexport.models.pytorch.program import GROUP_TOKENS

# It takes `rows`, `tokens`, `past` and `source`, and tells for each guard whether it holds.
Guards = Callable[[int, int, int, int], tuple[bool, ...]]
_SIZES = ("rows", "tokens", "past", "source")
# The window ends where a guard would need a check of a longer row, or more kinds of check.
_LONGEST_CHECKED = 8200
_MAX_REGIONS = 32
# Within a region, the last batch that is checked has at most this many tokens.
_REGION_END_TOKENS = 1024


class Batch(NamedTuple):
    """This is the size of a batch whose rows all have one length."""

    length: int
    rows: int = 1


def read_guards(placeholders: Mapping[str, Any], axes: Mapping[str, tuple[Any, ...]]) -> Guards:
    """Returns the guards of a capture, from its inputs' fake tensors and the names of their axes.

    `range_constraints` leaves some guards out, so this reads the shape environment itself.
    """
    symbols = {}
    environment = None
    for name, tensor in placeholders.items():
        for size, axis in zip(tensor.shape, axes[name], strict=True):
            if isinstance(size, torch.SymInt) and axis in _SIZES:
                environment = size.node.shape_env
                # `expr` would give the symbol that has replaced this one.
                symbols[size.node._expr] = sympy.Symbol(axis, integer=True)
    if environment is None:
        return lambda *_: ()
    conditions = [guard.expr for guard in environment.guards]
    for symbol in symbols:
        conditions += [check.expr for check in environment.deferred_runtime_asserts.get(symbol, ())]
    conditions += [check.expr for check in environment.deferred_runtime_asserts.get(None, ())]
    sources = {
        PythonPrinter().doprint(condition.xreplace(symbols))
        for condition in conditions
        if condition.free_symbols <= symbols.keys()
    }
    # Substituting in SymPy would take minutes for a long window. PyTorch itself compiles guards.
    tests = "".join(f"{source}, " for source in sorted(sources))
    return eval(f"lambda {', '.join(_SIZES)}: ({tests})", dict(SYMPY_INTERP))


def batches_to_check(
    region_of: Callable[[Batch], object], shortest: int, window: int, max_rows: int
) -> tuple[list[Batch], int]:
    """Returns batches on both sides of every guard, and the window that they account for.

    `region_of` gives the values of all guards for a batch. Batches with equal values take the same
    branches, so each region is checked at its smallest batch, just before that, and near its end.
    """
    first: dict[object, Batch] = {}
    last: dict[object, Batch] = {}
    for batch in _batches(shortest, window, max_rows):
        region = region_of(batch)
        if region not in first and (len(first) == _MAX_REGIONS or batch.length > _LONGEST_CHECKED):
            window = batch.length - 1
            break
        first.setdefault(region, batch)
        if batch.length * batch.rows <= _REGION_END_TOKENS and batch.rows == first[region].rows:
            last[region] = batch
    before = (Batch(length - 1, rows) for length, rows in first.values() if length > shortest)
    # The longest rows of all are checked anyway.
    ends: Iterable[Batch] = (x for x in last.values() if x.length < GROUP_TOKENS // x.rows)
    return sorted({*first.values(), *before, *ends}), window


def _batches(shortest: int, window: int, max_rows: int) -> Iterator[Batch]:
    """Yields the sizes that can reach the model, shortest first."""
    for length in range(shortest, window + 1):
        for rows in range(1, min(max(GROUP_TOKENS // length, 1), max_rows) + 1):
            yield Batch(length, rows)
