"""Checks a caller's values before NumPy can silently round or wrap them."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from tfexport.contract.signatures import INPUTS
from tfexport.errors import InputError
from tfexport.options import INT32_MAX


def _is_int32(value: Any) -> bool:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    return is_whole and -INT32_MAX - 1 <= value <= INT32_MAX


_KINDS = {
    "string": (lambda value: isinstance(value, str | bytes), "a string"),
    "int32": (_is_int32, "a whole number that fits 32 bits"),
    "float32": (lambda value: isinstance(value, Real), "a number"),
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


def per_row(signature: str, options: Mapping[str, Any], rows: int) -> dict[str, list[Any]]:
    """One value a row for each option."""
    columns = {}
    for name, value in options.items():
        if name not in INPUTS[signature]:
            known = ", ".join(list(INPUTS["generate"])[1:])
            raise InputError(f"{signature} has no option {name}. The options are {known}.")
        columns[name] = values = list(value) if _is_list(value) else [value] * rows
        fits, kind = _KINDS[INPUTS[signature][name].dtype]
        if len(values) != rows or not all(map(fits, values)):
            raise InputError(f"{name} must be {kind}, or a list with one for each of {rows} rows.")
    return columns
