"""Prints what `export` and `verify` found."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tfexport.cli.terminal import say, say_json
from tfexport.progress import count

if TYPE_CHECKING:
    from tfexport.verification.runner import Report

REFERENCES = {
    "preset": "KerasHub called from Python",
    "tf-data": "KerasHub under tf.data",
    "original": "the publisher's tokenizer",
    "keras-graph": "KerasHub's own graph",
}


def tokenizer_reference(manifest: dict[str, Any]) -> str:
    if not manifest["tokenizer"]:
        return "the model's own code"
    if name := manifest["tokenizer"].get("transformers_class"):
        return f"the {name} of Transformers {manifest['libraries']['transformers']}"
    if name := manifest["tokenizer"].get("layer"):
        return f"the model's {name}"
    return REFERENCES.get(manifest["match"], "a reference that this tfexport does not know")


def model_reference(verification: dict[str, Any]) -> str:
    """Exports from before the manifest named it were all checked in KerasHub's layers."""
    return (verification.get("model_reference") or {}).get("description", "KerasHub's forward pass")


def graph_of(manifest: dict[str, Any]) -> str:
    """Exports from before the manifest named it were all tuned."""
    graph = manifest["graph"] or {"kind": "tuned"}
    media = ". It serves text only, and no image or sound" * graph.get("text_only", False)
    if graph["kind"] == "tuned":
        return f"tuned{', in bfloat16' * (graph.get('dtype') == 'bfloat16')}{media}"
    padding = {
        "longest": "only to the batch's longest, which changes no answer",
        "full": "to their full length, as in Python, since less may change the answer",
        "none": "not at all: each runs alone, since its neighbours' lengths may change the answer",
    }[graph["padding"]]
    return f"traced, since {graph['reason']}{media}. Rows are padded {padding}"


def listed(ports: dict[str, Any]) -> str:
    """The inputs or outputs of `predict`."""
    shapes = {name: ", ".join(map(str, ["B", *port["shape"]])) for name, port in ports.items()}
    return ", ".join(f"{name} {ports[name]['dtype']}[{shape}]" for name, shape in shapes.items())


def usage(manifest: dict[str, Any]) -> dict[str, str]:
    """For each of the model's tasks, the call that does it."""
    found, head = {}, manifest["token_head"] or {}
    if sentence := manifest["sentence"]:
        names = [name for name, prompt in sentence["prompts"].items() if prompt]
        prompts = f" Its prompts are {', '.join(names)}" * bool(names)
        default = f"; the default is {sentence['default_prompt_name']}"
        prompts += f"{default * bool(sentence['default_prompt_name'])}." * bool(names)
        found["Retrieval"] = (
            f"For search and similarity, call encode: it gives the model's own embedding, of "
            f"{sentence['dimensions']:,} dimensions. embed gives a plain mean.{prompts}"
        )
    if head.get("kind") == "tag":
        found["Entities"] = f"Client.entities and tag give the labels {', '.join(head['labels'])}."
    elif head.get("kind") == "answer":
        found["Answers"] = "answer " + (
            "may find that the context has none."
            if head["no_answer"]
            else "always finds one. If the model knows unanswerable questions, export it with "
            "--no-answer allow."
        )
    elif head:
        found["Masks"] = f"fill_mask fills each {head['mask_token']} in a text."
    classifier = manifest["classifier"] or {}
    is_reranker = classifier.get("rerank_activation") and len(classifier["labels"]) == 1
    if is_reranker and "classify_pair" in manifest["signatures"]:
        found["Reranking"] = "Client.rerank orders documents by the score of classify_pair."
    return found


def print_report(report: "Report", as_json: bool, server: str | None = None) -> None:
    if as_json:
        say_json(asdict(report))
        return
    manifest, result = report.manifest, report.manifest.verification or {}
    say(
        f"Verified {server or report.path}: ids equal those of "
        f"{tokenizer_reference(asdict(manifest))} ({manifest.match}) "
        f"on {count(report.texts, 'text')}.",
        "green",
    )
    checked = [f"greedy ids on {count(result['prompts'], 'prompt')}"] * bool(result["prompts"])
    if texts := result.get("embeddings"):
        what = "embeddings and probabilities" if manifest.classifier else "embeddings"
        checked.append(f"{what} on {count(texts, 'text')}")
        verb = "is, within bfloat16's rounding," if report.distance else "equals"
        say(f"  The model {verb} {model_reference(result)}: {', and '.join(checked)}.")
    if distance := report.distance:
        figures = f"the cosine of its embeddings is at least {distance['cosine']:.5f}"
        if "kl" in distance:
            figures += (
                f"; over {distance['tokens']:.0f} tokens the mean KL is {distance['kl']:.2g} nats, "
                f"and the likeliest token agrees on {distance['top_1']:.1%}"
            )
        say(f"  Against float32, {figures}. A CPU that lacks bfloat16 runs it slower.")
    if cases := result.get("task_cases"):
        say(f"  So do {', '.join(f'{name} on {n}' for name, n in cases.items())}.")
    if predictor := manifest.predictor:
        say(f"  predict equals the model in Python on {count(result['predictions'], 'row')}.")
        say(f"  It takes {listed(predictor['inputs'])}, and gives {listed(predictor['outputs'])}.")
    if manifest.graph:
        say(f"  The graph is {graph_of(asdict(manifest))}.")
    if (result.get("model_reference") or {}).get("library") == "tfexport":
        say(
            "  That cannot show a misread checkpoint. To check the model against Transformers "
            "itself, install PyTorch and export again.",
            "yellow",
        )
    for match, differing in result["other_matches_differ_on"].items():
        say(
            f"  --match {match} ({REFERENCES.get(match, match)}) gives other ids on {differing} "
            f"of the {result['texts']} hard texts."
        )


def print_written(report: "Report") -> None:
    manifest = report.manifest
    if manifest.teacher and manifest.teacher["identical"]:
        say("  The two sides of align are identical. --teacher chooses another tokenizer.")
    size = sum(path.stat().st_size for path in report.path.rglob("*") if path.is_file())
    say(f"Wrote {report.path} ({size / 1e6:,.0f} MB) from {manifest.source['used']}", "bold")
    say(f"  Signatures: {', '.join(manifest.signatures)}")
    for line in usage(asdict(manifest)).values():
        say(f"  {line}")
    for name, reason in manifest.left_out.items():
        say(f"  NOT served: the head of this {name}, since {reason}.", "yellow")
    say(f"Serve it: tfexport serve {shlex.quote(str(report.path.parent))}", "bold")
