"""TF-Serving's two JSON formats: rows (`instances`) and columns (`inputs`)."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfexport.client.runtime.protos import DTYPES
from tfexport.errors import ServerError
from tfexport.format.signatures import Tensors

# The JSON values that each kind of NumPy type takes. `1.0` is no integer and `1` no boolean.
_ACCEPTS = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float)}
_MAX_RANK = 32
_PIECE = 2**16
_SURROGATE = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f])|.)", re.IGNORECASE)


def invalid(message: str) -> ServerError:
    return ServerError("INVALID_ARGUMENT", message)


def parse_body(body: bytes) -> dict[str, Any]:
    # Python's parser would let these through, and they would then pass for raw bytes.
    if _SURROGATE.search(body) and any(found[1] for found in _ESCAPE.finditer(body)):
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
    """`inputs` maps each alias to its `TensorInfo`."""
    if "instances" in request:
        rows = request["instances"]
        if not isinstance(rows, list) or not rows:
            raise invalid("'instances' must be a list with at least one row.")
        rows = [_named(row, inputs) for row in rows]
        if any(row.keys() != set(inputs) for row in rows):
            raise invalid(f"The keys of each row must be equal to: {', '.join(sorted(inputs))}")
        columns = {alias: [row[alias] for row in rows] for alias in inputs}
    else:
        columns = _named(request["inputs"], inputs)
        if missing := sorted(set(inputs) - columns.keys()):
            raise invalid(f"Missing named input: {missing[0]} in 'inputs' object.")
    return {alias: _to_array(alias, columns[alias], info.dtype) for alias, info in inputs.items()}


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"] and isinstance(value["b64"], str)


def _named(value: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(value, dict) and not _is_base64(value):
        return value
    if len(inputs) != 1:
        raise invalid(f"Name the inputs: {', '.join(sorted(inputs))}")
    return dict.fromkeys(inputs, value)


def _to_array(alias: str, value: Any, dtype: int) -> np.ndarray:
    if dtype not in DTYPES:
        raise ServerError("UNIMPLEMENTED", f"The type of {alias} cannot be sent as JSON.")
    shape: list[int] = []
    values = [value]
    while values and isinstance(values[0], list):
        shape.append(size := len(values[0]))
        if len(shape) > _MAX_RANK or any(not isinstance(v, list) or len(v) != size for v in values):
            raise invalid(f"The lists in {alias} must all have the same size at each level.")
        values = [item for inner in values for item in inner]

    numpy_type = np.dtype(DTYPES[dtype][0])
    try:
        if numpy_type.kind == "O":
            values = [_to_bytes(item) for item in values]
        elif not set(map(type, values)) <= set(_ACCEPTS[numpy_type.kind]):
            raise ValueError
        with np.errstate(over="ignore"):
            array = np.array(values, numpy_type)
        if numpy_type.kind in "iu" and array.tolist() != values:
            raise ValueError
    except (ValueError, OverflowError) as error:
        wanted = "string or base64" if numpy_type.kind == "O" else numpy_type.name
        raise invalid(f"A value in {alias} is not of expected type: {wanted}") from error
    return array.reshape(shape)


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if not _is_base64(value):
        raise ValueError
    return base64.b64decode(value["b64"] + "=" * (-len(value["b64"]) % 4), validate=True)


def write_outputs(outputs: Tensors, as_rows: bool) -> bytes:
    def named(tensors: Tensors) -> bytes:
        # A lone output loses its name.
        if len(tensors) == 1:
            return _dump(*next(iter(tensors.items())))
        fields = (b"%s:%s" % (_dumps(k), _dump(k, array)) for k, array in tensors.items())
        return b"{%s}" % b",".join(fields)

    if not as_rows:
        return b'{"outputs":%s}' % named(outputs)
    sizes = {array.shape[:1] for array in outputs.values()}
    if len(sizes) != 1 or () in sizes:
        raise invalid("The outputs do not share a first dimension. Use the 'inputs' format.")
    rows = ({k: array[row, ...] for k, array in outputs.items()} for row in range(*sizes.pop()))
    return b'{"predictions":[%s]}' % b",".join(map(named, rows))


def _dump(alias: str, array: np.ndarray) -> bytes:
    """In pieces, since Python's own values take ten times the memory of their text."""
    if array.size > _PIECE and array.ndim > 1:
        return b"[%s]" % b",".join(_dump(alias, part) for part in array)
    return _dumps(_to_json(alias, array))


def _dumps(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _to_json(alias: str, array: np.ndarray) -> Any:
    if array.dtype == object:
        values = [_from_bytes(item, alias.endswith("_bytes")) for item in array.flat]
    elif array.dtype == np.float32:
        # Padding is most of many a reply.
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
    short = float(f"{value:.6g}")
    return short if np.float32(short) == value else float(f"{value:.9g}")
