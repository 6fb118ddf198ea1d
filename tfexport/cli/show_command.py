"""`tfexport show`."""

from typing import Any

import tfexport
from tfexport.cli.summary import (
    REFERENCES,
    graph_of,
    listed,
    model_reference,
    tokenizer_reference,
    usage,
)
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, say, say_json, working


def run(
    target: Target, ca_cert: CaCert = None, as_json: Json = False, verbose: Verbose = False
) -> None:
    """Describe an export or a served model."""
    with working(verbose), tfexport.Client(target, ca_cert=ca_cert) as client:
        signatures = client.signatures()
        # An export with its cache tracked has no `info`, so a server can tell no more.
        has_manifest = "info" in signatures or "://" not in target
        manifest = client.info() if has_manifest else {"signatures": signatures}
    if as_json:
        say_json(manifest)
        return
    facts = _facts(manifest) if has_manifest else {}
    for label, value in (facts | {"Signatures": ", ".join(signatures)}).items():
        say(f"{label:<16}{value}")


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
