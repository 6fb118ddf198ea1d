"""These measure how far apart two exports' outputs for one row are."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfexport.errors import RowError
from tfexport.format.signature_record import Comparison, Distance
from tfexport.sources.references.parity import excerpt

# This holds one row's outputs by name, as `Client.call` returns them.
Row = dict[str, Any]

# A gap shows at most this many ids, or this many values of an embedding.
_SHOWN_IDS = 12
_SHOWN_DIMENSIONS = 4
# A changed label must count as a difference, however low its probability is.
_MIN_LABEL_GAP = 1e-9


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


def severity(gap: Gap) -> float:
    """Returns the gap's size, with NaN as infinity so that it ranks worst."""
    return math.inf if math.isnan(gap.size) else gap.size


def _equal(a: Row, b: Row, names: list[str]) -> Gap:
    """Shows the first output that differs."""
    name = next((name for name in names if a[name] != b.get(name)), names[0])
    return Gap(float(a[name] != b.get(name)), excerpt(a[name]), excerpt(b.get(name)))


def _ids(a: Row, b: Row, names: list[str]) -> Gap:
    """Measures the share of the ids from the first difference on, and shows them from there."""
    ids_a, ids_b = a[names[0]], b[names[0]]
    pairs = enumerate(zip(ids_a, ids_b, strict=False))
    shared = next((index for index, (x, y) in pairs if x != y), min(len(ids_a), len(ids_b)))
    size = 0 if ids_a == ids_b else 1 - shared / max(len(ids_a), len(ids_b))
    return Gap(size, ids_a[shared:][:_SHOWN_IDS], ids_b[shared:][:_SHOWN_IDS])


def _values(a: Row, b: Row, names: list[str]) -> Gap:
    """Measures the largest absolute difference in any of the outputs."""
    gaps = {name: _largest_difference(a[name], b.get(name)) for name in names}
    name, gap = max(gaps.items(), key=lambda item: severity(item[1]))
    return gap if len(names) == 1 else Gap(gap.size, f"{name}: {gap.a}", f"{name}: {gap.b}")


def _probabilities(a: Row, b: Row, _: list[str]) -> Gap:
    """Measures the probabilities, or for a regression the logits."""
    return _largest_difference(*(row.get("probabilities", row["logits"]) for row in (a, b)))


def _cosine(a: Row, b: Row, names: list[str]) -> Gap:
    """Measures the largest cosine distance in any of the outputs."""
    return max((_cosine_distance(a[name], b.get(name, [])) for name in names), key=severity)


def _label(a: Row, b: Row, _: list[str]) -> Gap:
    """Measures a changed label by the lower of its two probabilities: surer sides are worse."""
    if "probabilities" not in a or "probabilities" not in b:
        return _equal(a, b, ["label"])
    probability_a, probability_b = (row["probabilities"][row["label_id"]] for row in (a, b))
    size = 0 if a["label"] == b["label"] else max(min(probability_a, probability_b), _MIN_LABEL_GAP)
    return Gap(size, f"{a['label']} ({probability_a:.3f})", f"{b['label']} ({probability_b:.3f})")


def _logprobs(a: Row, b: Row, _: list[str]) -> Gap | None:
    """Measures the log-probabilities of the tokens that both sides scored, if their ids agree."""
    start = max(a["scored_from"], b["scored_from"])
    if a.get("token_ids") != b.get("token_ids") or not a["logprobs"][start:]:
        return None
    return _largest_difference(a["logprobs"][start:], b["logprobs"][start:])


def _completion(a: Row, b: Row, _: list[str]) -> Gap:
    """Measures the generated ids. If only another output differs, the gap is 1."""
    size = _ids(a, b, ["token_ids"]).size or float(a != b)
    return Gap(size, excerpt(a["completion"]), excerpt(b["completion"]))


def _states(a: Row, b: Row, _: list[str]) -> Gap | None:
    """Measures the largest cosine distance between a token's hidden states, if the ids agree."""
    if a["token_ids"] != b["token_ids"]:
        return None
    return max(map(_cosine_distance, a["token_embeddings"], b["token_embeddings"]), key=severity)


def _masks(a: Row, b: Row, _: list[str]) -> Gap:
    """Measures whether the likeliest piece differs at any mask."""
    best_a = [pieces[0] for pieces in a["pieces"]]
    best_b = [pieces[0] for pieces in b["pieces"]]
    return Gap(float(best_a != best_b), excerpt(best_a), excerpt(best_b))


def _sparse(a: Row, b: Row, _: list[str]) -> Gap:
    """Compares two sparse vectors by their cosine, over the indices that either has."""
    entries = [dict(zip(row["indices"], row["values"], strict=True)) for row in (a, b)]
    indices = sorted(entries[0].keys() | entries[1].keys())
    return _cosine_distance(*([vector.get(x, 0.0) for x in indices] for vector in entries))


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
    "sparse": _sparse,
}


def _cosine_distance(a: Sequence[float], b: Sequence[float]) -> Gap:
    if len(a) != len(b):
        return Gap(math.inf, f"{len(a)} values", f"{len(b)} values")
    distance = 0 if a == b else 1 - np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
    shown_a, shown_b = (np.round(x[:_SHOWN_DIMENSIONS], 4).tolist() for x in (a, b))
    return Gap(max(float(distance), 0), shown_a, shown_b)


def _largest_difference(a: Any, b: Any) -> Gap:
    """Shows the two values at the place where they differ most."""
    array_a, array_b = np.asarray(a), np.asarray(b)
    if array_a.shape != array_b.shape:
        return Gap(math.inf, f"shape {list(array_a.shape)}", f"shape {list(array_b.shape)}")
    if not array_a.size:
        return Gap(0, [], [])
    # These are NumPy's kinds for booleans, integers and floats.
    are_numbers = {array_a.dtype.kind, array_b.dtype.kind} <= {"b", "i", "f"}
    differences = np.abs(array_a.astype(float) - array_b) if are_numbers else math.inf
    gaps = np.where(array_a == array_b, 0, differences)
    index = int(np.argmax(gaps))
    value_a, value_b = array_a.ravel().tolist()[index], array_b.ravel().tolist()[index]
    return Gap(float(gaps.flat[index]), value_a, value_b)
