"""These measure how far apart two exports' outputs for one row are."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfexport.errors import RowError
from tfexport.format.signature_record import Comparison, Distance
from tfexport.sources.references.parity import excerpt

# One row's outputs by name, as `Client.call` returns them.
Row = dict[str, Any]


class Gap(NamedTuple):
    """This says how far apart a row's two answers are, and what to show of each."""

    size: float
    a: Any
    b: Any


def gap_between(comparison: Comparison, a: Row | RowError, b: Row | RowError) -> Gap | None:
    """Returns None for a row that cannot be compared, such as one that both sides refuse alike."""
    if isinstance(a, RowError) or isinstance(b, RowError):
        codes = [row.code if isinstance(row, RowError) else "an answer" for row in (a, b)]
        return None if codes[0] == codes[1] else Gap(math.inf, *codes)
    names = [name for name in comparison.outputs or a if name in a]
    return _MEASURES[comparison.distance](a, b, names)


def _equal(a: Row, b: Row, names: list[str]) -> Gap:
    """Shows the first output that differs."""
    name = next((name for name in names if a[name] != b.get(name)), names[0])
    return Gap(float(a[name] != b.get(name)), excerpt(a[name]), excerpt(b.get(name)))


def _ids(a: Row, b: Row, names: list[str]) -> Gap:
    """Measures the share of the ids from the first difference on, and shows them from there."""
    ours, theirs = a[names[0]], b[names[0]]
    pairs = enumerate(zip(ours, theirs, strict=False))
    same = next((index for index, (x, y) in pairs if x != y), min(len(ours), len(theirs)))
    size = 0 if ours == theirs else 1 - same / max(len(ours), len(theirs))
    return Gap(size, ours[same:][:12], theirs[same:][:12])


def _values(a: Row, b: Row, names: list[str]) -> Gap:
    """Measures the largest absolute difference in any of the outputs."""
    gaps = {name: _largest_difference(a[name], b.get(name)) for name in names}
    name, gap = max(gaps.items(), key=lambda item: _size(item[1]))
    return gap if len(names) == 1 else Gap(gap.size, f"{name}: {gap.a}", f"{name}: {gap.b}")


def _probabilities(a: Row, b: Row, _: list[str]) -> Gap:
    """Measures the probabilities, or for a regression the logits."""
    return _largest_difference(*(row.get("probabilities", row["logits"]) for row in (a, b)))


def _cosine(a: Row, b: Row, names: list[str]) -> Gap:
    return max((_cosine_distance(a[name], b.get(name, [])) for name in names), key=_size)


def _label(a: Row, b: Row, _: list[str]) -> Gap:
    """A changed label is worse the surer both sides are."""
    if "probabilities" not in a or "probabilities" not in b:
        return _equal(a, b, ["label"])
    chances = [row["probabilities"][row["label_id"]] for row in (a, b)]
    shown = (f"{row['label']} ({chance:.3f})" for row, chance in zip((a, b), chances, strict=True))
    return Gap(0 if a["label"] == b["label"] else max(min(chances), 1e-9), *shown)


def _logprobs(a: Row, b: Row, _: list[str]) -> Gap | None:
    start = max(a["scored_from"], b["scored_from"])
    if a.get("token_ids") != b.get("token_ids") or not a["logprobs"][start:]:
        return None
    return _largest_difference(a["logprobs"][start:], b["logprobs"][start:])


def _completion(a: Row, b: Row, _: list[str]) -> Gap:
    size = _ids(a, b, ["token_ids"]).size or float(a != b)
    return Gap(size, excerpt(a["completion"]), excerpt(b["completion"]))


def _states(a: Row, b: Row, _: list[str]) -> Gap | None:
    if a["token_ids"] != b["token_ids"]:
        return None
    return max(map(_cosine_distance, a["token_embeddings"], b["token_embeddings"]), key=_size)


def _masks(a: Row, b: Row, _: list[str]) -> Gap:
    ours, theirs = ([pieces[0] for pieces in row["pieces"]] for row in (a, b))
    return Gap(float(ours != theirs), excerpt(ours), excerpt(theirs))


_MEASURES: dict[Distance, Callable[[Row, Row, list[str]], Gap | None]] = {
    "equal": _equal,
    "ids": _ids,
    "values": _values,
    "probabilities": _probabilities,
    "cosine": _cosine,
    "label": _label,
    "logprobs": _logprobs,
    "completion": _completion,
    "states": _states,
    "masks": _masks,
}


def _cosine_distance(a: Sequence[float], b: Sequence[float]) -> Gap:
    if len(a) != len(b):
        return Gap(math.inf, f"{len(a)} values", f"{len(b)} values")
    distance = 0 if a == b else 1 - np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
    return Gap(max(float(distance), 0), *(np.round(x[:4], 4).tolist() for x in (a, b)))


def _largest_difference(a: Any, b: Any) -> Gap:
    """Shows the two values at the place where they differ most."""
    x, y = np.asarray(a), np.asarray(b)
    if x.shape != y.shape:
        return Gap(math.inf, f"shape {list(x.shape)}", f"shape {list(y.shape)}")
    if not x.size:
        return Gap(0, [], [])
    are_numbers = {x.dtype.kind, y.dtype.kind} <= set("bif")
    gaps = np.where(x == y, 0, np.abs(x.astype(float) - y) if are_numbers else math.inf)
    at = int(np.argmax(gaps))
    return Gap(float(gaps.flat[at]), x.ravel().tolist()[at], y.ravel().tolist()[at])


def _size(gap: Gap) -> float:
    return math.inf if math.isnan(gap.size) else gap.size
