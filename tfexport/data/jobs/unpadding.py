"""Turns a signature's padded reply into columns of lists."""

import numpy as np
import pyarrow as pa

from tfexport.format.payloads import Tensors
from tfexport.format.signature_record import Signature


def columns_of(record: Signature, request: Tensors, reply: Tensors) -> dict[str, pa.Array]:
    """Returns each output `[rows, …]` as a column of nested lists, with `error` last."""
    # An output's lengths may be an input or another output.
    tensors = request | reply
    failed = reply["error"] != b""
    columns = {}
    for name in sorted(reply, key=lambda name: (name == "error", name)):
        values = reply[name]
        output = record.outputs.get(name)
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
    """Returns `values`, `[rows, …]`, as nested lists without their padding.

    `counts` has, for each axis past the first, each row's size, `[rows]`, or None for all of it.
    """
    if not counts:
        if values.dtype != object:
            return pa.array(values)
        data = pa.array(values, pa.binary())
        return data if is_bytes else data.cast(pa.string())
    width = values.shape[1]
    sizes = np.full(len(values), width) if counts[0] is None else counts[0]
    # The elements that are no padding become the rows of the next level.
    elements = values[np.arange(width) < sizes[:, None]]
    inner_counts = [None if count is None else np.repeat(count, sizes) for count in counts[1:]]
    offsets = np.concatenate([[0], sizes.cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, _nested(elements, inner_counts, is_bytes))
