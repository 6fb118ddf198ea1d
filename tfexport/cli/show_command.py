"""`tfexport show`."""

from pathlib import Path
from typing import Any

import tfexport
from tfexport.cli.summary import (
    REFERENCES,
    graph_of,
    listed,
    model_reference,
    row_cost,
    tokenizer_reference,
    usage,
)
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, say, say_json, working
from tfexport.client.address import is_folder
from tfexport.errors import InputError
from tfexport.format.manifest import has_manifest
from tfexport.format.versions import find_version


def run(
    target: Target, ca_cert: CaCert = None, as_json: Json = False, verbose: Verbose = False
) -> None:
    """Describe an export, a served model or any other SavedModel."""
    with working(verbose):
        folder = find_version(Path(target).expanduser()) if is_folder(target) else None
        if folder and not has_manifest(folder):
            return _show_saved_model(folder, as_json)
    with working(verbose), tfexport.Client(target, ca_cert=ca_cert) as client:
        signatures = client.signatures()
        # An export with its cache tracked has no `info`, so a server can tell no more.
        is_described = "info" in signatures or "://" not in target
        manifest = client.info() if is_described else {"signatures": signatures}
    if as_json:
        say_json(manifest)
        return
    facts = _facts(manifest) if is_described else {}
    for label, value in (facts | {"Signatures": ", ".join(signatures)}).items():
        say(f"{label:<16}{value}")


def _show_saved_model(folder: Path, as_json: bool) -> None:
    from google.protobuf.message import DecodeError

    from tfexport.client.runtime.ports import ports_of

    try:
        ports = ports_of(folder)
    except (OSError, DecodeError, IndexError) as error:
        raise InputError(f"{folder} has no readable saved_model.pb. Save it again.") from error
    if as_json:
        say_json({"signatures": list(ports), "ports": ports})
        return
    say(f"{folder} is a SavedModel that tfexport did not write, and has not verified.")
    for name, sides in ports.items():
        say(name, "bold")
        for side, tensors in sides.items():
            say(f"  {side.title():<9}{', '.join(map(' '.join, tensors.items()))}")


def _facts(manifest: dict[str, Any]) -> dict[str, str]:
    source, match, result = manifest["source"], manifest["match"], manifest["verification"]
    revision = f" (revision {source['revision']})" if source["revision"] else ""
    facts = {
        "Name": manifest["name"],
        "Source": source["used"] + revision,
        "Match": f"{match} ({tokenizer_reference(manifest)})",
        "Special tokens": manifest["special_tokens"],
    }
    if others := result.get("other_matches_differ_on"):
        facts["Other matches"] = "; ".join(
            f"{other} ({REFERENCES.get(other, other)}) gives other ids on {texts} of "
            f"{result['texts']} hard texts"
            for other, texts in others.items()
        )
    if tokenizer := manifest["tokenizer"]:
        facts["Vocabulary"] = f"{tokenizer['vocabulary_size']:,} entries"
    if model := manifest["model"]:
        facts["Model"] = (
            f"{model['architecture']}, {model['parameters']:,} parameters, a window of "
            f"{model['context_window']:,} tokens{', a chat template' if manifest['chat'] else ''}"
        )
    if encoder := manifest["encoder"]:
        pooling = encoder["sentence_pooling"]
        how = (
            "is the model's own"
            if pooling == ["own"]
            else f"pools by {' and '.join(pooling or ())}"
        )
        facts.setdefault(
            "Model", f"{encoder['architecture']}, {encoder['parameters']:,} parameters"
        )
        facts["Checked against"] = model_reference(result)
        facts["Embeddings"] = (
            f"{encoder['width']:,} dimensions, from a window of {encoder['window']:,} tokens"
            + (f"; sentence_embedding {how}" if pooling else "")
        )
    if own := manifest["predictor"]:
        facts["Model"] = f"{own['architecture']}, {own['parameters']:,} parameters"
        facts |= {"Inputs": listed(own["inputs"]), "Outputs": listed(own["outputs"])}
    if "Model" in facts:
        facts["Graph"] = graph_of(manifest)
    if row := manifest["full_row"]:
        facts["Memory"] = row_cost(row)
    if head := manifest["classifier"]:
        activation = "a regression" if head["activation"] == "none" else head["activation"]
        caution = "" if head["looks_trained"] else ", from a head that looks UNTRAINED"
        facts["Labels"] = f"{', '.join(head['labels'])} ({activation}){caution}"
    facts["Default"] = f"serving_default does what {manifest['default_signature']} does"
    facts |= usage(manifest)
    if left_out := manifest["left_out"]:
        facts["NOT served"] = "; ".join(f"the head of {k}, since {v}" for k, v in left_out.items())
    if teacher := manifest["teacher"]:
        same = ", identical to the student" if teacher["identical"] else ""
        facts["Teacher"] = f"{teacher['source']['used']} ({teacher['match']}){same}"
    checked = {kind: result.get(kind) for kind in ("texts", "prompts", "embeddings", "predictions")}
    return facts | {
        "Limits": ", ".join(f"{name} {value:,}" for name, value in manifest["limits"].items()),
        "Verified": f"on {', '.join(f'{n} {kind}' for kind, n in checked.items() if n)}",
        "Made with": ", ".join(f"{name} {value}" for name, value in manifest["libraries"].items()),
    }
