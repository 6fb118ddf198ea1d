"""Finds what a new version changes for the last one's callers, as servers follow the newest."""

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
from tfexport.sources.references.expected import Answers, Expected
from tfexport.sources.references.parity import comparison, differing, excerpt
from tfexport.sources.references.pipelines import Encode

# Rounding on another machine stays far below this share of a vector's length.
_SAME_VECTOR = 1e-3
# The text of a change holds this in the place of the last version's name, which is put in later.
_LAST = "LAST"
# The manifest's sections and fields that say how a caller must write a request, or read a reply.
_CONTRACT_SETTINGS = {
    ("classifier", "labels"): "the labels",
    ("classifier", "activation"): "the activation of classify",
    ("token_head", "labels"): "the labels",
    ("token_head", "mask_token"): "the mask token",
}
# The manifest's sections and fields that decide which vectors a caller gets.
_VECTOR_SETTINGS = {
    ("encoder", "width"): "the width of embed",
    ("encoder", "window"): "the window of embed",
    ("encoder", "sentence_pooling"): "the pooling of sentence_embedding",
    ("sentence", "dimensions"): "the width of encode",
}

# For `inputs` and for `outputs`: the type and shape of each tensor, such as `int32[?, 8]`.
_Ports = dict[str, dict[str, str]]


class Change(NamedTuple):
    """This is one difference from the last version, as a caller would notice it.

    `text` completes "This version …". A change that `breaks` callers is refused by default.
    """

    text: str
    breaks: bool = True


def changes_since_last(
    base: Path, folder: Path, manifest: Manifest, reference: Encode
) -> list[Change]:
    """Returns how the new version in `folder` differs from the newest one under `base`.

    `reference` gives the new version's ids. The text of each change is a whole sentence.
    """
    published = versions(base)
    if not published:
        return []
    last_number = max(published)
    last_folder = published[last_number]
    changes: list[Change] = []
    # The last version may be someone else's SavedModel, or damaged.
    with suppress(OSError, DecodeError, IndexError):
        changes += _signature_changes(ports_of(last_folder), ports_of(folder), manifest.task)
    with suppress(TfexportError):
        old_manifest = Manifest.read(last_folder)
        # Retraining moves any model's hidden states, but only an embedder's are stored by callers.
        is_embedder = old_manifest.task in ("encode", "embed")
        changes += _setting_changes(old_manifest, manifest, is_embedder)
        changes += _limit_changes(old_manifest, manifest)
        old, new = Expected.read(last_folder), Expected.read(folder)
        id_changes = _id_changes(old, new, reference, old_manifest.tokenizer, manifest.tokenizer)
        changes += (Change(text, breaks=False) for text in id_changes)
        changes += (Change(text, breaks=is_embedder) for text in _embedding_changes(old, new))
    last_name = f"version {last_number}"
    return [
        Change(f"This version {change.text}".replace(_LAST, last_name, 1), change.breaks)
        for change in changes
    ]


def require_allowed(changes: list[Change], options: ExportOptions) -> None:
    """Raises `VerificationError` if there is a change that the options do not allow."""
    breaking = [change for change in changes if change.breaks]
    if options.require_compatible and changes:
        refused = changes
        if breaking:
            fix = "Use a new folder, or give --allow-breaking in the place of --require-compatible."
        else:
            fix = "Leave out --require-compatible, or use a new folder."
    elif breaking and not options.allow_breaking:
        refused = breaking
        fix = "Use a new folder, or give --allow-breaking if the callers are ready for that."
    else:
        return
    lines = [change.text for change in refused]
    raise VerificationError("\n".join([*lines, f"Nothing was published. {fix}"]))


def _signature_changes(
    before: dict[str, _Ports], now: dict[str, _Ports], task: str
) -> Iterator[Change]:
    """Yields the signatures and tensors that went missing, or changed in type or shape."""
    if lost := [name for name in before if name not in now]:
        yield Change(f"lacks signatures that {_LAST} has: {', '.join(lost)}.")
    for name, old in before.items():
        if name not in now:
            continue
        new = now[name]
        if lost := sorted(old["outputs"].keys() - new["outputs"].keys()):
            yield Change(f"lacks outputs of {name} that {_LAST} has: {', '.join(lost)}.")
        if old["inputs"].keys() != new["inputs"].keys():
            old_inputs, new_inputs = (", ".join(sorted(ports["inputs"])) for ports in (old, new))
            yield Change(
                f"differs from {_LAST} in the inputs of {name}: {new_inputs}, not {old_inputs}."
            )
        for side in old:
            for key, old_port in sorted(old[side].items()):
                new_port = new[side].get(key, old_port)
                if not _ports_match(old_port, new_port):
                    # A wider backbone changes the size of `embed`, and no caller of the task minds.
                    breaks = side == "inputs" or name in (task, "serving_default")
                    text = f"differs from {_LAST} in {key} of {name}: {new_port}, not {old_port}."
                    yield Change(text, breaks)


def _ports_match(old: str, new: str) -> bool:
    """Tells whether two ports have one type and shape. A size that is left open matches any."""
    old_parts, new_parts = (port.replace("[", ", ").rstrip("]").split(", ") for port in (old, new))
    if len(old_parts) != len(new_parts):
        return False
    return all(a == b or "?" in (a, b) for a, b in zip(old_parts, new_parts, strict=True))


def _setting_changes(before: Manifest, now: Manifest, is_embedder: bool) -> Iterator[Change]:
    """Yields the settings that both manifests have, with different values."""

    def changed(meaning: str, values: list[Any], breaks: bool = True) -> Iterator[Change]:
        old, new = values
        if old != new and None not in values:
            text = f"differs from {_LAST} in {meaning}: {excerpt(new)}, not {excerpt(old)}."
            yield Change(text, breaks)

    def old_and_new(section: str, key: str) -> list[Any]:
        return [getattr(getattr(manifest, section), key, None) for manifest in (before, now)]

    yield from changed(
        "what serving_default does", [before.default_signature, now.default_signature]
    )
    for setting, meaning in _VECTOR_SETTINGS.items():
        yield from changed(meaning, old_and_new(*setting), breaks=is_embedder)
    for setting, meaning in _CONTRACT_SETTINGS.items():
        yield from changed(meaning, old_and_new(*setting))

    activations = old_and_new("classifier", "rerank_activation")
    are_rerankers = all(len(labels or ()) == 1 for labels in old_and_new("classifier", "labels"))
    if are_rerankers and "unknown" not in activations:
        yield from changed("the activation of rerank", activations)

    no_answer = old_and_new("token_head", "no_answer")
    yield from changed("whether a question may have no answer", no_answer, breaks=False)

    old_prompts, new_prompts = old_and_new("sentence", "prompts")
    # A prompt under a new name harms nobody.
    if old_prompts and new_prompts and not old_prompts.items() <= new_prompts.items():
        yield from changed("the prompts of encode", [old_prompts, new_prompts])

    if "preprocess" in before.signatures and "preprocess" in now.signatures:
        lengths = old_and_new("limits", "sequence_length")
        yield from changed("the width of preprocess", lengths, breaks=False)

    old_outputs, new_outputs = old_and_new("predictor", "outputs")
    if old_outputs and new_outputs:
        for name in sorted(old_outputs.keys() & new_outputs.keys()):
            shapes = [old_outputs[name].shape, new_outputs[name].shape]
            yield from changed(f"the shape of the output {name}", shapes)


def _limit_changes(before: Manifest, now: Manifest) -> Iterator[Change]:
    """Yields one change that lists the limits that became lower, if any did."""
    new_limits = _limits_of(now)
    lowered = [
        f"{name} {new_limits[name]:,}, not {old_limit:,}"
        for name, old_limit in _limits_of(before).items()
        if 0 < new_limits[name] < old_limit < NO_LIMIT
    ]
    if lowered:
        yield Change(f"has lower limits than {_LAST}: {'; '.join(lowered)}.", breaks=False)


def _limits_of(manifest: Manifest) -> dict[str, int]:
    """Returns the limits on a request by name, with 0 for one that the export does not have."""
    limits = asdict(manifest.limits)
    # This is the width of `preprocess`, which is compared with the settings.
    del limits["sequence_length"]
    limits["context_window"] = manifest.model.context_window if manifest.model else 0
    return {name: limit or 0 for name, limit in limits.items()}


def _id_changes(
    old: Expected, new: Expected, reference: Encode, *tokenizers: TokenizerInfo | None
) -> Iterator[str]:
    """Yields how the ids changed: the tokenizer's, or else the teacher's and `preprocess`'s."""
    opening = f"tokenizes differently from {_LAST}"
    closing = "Ids that clients stored or compute themselves will no longer fit."
    new_ids = reference(old.texts)
    if wrong := differing(old.texts, new_ids, old.ids):
        shortest = wrong[0]
        example = comparison(old.texts[shortest], before=old.ids[shortest], now=new_ids[shortest])
        yield f"{opening}, on {len(wrong)} of {len(new_ids)} hard texts. {closing}\n{example}"
        return
    fingerprints = {tokenizer.fingerprint for tokenizer in tokenizers if tokenizer} - {None}
    if len(fingerprints) > 1:
        yield f"{opening}: its vocabulary or merges changed. {closing}"
        return

    old_teacher = dict(zip(old.texts, old.teacher_ids or (), strict=False))
    new_teacher = dict(zip(new.texts, new.teacher_ids or (), strict=False))
    if any(ids != new_teacher.get(text, ids) for text, ids in old_teacher.items()):
        yield f"gives other teacher ids in align than {_LAST}."
    for text in old.features:
        if text not in new.features:
            continue
        old_row = old.features[text].get("token_ids", ())
        new_row = new.features[text].get("token_ids", ())
        if len(old_row) == len(new_row) and old_row != new_row:
            example = comparison(text, before=old_row, now=new_row)
            yield f"frames texts in preprocess otherwise than {_LAST}.\n{example}"
            return


def _embedding_changes(old: Expected, new: Expected) -> Iterator[str]:
    """Yields the first output whose vectors changed, for texts that both versions stored."""
    closing = "Vectors that clients stored cannot be compared with new ones."
    outputs = ("texts", "sentence_embedding"), ("texts", "embedding"), ("encode", "embedding")
    for kind, name in outputs:
        old_cases, new_cases = _cases_by_input(old, kind), _cases_by_input(new, kind)
        vectors = [
            (np.array(case[name]), np.array(new_cases[key][name]))
            for key, case in old_cases.items()
            if name in case and name in new_cases.get(key, ())
        ]
        if any(a.shape != b.shape for a, b in vectors):
            old_width, new_width = map(len, vectors[0])
            yield (
                f"gives a {name} of {new_width} values, where {_LAST} gives {old_width}. {closing}"
            )
            return
        if any(np.linalg.norm(a - b) > _SAME_VECTOR * np.linalg.norm(a) for a, b in vectors):
            cosine = min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in vectors)
            yield (
                f"gives another {name} than {_LAST}, with a cosine as low as {cosine:.4f}. "
                f"{closing}"
            )
            return


def _cases_by_input(expected: Expected, kind: str) -> dict[tuple[str, str | None], Answers]:
    """Returns the stored cases of one `kind` by their text and the name of their prompt."""
    cases = expected.encoder.get(kind, ())
    return {(case["text"], case.get("prompt_name")): case for case in cases}
