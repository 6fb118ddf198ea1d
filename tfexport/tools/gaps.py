"""How far apart two answers to one row are."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from tfexport.errors import RowError
from tfexport.sources.references.parity import excerpt


class Gap(NamedTuple):
    """How far apart one row's two answers are, and what to show of each."""

    size: float
    a: Any
    b: Any


def in_ids(a: list[int], b: list[int]) -> Gap:
    """The share of the ids from the first difference on, which is where they are shown from."""
    pairs = enumerate(zip(a, b, strict=False))
    same = next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))
    return Gap(1 - same / max(len(a), len(b)) if a != b else 0, a[same:][:12], b[same:][:12])


def in_labels(a: Any, b: Any) -> Gap:
    """A change is worse the surer both sides are."""
    if not (a.probabilities and b.probabilities):
        return in_anything(a.label, b.label)
    sure = [row.probabilities[row.label_id] for row in (a, b)]
    shown = (f"{row.label} ({chance:.3f})" for row, chance in zip((a, b), sure, strict=True))
    return Gap(0 if a.label == b.label else max(min(sure), 1e-9), *shown)


def in_probabilities(a: Any, b: Any) -> Gap:
    """A regression has only its logits."""
    return in_values(a.probabilities or a.logits, b.probabilities or b.logits)


def in_embeddings(a: Any, b: Any) -> Gap:
    names = ["embedding"] + ["sentence_embedding"] * (a.sentence_embedding is not None)
    return max((by_cosine(getattr(a, name), getattr(b, name) or []) for name in names), key=_size)


def by_cosine(a: Sequence[float], b: Sequence[float]) -> Gap:
    if len(a) != len(b):
        return Gap(math.inf, f"{len(a)} values", f"{len(b)} values")
    distance = 0 if a == b else 1 - np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
    return Gap(max(float(distance), 0), *(np.round(x[:4], 4).tolist() for x in (a, b)))


def in_logprobs(a: Any, b: Any) -> Gap | None:
    if a.token_ids != b.token_ids:
        return None
    start = max(a.scored_from, b.scored_from)
    return in_values(a.logprobs[start:], b.logprobs[start:]) if a.logprobs[start:] else None


def in_outputs(a: dict[str, Any], b: dict[str, Any]) -> Gap:
    gaps = {name: in_values(a[name], b.get(name)) for name in a}
    name, gap = max(gaps.items(), key=lambda item: _size(item[1]))
    return Gap(gap.size, f"{name}: {gap.a}", f"{name}: {gap.b}")


def in_values(a: Any, b: Any) -> Gap:
    """At the place where they differ most."""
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


def in_anything(a: Any, b: Any) -> Gap:
    """This is for answers that have no nearness, such as offsets."""
    return Gap(float(a != b), excerpt(a), excerpt(b))


def in_completions(a: Any, b: Any) -> Gap:
    ids = in_ids(a.token_ids, b.token_ids)
    return Gap(ids.size or float(a != b), excerpt(a.completion), excerpt(b.completion))


def in_states(a: Any, b: Any) -> Gap | None:
    if a.token_ids != b.token_ids:
        return None
    return max(map(by_cosine, a.token_embeddings, b.token_embeddings), key=_size)


def in_tags(a: Any, b: Any) -> Gap:
    return in_ids(a.label_id, b.label_id)


def in_spans(a: Any, b: Any) -> Gap:
    return Gap(float(astuple(a)[:3] != astuple(b)[:3]), excerpt(a.answer), excerpt(b.answer))


def in_masks(a: Any, b: Any) -> Gap:
    return in_anything(*([pieces[0] for pieces in row.pieces] for row in (a, b)))


def in_errors(a: Any, b: Any) -> Gap | None:
    """One of the two is a `RowError`. Rows that both sides refuse alike have no gap."""
    codes = [one.code if isinstance(one, RowError) else "an answer" for one in (a, b)]
    return None if codes[0] == codes[1] else Gap(math.inf, *codes)
