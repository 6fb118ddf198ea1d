"""What a new version changes for the callers of the last one. Servers follow the newest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from tfexport.client.runtime.ports import ports_of
from tfexport.errors import TfexportError, VerificationError
from tfexport.format.export_options import ExportOptions
from tfexport.format.manifest import Manifest
from tfexport.format.manifest_sections import TokenizerInfo
from tfexport.format.manifest_upgrade import NO_LIMIT
from tfexport.format.versions import versions
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.parity import comparison, differing, excerpt
from tfexport.sources.references.pipelines import Encode

# Rounding on another machine stays far below this share of a vector's length.
_SAME_VECTOR = 1e-3
# These say how a caller must write a request, or read a reply.
_CONTRACT_SETTINGS = {
    ("classifier", "labels"): "the labels",
    ("classifier", "activation"): "the activation of classify",
    ("token_head", "labels"): "the labels",
    ("token_head", "mask_token"): "the mask token",
}
_VECTOR_SETTINGS = {
    ("encoder", "width"): "the width of embed",
    ("encoder", "window"): "the window of embed",
    ("encoder", "sentence_pooling"): "the pooling of sentence_embedding",
    ("sentence", "dimensions"): "the width of encode",
}


class Change(NamedTuple):
    """`text` completes "This version …". A change that `breaks` callers is refused by default."""

    text: str
    breaks: bool = True


def changes_since_last(
    base: Path, folder: Path, manifest: Manifest, reference: Encode
) -> list[Change]:
    """`folder` holds the new version, and `reference` gives its ids."""
    if not (known := versions(base)):
        return []
    last, found = known[max(known)], list[Change]()
    # The last version may be someone else's SavedModel, or damaged.
    with suppress(OSError, DecodeError, IndexError):
        found += _signatures(ports_of(last), ports_of(folder), manifest.task)
    with suppress(TfexportError):
        before = Manifest.read(last)
        # Retraining moves any model's hidden states, but only an embedder's are stored by callers.
        is_embedder = before.task in ("encode", "embed")
        found += _settings(before, manifest, is_embedder)
        stored, fresh = Expected.read(last), Expected.read(folder)
        ids = _ids(stored, fresh, reference, before.tokenizer, manifest.tokenizer)
        found += (Change(text, breaks=False) for text in ids)
        found += (Change(text, is_embedder) for text in _embeddings(stored, fresh))
    name = f"version {max(known)}"
    return [Change(f"This version {x.text}".replace("LAST", name, 1), x.breaks) for x in found]


def require_allowed(changes: list[Change], options: ExportOptions) -> None:
    if options.require_compatible and changes:
        refused, fix = changes, "Leave out --require-compatible, or use a new folder."
        if any(change.breaks for change in changes):
            fix = "Use a new folder, or give --allow-breaking in the place of --require-compatible."
    elif not options.allow_breaking and (refused := [x for x in changes if x.breaks]):
        fix = "Use a new folder, or give --allow-breaking if the callers are ready for that."
    else:
        return
    lines = [change.text for change in refused]
    raise VerificationError("\n".join([*lines, f"Nothing was published. {fix}"]))


def _signatures(before: dict[str, Any], now: dict[str, Any], task: str) -> Iterator[Change]:
    if lost := [name for name in before if name not in now]:
        yield Change(f"lacks signatures that LAST has: {', '.join(lost)}.")
    for name in (name for name in before if name in now):
        old, new = before[name], now[name]
        if lost := sorted(old["outputs"].keys() - new["outputs"].keys()):
            yield Change(f"lacks outputs of {name} that LAST has: {', '.join(lost)}.")
        if old["inputs"].keys() != new["inputs"].keys():
            was, given = (", ".join(sorted(ports["inputs"])) for ports in (old, new))
            yield Change(f"differs from LAST in the inputs of {name}: {given}, not {was}.")
        for side in old:
            for key, was in sorted(old[side].items()):
                if not _fits(was, given := new[side].get(key, was)):
                    # A wider backbone changes the size of `embed`, and no caller of the task minds.
                    breaks = side == "inputs" or name in (task, "serving_default")
                    text = f"differs from LAST in {key} of {name}: {given}, not {was}."
                    yield Change(text, breaks)


def _fits(a: str, b: str) -> bool:
    """A size that one version leaves open fits any."""
    parts = [port.replace("[", ", ").rstrip("]").split(", ") for port in (a, b)]
    same = (x == y or "?" in (x, y) for x, y in zip(*parts, strict=False))
    return len(parts[0]) == len(parts[1]) and all(same)


def _settings(before: Manifest, now: Manifest, is_embedder: bool) -> Iterator[Change]:
    def changed(meaning: str, values: list[Any], breaks: bool = True) -> Iterator[Change]:
        old, new = values
        if old != new and None not in values:
            text = f"differs from LAST in {meaning}: {excerpt(new)}, not {excerpt(old)}."
            yield Change(text, breaks)

    def both(part: str, key: str) -> list[Any]:
        return [getattr(getattr(manifest, part), key, None) for manifest in (before, now)]

    yield from changed(
        "what serving_default does", [before.default_signature, now.default_signature]
    )
    for place, meaning in (_VECTOR_SETTINGS | _CONTRACT_SETTINGS).items():
        yield from changed(meaning, both(*place), is_embedder or place in _CONTRACT_SETTINGS)
    activations = both("classifier", "rerank_activation")
    if (
        all(len(x or ()) == 1 for x in both("classifier", "labels"))
        and "unknown" not in activations
    ):
        yield from changed("the activation of rerank", activations)
    meaning = "whether a question may have no answer"
    yield from changed(meaning, both("token_head", "no_answer"), False)
    old, new = both("sentence", "prompts")
    # A prompt under a new name harms nobody.
    if old and new and not old.items() <= new.items():
        yield from changed("the prompts of encode", [old, new])
    if all("preprocess" in one.signatures for one in (before, now)):
        yield from changed("the width of preprocess", both("limits", "sequence_length"), False)
    old, new = both("predictor", "outputs")
    for name in sorted(old.keys() & new.keys()) if old and new else ():
        yield from changed(f"the shape of the output {name}", [old[name].shape, new[name].shape])

    old, new = (
        asdict(one.limits)
        | {"sequence_length": 0, "context_window": one.model and one.model.context_window}
        for one in (before, now)
    )
    if lower := [
        f"{k} {new[k]:,}, not {v:,}"
        for k, v in old.items()
        if 0 < (new.get(k) or 0) < (v or 0) < NO_LIMIT
    ]:
        yield Change(f"has lower limits than LAST: {'; '.join(lower)}.", breaks=False)


def _ids(
    stored: Expected, fresh: Expected, reference: Encode, *tokenizers: TokenizerInfo | None
) -> Iterator[str]:
    opening = "tokenizes differently from LAST"
    closing = "Ids that clients stored or compute themselves will no longer fit."
    now = reference(stored.texts)
    if wrong := differing(stored.texts, now, stored.ids):
        shown = comparison(stored.texts[wrong[0]], before=stored.ids[wrong[0]], now=now[wrong[0]])
        yield f"{opening}, on {len(wrong)} of {len(now)} hard texts. {closing}\n{shown}"
    elif len({tokenizer.fingerprint for tokenizer in tokenizers if tokenizer} - {None}) > 1:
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
