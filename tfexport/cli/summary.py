"""Prints what `export` and `verify` found."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

from tfexport.cli.terminal import say, say_json
from tfexport.progress import count

if TYPE_CHECKING:
    from tfexport.verification import Report

REFERENCES = {
    "preset": "KerasHub called from Python",
    "tf-data": "KerasHub under tf.data",
    "original": "the publisher's tokenizer",
    "keras-graph": "KerasHub's own graph",
}


def print_report(report: "Report", as_json: bool, server: str | None = None) -> None:
    if as_json:
        say_json(asdict(report))
        return
    manifest, result = report.manifest, report.manifest.verification or {}
    line = (
        f"Verified {server or report.path}: ids equal those of {REFERENCES[manifest.match]} "
        f"({manifest.match}) on {count(report.texts, 'text')}"
    )
    if result["prompts"]:
        line += (
            f", and greedy ids those of KerasHub's model on {count(result['prompts'], 'prompt')}"
        )
    say(f"{line}.", "green")
    if texts := result.get("embeddings"):
        what = "Embeddings and probabilities" if manifest.classifier else "Embeddings"
        say(f"  {what} equal the reference's within rounding on {count(texts, 'text')}.")
    for match, differing in result["other_matches_differ_on"].items():
        say(
            f"  --match {match} ({REFERENCES[match]}) gives other ids on {differing} of the "
            f"{result['texts']} hard texts."
        )


def print_written(report: "Report") -> None:
    manifest = report.manifest
    if manifest.teacher and manifest.teacher["identical"]:
        say("  The two sides of align are identical. --teacher chooses another tokenizer.")
    size = sum(path.stat().st_size for path in report.path.rglob("*") if path.is_file())
    say(f"Wrote {report.path} ({size / 1e6:,.0f} MB) from {manifest.source['used']}", "bold")
    say(f"  Signatures: {', '.join(manifest.signatures)}")
    say(f"Serve it: tfexport serve {shlex.quote(str(report.path.parent))}", "bold")
