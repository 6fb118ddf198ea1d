"""Checks a caller's values before NumPy can silently round or wrap them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np

from tfexport.errors import InputError
from tfexport.format.options import INT32_MAX
from tfexport.format.signature_record import Input, Signature
from tfexport.format.signatures import record_of


def _is_whole(most: int, value: Any) -> bool:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    return is_whole and -most - 1 <= value <= most


_is_int32 = partial(_is_whole, INT32_MAX)


_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "string": (lambda value: isinstance(value, str | bytes), "a string"),
    "int32": (_is_int32, "a whole number that fits 32 bits"),
    "int64": (partial(_is_whole, 2**63 - 1), "a whole number that fits 64 bits"),
    "bool": (lambda value: isinstance(value, bool | np.bool_), "true or false"),
    **dict.fromkeys(("float32", "float64"), (lambda value: isinstance(value, Real), "a number")),
}


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def listed(rows: Any, what: str) -> list[Any]:
    if not _is_list(rows):
        raise InputError(f"Give a list of {what}, not {type(rows).__name__}. For one, write [it].")
    return list(rows)


def texts(rows: Any) -> list[Any]:
    checked = listed(rows, "texts")
    for index, row in enumerate(checked):
        if not isinstance(row, str | bytes):
            raise InputError(f"Row {index} is {type(row).__name__}. Give a string.")
    return checked


def id_lists(rows: Any) -> list[list[int]]:
    checked = [listed(row, "ids for each row") for row in listed(rows, "lists of ids")]
    for index, row in enumerate(checked):
        if not all(map(_is_int32, row)):
            raise InputError(f"Row {index} has an id that is not {_KINDS['int32'][1]}.")
    return checked


def first_input(record: Signature, rows: Any) -> tuple[list[Any], list[int]]:
    """Returns checked texts, lists of ids or pairs of such lists, and the size of each row."""
    if "student_ids" not in record.inputs:
        checked = texts(rows) if "text" in record.inputs else id_lists(rows)
        return checked, [len(row) for row in checked]
    pairs = [id_lists(pair) for pair in listed(rows, "pairs of lists of ids")]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError("Give each row as a pair: the student's ids and the teacher's.")
    return pairs, [max(map(len, pair)) for pair in pairs]


def per_row(
    signature: str | Signature, options: Mapping[str, Any], rows: int
) -> dict[str, list[Any]]:
    """Returns one value a row for each option."""
    record, columns = record_of(signature), {}
    # The first input, and the lengths of ids, come from the rows.
    takes = [
        name for name in record.inputs if name != "text" and not name.endswith(("_ids", "length"))
    ]
    if lacking := [x for x in takes if x not in options and x not in record.options]:
        raise InputError(f"{record.name} needs the input {lacking[0]}. Give one for each row.")
    for name, value in options.items():
        if name not in takes:
            known = [*takes, "stop_strings"] if "stop" in takes else takes
            fix = f"The options are {', '.join(known)}." if known else "Leave it out."
            raise InputError(f"{record.name} has no option {name}. {fix}")
        columns[name] = values = list(value) if _is_list(value) else [value] * rows
        fits, kind = _KINDS[record.inputs[name].dtype]
        each = values if record.inputs[name].rank == 1 else chain.from_iterable(values)
        if len(values) != rows or not all(map(fits, each)):
            raise InputError(f"{name} must be {kind}, or a list with one for each of {rows} rows.")
    return columns


def stop_lists(stop: Any, stop_strings: Any, rows: int) -> list[list[Any]]:
    """All the stop strings of each row."""
    given = list(stop_strings) if _is_list(stop_strings) else [stop_strings]
    lists = given if any(map(_is_list, given)) else [given] * rows
    if len(lists) != rows or not all(map(_is_list, lists)):
        raise InputError(f"stop_strings must be a list, or one list for each of {rows} rows.")
    own = per_row("generate", {"stop": stop}, rows)["stop"]
    return [[x for x in (one, *more) if x != ""] for one, more in zip(own, lists, strict=True)]


def model_inputs(specs: Mapping[str, Input], given: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """The inputs of `predict` besides its text."""
    if set(given) != (names := specs.keys() - {"text"}):
        wanted = f"takes {', '.join(sorted(names))}" if names else "takes no input"
        raise InputError(
            f"Besides its texts, this model {wanted}. It was given {', '.join(given) or 'none'}."
        )
    return {name: _column(name, specs[name], values, rows) for name, values in given.items()}


def _column(name: str, spec: Input, given: Any, rows: int) -> np.ndarray:
    values = np.array(list(given) if _is_list(given) else [given] * rows, object)
    # Keras users write a single feature as a column.
    if values.shape == (rows, 1) and not spec.shape:
        values = values[:, 0]
    fits, kind = _KINDS[spec.dtype]
    if rows and (values.shape != (rows, *spec.shape) or not all(map(fits, values.flat))):
        each = f"an array of the shape {list(spec.shape)}, each value " if spec.shape else ""
        raise InputError(f"{name} must have, for each of {rows} rows, {each}{kind}.")
    return values
