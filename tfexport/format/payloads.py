"""These build a request's tensors from Python's values, and take a reply's apart."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfexport.format.limits import BATCH_ROWS
from tfexport.format.signature_record import Input, Signature
from tfexport.format.signatures import SIGNATURES

Tensors = dict[str, np.ndarray]
# The most rows times the size of the largest row that our own callers send at once.
BATCH_BYTES = 2**20


def strings(values: Any) -> np.ndarray:
    """Returns texts as an object array of bytes, `[rows]`.

    NumPy's own string types would drop trailing NULs.
    """
    encoded = [v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in values]
    return np.array(encoded, object)


def batches(
    sizes: Sequence[int], rows: int = BATCH_ROWS, area: int = BATCH_BYTES
) -> Iterator[slice]:
    """Yields slices of at most `rows` rows, whose count times largest size is within `area`.

    A row that is larger than `area` gets a slice of its own.
    """
    start, widest = 0, 0
    for index, size in enumerate(sizes):
        widest = max(widest, size)
        if index > start and (index - start == rows or widest * (index - start + 1) > area):
            yield slice(start, index)
            start, widest = index, size
    if sizes:
        yield slice(start, len(sizes))


def padded(rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns lists of ids padded with 0, `[rows, tokens]`, and their lengths, `[rows]`.

    There is at least one column, or JSON would lose the axis.
    """
    length = np.array([len(row) for row in rows], np.int32)
    ids = np.zeros((len(length), length.max(initial=1)), np.int32)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return ids, length


def trimmed(values: np.ndarray, length: np.ndarray) -> list[list[Any]]:
    """Returns `values`, `[rows, tokens, ...]`, as lists that are cut to `length`, `[rows]`."""
    return [row[:size].tolist() for row, size in zip(values, length, strict=True)]


def tensors_of(inputs: Mapping[str, Input], columns: Mapping[str, Any]) -> Tensors:
    """Returns a tensor, `[rows, ...]`, for each column of one value a row."""
    return {name: _tensor(inputs[name], rows) for name, rows in columns.items()}


def _tensor(spec: Input, rows: Any) -> np.ndarray:
    """Returns one input, `[rows, ...]`. Lists of strings are padded with empty strings."""
    if spec.dtype != "string":
        return np.array(rows, spec.dtype)
    if spec.rank == 1 or spec.shape:
        return strings(rows)
    lists = [[row] if isinstance(row, str | bytes) else row for row in rows]
    table = np.full((len(lists), max([1, *map(len, lists)])), b"", object)
    for target, row in zip(table, lists, strict=True):
        target[: len(row)] = strings(row)
    return table


def record_of(signature: str | Signature) -> Signature:
    """Returns the record of a signature that is given by name or as a record."""
    return SIGNATURES[signature] if isinstance(signature, str) else signature


def request(signature: str | Signature, rows: Any, **options: Any) -> Tensors:
    """Returns a signature's inputs for texts, lists of ids or pairs of such lists.

    Texts and lengths are `[rows]`, and ids are `[rows, tokens]`. Each option is one value, or one a
    row, and becomes `[rows]`, or `[rows, stops]` for several stop strings.
    """
    inputs = record_of(signature).inputs
    if "text" in inputs:
        tensors = {"text": strings(rows)}
    elif "student_ids" in inputs:
        student = padded([pair[0] for pair in rows])
        teacher = padded([pair[1] for pair in rows])
        tensors = dict(zip(inputs, (*student, *teacher), strict=True))
    else:
        tensors = dict(zip(("token_ids", "length"), padded(rows), strict=True))
    for name in inputs.keys() - tensors.keys():
        value = options[name] if name in options else inputs[name].default
        values = value if isinstance(value, list | tuple | np.ndarray) else [value] * len(rows)
        tensors |= tensors_of(inputs, {name: values})
    return tensors
