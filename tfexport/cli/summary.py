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

# If one full row takes more memory than this, the user is told how to lower it.
_COSTLY_ROW_BYTES = 10**9
# For each value of the manifest's `match`, this says whose ids the export gives.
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
    manifest = report.manifest
    reference = _model_reference(manifest)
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
    if caveats := _caveats(report):
        say(f"  {' '.join(caveats)}", "yellow")


def _model_reference(manifest: "Manifest") -> "ModelReferenceInfo | None":
    return manifest.verification.model_reference if manifest.verification else None


def _compared_answers(manifest: "Manifest") -> list[str]:
    """Returns a phrase for each kind of the model's output that was compared."""
    verification = manifest.verification
    if not verification:
        return []
    phrases = []
    if prompts := verification.prompts:
        phrases.append(f"greedy ids on {count(prompts, 'prompt')}")
    if texts := verification.embeddings:
        outputs = "embeddings"
        if manifest.classifier:
            is_regression = manifest.classifier.activation == "none"
            outputs += " and logits" if is_regression else " and probabilities"
        phrases.append(f"{outputs} on {count(texts, 'text')}")
    if cases := verification.task_cases.get(manifest.task):
        phrases.append(f"{manifest.task} on {count(cases, 'case')}")
    if rows := verification.predictions:
        phrases.append(f"predict on {count(rows, 'row')}")
    return phrases


def _caveats(report: "Report") -> list[str]:
    """Returns sentences on how far rounding moved the answers, and on what was not checked."""
    sentences = []
    if distance := report.distance:
        figures = f"the cosine of its embeddings is at least {distance['cosine']:.5f}"
        if "kl" in distance:
            figures += (
                f"; over {distance['tokens']:.0f} tokens the mean KL is {distance['kl']:.2g} nats, "
                f"and the likeliest token agrees on {distance['top_1']:.1%}"
            )
        sentences.append(f"Against float32, {figures}.")
    reference = _model_reference(report.manifest)
    if reference and reference.library == "tfexport":
        sentences.append(
            "That cannot show a misread checkpoint. To compare with Transformers itself, "
            "pip install '.[torch]' and export again."
        )
    return sentences


def row_cost(row: "RowMemory") -> str:
    """Returns a sentence on the memory that a row of the greatest length takes."""
    size = row.cache_bytes + row.activation_bytes
    cost = f"One full row of {row.tokens:,} tokens takes {max(size / 1e6, 1):,.0f} MB more"
    return f"{cost}; --context-window lowers that." if size > _COSTLY_ROW_BYTES else f"{cost}."


def print_written(report: "Report") -> None:
    """Prints where the export is and the next command, in two lines."""
    manifest = report.manifest
    base_path = shlex.quote(str(report.path.parent))
    size = sum(path.stat().st_size for path in report.path.rglob("*") if path.is_file())
    written = f"Wrote {report.path} ({size / 1e6:,.0f} MB) from {manifest.source.used}"
    say(f"{written}. {row_cost(manifest.full_row)}" if manifest.full_row else written, "bold")
    say(f"Serve it: tfexport serve {base_path}", "bold")
