"""A signature's padded reply as columns of lists."""

import numpy as np
import pyarrow as pa

from tfexport.format.signature_record import Signature
from tfexport.format.signatures import Tensors


def columns_of(record: Signature, request: Tensors, reply: Tensors) -> dict[str, pa.Array]:
    """Returns each output `[rows, …]` as a column of nested lists, with `error` last."""
    tensors, failed, columns = request | reply, reply["error"] != b"", {}
    for name in sorted(reply, key=lambda name: (name == "error", name)):
        values, output = reply[name], record.outputs.get(name)
        lengths: tuple[str | None, ...] = (None,) * (values.ndim - 1)
        if output and any(output.lengths):
            lengths = output.lengths
            # JSON cannot tell the type or the axes of a list with no values.
            if not values.size:
                dtype = object if output.dtype == "string" else output.dtype
                values = np.zeros((len(values), *[0] * len(lengths)), dtype)
        counts = [None if x is None else np.where(failed, 0, tensors[x]) for x in lengths]
        columns[name] = _nested(values, counts, is_bytes=bool(output and output.dtype == "bytes"))
    return columns


def _nested(values: np.ndarray, counts: list[np.ndarray | None], is_bytes: bool) -> pa.Array:
    """`counts` has, for each axis past the first, each row's size or None for all of it."""
    if not counts:
        if values.dtype != object:
            return pa.array(values)
        data = pa.array(values, pa.binary())
        return data if is_bytes else data.cast(pa.string())
    width = values.shape[1]
    own = np.full(len(values), width) if counts[0] is None else counts[0]
    later = [None if count is None else np.repeat(count, own) for count in counts[1:]]
    inner = _nested(values[np.arange(width) < own[:, None]], later, is_bytes)
    return pa.ListArray.from_arrays(np.concatenate([[0], own.cumsum()]).astype(np.int32), inner)
