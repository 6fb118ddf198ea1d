"""Prints what `export` and `verify` found."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

from tfexport.cli.terminal import say, say_json
from tfexport.progress import count

if TYPE_CHECKING:
    from tfexport.exporting.verification.verify import Report
    from tfexport.format.manifest import Manifest
    from tfexport.format.manifest_sections import ModelReferenceInfo, RowMemory

_COSTLY_ROW_BYTES = 10**9
REFERENCES = {
    "preset": "KerasHub called from Python",
    "tf-data": "KerasHub under tf.data",
    "original": "the publisher's tokenizer",
    "keras-graph": "KerasHub's own graph",
}


def tokenizer_reference(manifest: "Manifest") -> str:
    """Returns in words what the export's ids were compared with."""
    if not manifest.tokenizer:
        return "the model's own code"
    if name := manifest.tokenizer.transformers_class:
        return f"the {name} of Transformers {manifest.libraries['transformers']}"
    if name := manifest.tokenizer.layer:
        return f"the model's {name}"
    return REFERENCES.get(manifest.match, "a reference that this tfexport does not know")


def print_report(
    report: "Report", as_json: bool, server: str | None = None, sampled: int = 0
) -> None:
    """Prints what was compared with what, in at most three lines.

    `sampled` is the number of the user's own texts whose answers were compared too.
    """
    if as_json:
        say_json(asdict(report))
        return
    manifest, reference = report.manifest, _model_reference(report.manifest)
    if manifest.tokenizer:
        say(
            f"Verified {server or report.path}: ids equal those of "
            f"{tokenizer_reference(manifest)} ({manifest.match}) "
            f"on {count(report.texts, 'text')}.",
            "green",
        )
    opening = (
        "  The model" if manifest.tokenizer else f"Verified {server or report.path}: the model"
    )
    if answers := _compared_answers(manifest):
        verb = "is, within bfloat16's rounding," if report.distance else "equals"
        described = reference.description if reference else "Python's"
        yours = f", and on {sampled} of your texts" if sampled else ""
        say(f"{opening} {verb} {described}: {', '.join(answers)}{yours}.")
    if limits := _limits_of_the_check(report):
        say(f"  {' '.join(limits)}", "yellow")


def _model_reference(manifest: "Manifest") -> "ModelReferenceInfo | None":
    return manifest.verification.model_reference if manifest.verification else None


def _compared_answers(manifest: "Manifest") -> list[str]:
    if not (result := manifest.verification):
        return []
    found = []
    if prompts := result.prompts:
        found.append(f"greedy ids on {count(prompts, 'prompt')}")
    if texts := result.embeddings:
        what = "embeddings"
        if manifest.classifier:
            is_regression = manifest.classifier.activation == "none"
            what += " and logits" if is_regression else " and probabilities"
        found.append(f"{what} on {count(texts, 'text')}")
    if cases := result.task_cases.get(manifest.task):
        found.append(f"{manifest.task} on {count(cases, 'case')}")
    if rows := result.predictions:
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
    reference = _model_reference(report.manifest)
    if reference and reference.library == "tfexport":
        found.append(
            "That cannot show a misread checkpoint. To compare with Transformers itself, "
            "pip install '.[torch]' and export again."
        )
    return found


def row_cost(row: "RowMemory") -> str:
    size = row.cache_bytes + row.activation_bytes
    cost = f"One full row of {row.tokens:,} tokens takes {max(size / 1e6, 1):,.0f} MB more"
    return f"{cost}; --context-window lowers that." if size > _COSTLY_ROW_BYTES else f"{cost}."


def print_written(report: "Report") -> None:
    """Prints where the export is and the next command, in two lines."""
    manifest, base = report.manifest, shlex.quote(str(report.path.parent))
    size = sum(path.stat().st_size for path in report.path.rglob("*") if path.is_file())
    written = f"Wrote {report.path} ({size / 1e6:,.0f} MB) from {manifest.source.used}"
    say(f"{written}. {row_cost(manifest.full_row)}" if manifest.full_row else written, "bold")
    say(f"Serve it: tfexport serve {base}", "bold")
