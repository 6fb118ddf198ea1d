"""Prints what `export` and `verify` found."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tfexport.cli.terminal import say, say_json
from tfexport.progress import count

if TYPE_CHECKING:
    from tfexport.exporting.verification.verify import Report
    from tfexport.format.manifest import Manifest

_COSTLY_ROW_BYTES = 10**9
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


def print_report(
    report: "Report", as_json: bool, server: str | None = None, sampled: int = 0
) -> None:
    """Prints what was compared with what, in at most three lines.

    `sampled` is the number of the user's own texts whose answers were compared too.
    """
    if as_json:
        say_json(asdict(report))
        return
    manifest, result = report.manifest, report.manifest.verification or {}
    if manifest.tokenizer:
        say(
            f"Verified {server or report.path}: ids equal those of "
            f"{tokenizer_reference(asdict(manifest))} ({manifest.match}) "
            f"on {count(report.texts, 'text')}.",
            "green",
        )
    opening = (
        "  The model" if manifest.tokenizer else f"Verified {server or report.path}: the model"
    )
    if answers := _compared_answers(manifest):
        verb = "is, within bfloat16's rounding," if report.distance else "equals"
        reference = model_reference(result) if manifest.encoder or manifest.model else "Python's"
        yours = f", and on {sampled} of your texts" if sampled else ""
        say(f"{opening} {verb} {reference}: {', '.join(answers)}{yours}.")
    if limits := _limits_of_the_check(report):
        say(f"  {' '.join(limits)}", "yellow")


def _compared_answers(manifest: "Manifest") -> list[str]:
    result, found = manifest.verification or {}, []
    if prompts := result.get("prompts"):
        found.append(f"greedy ids on {count(prompts, 'prompt')}")
    if texts := result.get("embeddings"):
        what = "embeddings"
        if manifest.classifier:
            is_regression = manifest.classifier["activation"] == "none"
            what += " and logits" if is_regression else " and probabilities"
        found.append(f"{what} on {count(texts, 'text')}")
    if cases := result.get("task_cases", {}).get(manifest.task):
        found.append(f"{manifest.task} on {count(cases, 'case')}")
    if rows := result.get("predictions"):
        found.append(f"predict on {count(rows, 'row')}")
    return found


def _limits_of_the_check(report: "Report") -> list[str]:
    found = []
    if distance := report.distance:
        figures = f"the cosine of its embeddings is at least {distance['cosine']:.5f}"
        if "kl" in distance:
            figures += (
                f"; over {distance['tokens']:.0f} tokens the mean KL is {distance['kl']:.2g} nats, "
                f"and the likeliest token agrees on {distance['top_1']:.1%}"
            )
        found.append(f"Against float32, {figures}.")
    reference = (report.manifest.verification or {}).get("model_reference") or {}
    if reference.get("library") == "tfexport":
        found.append(
            "That cannot show a misread checkpoint. To compare with Transformers itself, "
            "pip install '.[torch]' and export again."
        )
    return found


def row_cost(row: dict[str, int]) -> str:
    size = row["cache_bytes"] + row["activation_bytes"]
    cost = f"One full row of {row['tokens']:,} tokens takes {max(size / 1e6, 1):,.0f} MB more"
    return f"{cost}; --context-window lowers that." if size > _COSTLY_ROW_BYTES else f"{cost}."


def print_written(report: "Report") -> None:
    """Prints where the export is and the next command, in two lines."""
    manifest, base = report.manifest, shlex.quote(str(report.path.parent))
    size = sum(path.stat().st_size for path in report.path.rglob("*") if path.is_file())
    written = f"Wrote {report.path} ({size / 1e6:,.0f} MB) from {manifest.source['used']}"
    say(f"{written}. {row_cost(manifest.full_row)}" if manifest.full_row else written, "bold")
    say(f"Serve it: tfexport serve {base}", "bold")
