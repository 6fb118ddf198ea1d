"""Reads and writes TF-Serving's two JSON formats: rows (`instances`) and columns (`inputs`)."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfexport.client.runtime.protos import DTYPES
from tfexport.errors import ServerError
from tfexport.format.payloads import Tensors

# Each kind of NumPy type takes these JSON values. `1.0` is no integer and `1` no boolean.
_ACCEPTED_TYPES = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float)}
_MAX_RANK = 32
# An array with more values than this is turned into JSON one slice at a time.
_MAX_VALUES_AT_ONCE = 2**16
_SURROGATE = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)
# This matches each escape of a JSON string. Its group is set for a surrogate that has no partner.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f])|.)", re.IGNORECASE)


def invalid(message: str) -> ServerError:
    return ServerError("INVALID_ARGUMENT", message)


def parse_body(body: bytes) -> dict[str, Any]:
    """Returns the JSON object of a predict request, or raises if it is malformed."""
    # Python's parser would let lone surrogates through, and they would then pass for raw bytes.
    if _SURROGATE.search(body) and any(escape[1] for escape in _ESCAPE.finditer(body)):
        raise invalid("JSON Parse error: a string holds half of a surrogate pair.")
    try:
        # Bytes that are not UTF-8 reach the model as they are, as in TF-Serving.
        request = json.loads(body.decode(errors="surrogateescape"))
    except (ValueError, RecursionError) as error:
        raise invalid(f"JSON Parse error: {error}") from error
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise invalid("The body must be an object with one of 'instances' and 'inputs'.")
    if not isinstance(request.get("signature_name", ""), str):
        raise invalid("'signature_name' must be a string.")
    return request


def read_inputs(request: dict[str, Any], inputs: Mapping[str, Any]) -> Tensors:
    """Returns an array for each alias in `inputs`, which maps aliases to their `TensorInfo`.

    An array has the shape of its nested lists. `instances` adds a first axis, giving `[rows, ...]`.
    """
    if "instances" in request:
        rows = request["instances"]
        if not isinstance(rows, list) or not rows:
            raise invalid("'instances' must be a list with at least one row.")
        rows = [_by_alias(row, inputs) for row in rows]
        if any(row.keys() != set(inputs) for row in rows):
            raise invalid(f"The keys of each row must be equal to: {', '.join(sorted(inputs))}")
        columns = {alias: [row[alias] for row in rows] for alias in inputs}
    else:
        columns = _by_alias(request["inputs"], inputs)
        if missing := sorted(set(inputs) - columns.keys()):
            raise invalid(f"Missing named input: {missing[0]} in 'inputs' object.")
    return {alias: _to_array(alias, columns[alias], info.dtype) for alias, info in inputs.items()}


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"] and isinstance(value["b64"], str)


def _by_alias(value: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `value` as a dict of inputs. A signature's only input may come without its name."""
    if isinstance(value, dict) and not _is_base64(value):
        return value
    if len(inputs) != 1:
        raise invalid(f"Name the inputs: {', '.join(sorted(inputs))}")
    return dict.fromkeys(inputs, value)


def _to_array(alias: str, value: Any, dtype: int) -> np.ndarray:
    """Returns nested lists as an array of their shape. `dtype` is TensorFlow's `DataType`."""
    if dtype not in DTYPES:
        raise ServerError("UNIMPLEMENTED", f"The type of {alias} cannot be sent as JSON.")
    shape: list[int] = []
    values = [value]
    while values and isinstance(values[0], list):
        size = len(values[0])
        shape.append(size)
        is_ragged = any(not isinstance(inner, list) or len(inner) != size for inner in values)
        if len(shape) > _MAX_RANK or is_ragged:
            raise invalid(f"The lists in {alias} must all have the same size at each level.")
        values = [item for inner in values for item in inner]

    numpy_type = np.dtype(DTYPES[dtype][0])
    try:
        if numpy_type.kind == "O":
            values = [_to_bytes(item) for item in values]
        elif not set(map(type, values)) <= set(_ACCEPTED_TYPES[numpy_type.kind]):
            raise ValueError
        with np.errstate(over="ignore"):
            array = np.array(values, numpy_type)
        if numpy_type.kind in "iu" and array.tolist() != values:
            raise ValueError
    except (ValueError, OverflowError) as error:
        expected = "string or base64" if numpy_type.kind == "O" else numpy_type.name
        raise invalid(f"A value in {alias} is not of expected type: {expected}") from error
    return array.reshape(shape)


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if not _is_base64(value):
        raise ValueError
    padding = "=" * (-len(value["b64"]) % 4)
    return base64.b64decode(value["b64"] + padding, validate=True)


def write_outputs(outputs: Tensors, as_rows: bool) -> bytes:
    """Returns the JSON of a reply. With `as_rows`, every output must be `[rows, ...]`."""
    if not as_rows:
        return b'{"outputs":%s}' % _dump_tensors(outputs)
    first_axes = {array.shape[:1] for array in outputs.values()}
    if len(first_axes) != 1 or () in first_axes:
        raise invalid("The outputs do not share a first dimension. Use the 'inputs' format.")
    (num_rows,) = first_axes.pop()
    rows = (
        _dump_tensors({alias: array[row, ...] for alias, array in outputs.items()})
        for row in range(num_rows)
    )
    return b'{"predictions":[%s]}' % b",".join(rows)


def _dump_tensors(tensors: Tensors) -> bytes:
    """Returns arrays of any shape as a JSON object. A lone array loses its name."""
    if len(tensors) == 1:
        ((alias, array),) = tensors.items()
        return _dump_array(alias, array)
    fields = (
        b"%s:%s" % (_dump_json(alias), _dump_array(alias, array))
        for alias, array in tensors.items()
    )
    return b"{%s}" % b",".join(fields)


def _dump_array(alias: str, array: np.ndarray) -> bytes:
    """Returns an array of any shape as JSON.

    A large one goes in slices, since Python's own values take ten times the memory of their text.
    """
    if array.size > _MAX_VALUES_AT_ONCE and array.ndim > 1:
        return b"[%s]" % b",".join(_dump_array(alias, part) for part in array)
    return _dump_json(_to_json(alias, array))


def _dump_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _to_json(alias: str, array: np.ndarray) -> Any:
    """Returns an array of any shape as nested lists of values that JSON can hold."""
    if array.dtype == object:
        values = [_from_bytes(item, alias.endswith("_bytes")) for item in array.flat]
    elif array.dtype == np.float32:
        # Zeros skip the slow formatting, since many replies are mostly padding.
        values = [_from_float(item) if item else float(item) for item in array.flat]
    else:
        return array.tolist()
    return np.array(values, object).reshape(array.shape).tolist()


def _from_bytes(value: bytes, is_binary: bool) -> Any:
    # TF-Serving would put invalid UTF-8 into the reply, which is then not JSON.
    if not is_binary and (text := value.decode(errors="replace")).encode() == value:
        return text
    return {"b64": base64.b64encode(value).decode()}


def _from_float(value: np.float32) -> float:
    """Returns `value` with 6 digits if they give the same float32 back, and otherwise with 9."""
    short = float(f"{value:.6g}")
    return short if np.float32(short) == value else float(f"{value:.9g}")
