"""Checks a caller's values before NumPy can silently round or wrap them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np

from tfexport.errors import InputError
from tfexport.format.options import INT32_MAX
from tfexport.format.payloads import record_of
from tfexport.format.signature_record import Input, Signature


def _is_integer(max_value: int, value: Any) -> bool:
    """Tells whether `value` fits the signed integer type whose largest value is `max_value`."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    return is_integer and -max_value - 1 <= value <= max_value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real)


_is_int32 = partial(_is_integer, INT32_MAX)


# For each dtype, the test of one value, and the words for a valid value in an error.
_DTYPE_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "string": (lambda value: isinstance(value, str | bytes), "a string"),
    "int32": (_is_int32, "a whole number that fits 32 bits"),
    "int64": (partial(_is_integer, 2**63 - 1), "a whole number that fits 64 bits"),
    "bool": (lambda value: isinstance(value, bool | np.bool_), "true or false"),
    "float32": (_is_number, "a number"),
    "float64": (_is_number, "a number"),
}


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def listed(rows: Any, what: str) -> list[Any]:
    """Returns `rows` as a list, and refuses a single value. `what` names the rows in the error."""
    if not _is_list(rows):
        raise InputError(f"Give a list of {what}, not {type(rows).__name__}. For one, write [it].")
    return list(rows)


def texts(rows: Any) -> list[Any]:
    """Returns `rows` as a list, and checks that each is a `str` or `bytes`."""
    checked = listed(rows, "texts")
    for index, row in enumerate(checked):
        if not isinstance(row, str | bytes):
            raise InputError(f"Row {index} is {type(row).__name__}. Give a string.")
    return checked


def id_lists(rows: Any) -> list[list[int]]:
    """Returns `rows` as lists of ids, and checks that each id fits an int32."""
    checked = [listed(row, "ids for each row") for row in listed(rows, "lists of ids")]
    for index, row in enumerate(checked):
        if not all(map(_is_int32, row)):
            raise InputError(f"Row {index} has an id that is not {_DTYPE_CHECKS['int32'][1]}.")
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
    record = record_of(signature)
    columns = {}
    # The first input, and the lengths of ids, come from the rows.
    option_names = [
        name for name in record.inputs if name != "text" and not name.endswith(("_ids", "length"))
    ]
    for name in option_names:
        if name not in options and name not in record.options:
            raise InputError(f"{record.name} needs the input {name}. Give one for each row.")
    for name, value in options.items():
        if name not in option_names:
            fix = f"The options are {', '.join(option_names)}." if option_names else "Leave it out."
            raise InputError(f"{record.name} has no option {name}. {fix}")
        columns[name] = column(
            name, value, rows, record.inputs[name].dtype, record.inputs[name].rank
        )
    return columns


def column(name: str, value: Any, rows: int, dtype: str, rank: int = 1) -> list[Any]:
    """Returns one checked value a row, from one `value` for all rows or from a list of them."""
    values = list(value) if _is_list(value) else [value] * rows
    is_valid, description = _DTYPE_CHECKS[dtype]
    scalars = values if rank == 1 else chain.from_iterable(values)
    if len(values) != rows or not all(map(is_valid, scalars)):
        raise InputError(
            f"{name} must be {description}, or a list with one for each of {rows} rows."
        )
    return values


def stop_lists(stop: Any, stop_strings: Any, rows: int) -> list[list[Any]]:
    """Returns all the stop strings of each row: its `stop`, and then its `stop_strings`."""
    items = list(stop_strings) if _is_list(stop_strings) else [stop_strings]
    lists = items if any(map(_is_list, items)) else [items] * rows
    if len(lists) != rows or not all(map(_is_list, lists)):
        raise InputError(f"stop_strings must be a list, or one list for each of {rows} rows.")
    single_stops = column("stop", stop, rows, "string")
    column("stop", lists, rows, "string", rank=2)
    return [
        [text for text in (single_stop, *others) if text != ""]
        for single_stop, others in zip(single_stops, lists, strict=True)
    ]


def model_inputs(
    specs: Mapping[str, Input], inputs: Mapping[str, Any], rows: int
) -> dict[str, Any]:
    """Checks the inputs of `predict` besides its text, and returns each as `[rows, *shape]`."""
    names = specs.keys() - {"text"}
    if set(inputs) != names:
        wanted = f"takes {', '.join(sorted(names))}" if names else "takes no input"
        raise InputError(
            f"Besides its texts, this model {wanted}. It was given {', '.join(inputs) or 'none'}."
        )
    return {name: _column(name, specs[name], values, rows) for name, values in inputs.items()}


def _column(name: str, spec: Input, argument: Any, rows: int) -> np.ndarray:
    """Returns one checked input as an object array, `[rows, *spec.shape]`."""
    values = np.array(list(argument) if _is_list(argument) else [argument] * rows, object)
    # Keras users write a single feature as a column.
    if values.shape == (rows, 1) and not spec.shape:
        values = values[:, 0]
    is_valid, description = _DTYPE_CHECKS[spec.dtype]
    if rows and (values.shape != (rows, *spec.shape) or not all(map(is_valid, values.flat))):
        shape_clause = (
            f"an array of the shape {list(spec.shape)}, each value " if spec.shape else ""
        )
        raise InputError(f"{name} must have, for each of {rows} rows, {shape_clause}{description}.")
    return values
