"""A signature's padded reply as columns of lists."""

import numpy as np
import pyarrow as pa

from tfexport.format.signatures import Tensors

_TOKENS = ("token_ids", "start", "end", "label_id", "probability", "window", "logprobs")
# For each output that is padded, the input or output that gives the size of each further axis.
_AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys((*_TOKENS, "pieces"), ("length",)),
    **dict.fromkeys(("token_embeddings", "neighbour_ids", "similarity"), ("length", None)),
    **dict.fromkeys(("top_ids", "top_logprobs"), ("length", "k")),
    **{f"{s}_{x}": (f"{s}_length",) for s in ("student", "teacher") for x in ("ids", "group")},
    "group_end": ("group_count",),
}
_MASKS = dict.fromkeys(("top_ids", "pieces", "probabilities"), ("mask_count", None))
# JSON cannot tell the type of a list with no values.
_FLOATS = (
    "probability",
    "probabilities",
    "logprobs",
    "top_logprobs",
    "token_embeddings",
    "similarity",
)


def columns_of(signature: str, request: Tensors, reply: Tensors) -> dict[str, pa.Array]:
    sizes, columns = request | reply, {}
    axes = {"fill_mask": _MASKS, "predict": {}}.get(signature, _AXES)
    failed = reply["error"] != b""
    for name in sorted(reply, key=lambda name: (name == "error", name)):
        values, own = reply[name], axes.get(name, ())
        if not (own and own[0] in sizes):
            own = (None,) * (values.ndim - 1)
        elif not values.size:
            kind = object if name == "pieces" else np.float32 if name in _FLOATS else np.int32
            values = np.zeros((len(values), *[0] * len(own)), kind)
        counts = [None if x is None else np.where(failed, 0, sizes[x]) for x in own]
        columns[name] = _nested(values, counts, name.endswith("_bytes"))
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
