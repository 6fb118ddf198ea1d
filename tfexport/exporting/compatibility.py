"""What a new version would break for the clients of the last one. Servers follow the newest."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.framework.types_pb2 import DataType
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfexport.contract.manifest import Manifest
from tfexport.contract.versions import versions
from tfexport.errors import TfexportError
from tfexport.references.expected import Expected
from tfexport.references.parity import comparison, differing, excerpt
from tfexport.references.pipelines import Encode

# Rounding on another machine stays far below this share of a vector's length.
_SAME_VECTOR = 1e-3
_SETTINGS = {
    ("encoder", "width"): "the width of embed",
    ("encoder", "window"): "the window of embed",
    ("encoder", "sentence_pooling"): "the pooling of sentence_embedding",
    ("classifier", "labels"): "the labels",
    ("classifier", "activation"): "the activation of classify",
    ("classifier", "rerank_activation"): "the activation of rerank",
    ("token_head", "labels"): "the labels",
    ("token_head", "mask_token"): "the mask token",
    ("token_head", "no_answer"): "whether a question may have no answer",
    ("sentence", "dimensions"): "the width of encode",
    ("sentence", "prompts"): "the prompts of encode",
}


def breaking_changes(base: Path, folder: Path, manifest: Manifest, reference: Encode) -> list[str]:
    """`folder` holds the new version, and `reference` gives its ids."""
    if not (known := versions(base)):
        return []
    last, found = known[max(known)], list[str]()
    # The last version may be someone else's SavedModel, or damaged.
    with suppress(OSError, DecodeError, IndexError):
        found += _signatures(_ports(last), _ports(folder))
    with suppress(TfexportError):
        found += _settings(before := Manifest.read(last), manifest)
        stored, fresh = Expected.read(last), Expected.read(folder)
        found += _ids(stored, fresh, reference, before.tokenizer, manifest.tokenizer)
        found += _embeddings(stored, fresh)
    return [
        f"This version {change}".replace("LAST", f"version {max(known)}", 1) for change in found
    ]


def _ports(folder: Path) -> dict[str, dict[str, dict[str, str]]]:
    """For each signature, the type and shape of each input and output."""

    def described(info: Any) -> str:
        sizes = ", ".join("?" if d.size < 0 else str(d.size) for d in info.tensor_shape.dim)
        return f"{DataType.Name(info.dtype).removeprefix('DT_').lower()}[{sizes}]"

    graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]
    return {
        name: {
            side: {key: described(info) for key, info in getattr(signature, side).items()}
            for side in ("inputs", "outputs")
        }
        for name, signature in sorted(graph.signature_def.items())
        if not name.startswith("__")
    }


def _signatures(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if lost := [name for name in before if name not in now]:
        yield f"lacks signatures that LAST has: {', '.join(lost)}."
    for name in (name for name in before if name in now):
        old, new = before[name], now[name]
        if lost := sorted(old["outputs"].keys() - new["outputs"].keys()):
            yield f"lacks outputs of {name} that LAST has: {', '.join(lost)}."
        if old["inputs"].keys() != new["inputs"].keys():
            was, given = (", ".join(sorted(ports["inputs"])) for ports in (old, new))
            yield f"differs from LAST in the inputs of {name}: {given}, not {was}."
        for side in old:
            for key, was in sorted(old[side].items()):
                if not _fits(was, given := new[side].get(key, was)):
                    yield f"differs from LAST in {key} of {name}: {given}, not {was}."


def _fits(a: str, b: str) -> bool:
    """A size that one version leaves open fits any."""
    parts = [port.replace("[", ", ").rstrip("]").split(", ") for port in (a, b)]
    same = (x == y or "?" in (x, y) for x, y in zip(*parts, strict=False))
    return len(parts[0]) == len(parts[1]) and all(same)


def _settings(before: Manifest, now: Manifest) -> Iterator[str]:
    pairs: dict[str, tuple[Any, ...]] = {}
    for (part, key), meaning in _SETTINGS.items():
        values = tuple((getattr(one, part) or {}).get(key) for one in (before, now))
        if None not in values:
            pairs[meaning] = values
    if all("preprocess" in one.signatures for one in (before, now)):
        pairs["the width of preprocess"] = tuple(x.limits["sequence_length"] for x in (before, now))
    if before.predictor and now.predictor:
        for name, old in before.predictor["outputs"].items():
            new = now.predictor["outputs"].get(name, old)
            pairs[f"the shape of the output {name}"] = old["shape"], new["shape"]
    for meaning, (old, new) in pairs.items():
        if old != new:
            yield f"differs from LAST in {meaning}: {excerpt(new)}, not {excerpt(old)}."

    old, new = (
        one.limits
        | {"sequence_length": 0, "context_window": (one.model or {}).get("context_window")}
        for one in (before, now)
    )
    if lower := [
        f"{k} {new[k]:,}, not {v:,}" for k, v in old.items() if 0 < (new.get(k) or 0) < (v or 0)
    ]:
        yield f"has lower limits than LAST: {'; '.join(lower)}."


def _ids(stored: Expected, fresh: Expected, reference: Encode, *tokenizers: Any) -> Iterator[str]:
    opening = "tokenizes differently from LAST"
    closing = "Ids that clients stored or compute themselves will no longer fit."
    now = reference(stored.texts)
    if wrong := differing(stored.texts, now, stored.ids):
        shown = comparison(stored.texts[wrong[0]], before=stored.ids[wrong[0]], now=now[wrong[0]])
        yield f"{opening}, on {len(wrong)} of {len(now)} hard texts. {closing}\n{shown}"
    elif len({tokenizer.get("fingerprint") for tokenizer in tokenizers} - {None}) > 1:
        yield f"{opening}: its vocabulary or merges changed. {closing}"
    else:
        old, new = (dict(zip(x.texts, x.teacher_ids or (), strict=False)) for x in (stored, fresh))
        if any(ids != new.get(text, ids) for text, ids in old.items()):
            yield "gives other teacher ids in align than LAST."
        for text in (text for text in stored.features if text in fresh.features):
            a, b = (x.features[text].get("token_ids", ()) for x in (stored, fresh))
            if len(a) == len(b) and a != b:
                shown = comparison(text, before=a, now=b)
                yield f"frames texts in preprocess otherwise than LAST.\n{shown}"
                break


def _embeddings(stored: Expected, fresh: Expected) -> Iterator[str]:
    closing = "Vectors that clients stored cannot be compared with new ones."
    kinds = ("texts", "sentence_embedding"), ("texts", "embedding"), ("encode", "embedding")
    for kind, name in kinds:
        old, new = (
            {(case["text"], case.get("prompt_name")): case for case in x.encoder.get(kind, ())}
            for x in (stored, fresh)
        )
        shared = [text for text in old if name in old[text] and name in new.get(text, ())]
        vectors = [(np.array(old[text][name]), np.array(new[text][name])) for text in shared]
        if any(a.shape != b.shape for a, b in vectors):
            was, now = map(len, vectors[0])
            yield f"gives a {name} of {now} values, where LAST gives {was}. {closing}"
            return
        if any(np.linalg.norm(a - b) > _SAME_VECTOR * np.linalg.norm(a) for a, b in vectors):
            cosine = min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in vectors)
            yield f"gives another {name} than LAST, with a cosine as low as {cosine:.4f}. {closing}"
            return
