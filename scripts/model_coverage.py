"""Exports a tiny seeded model of every text-only type in Transformers, and writes the docs' table.

Usage: python -m scripts.model_coverage [--server] [--results FILE] [KIND:TYPE]...

It needs the extras `torch` and `test`. Each model is traced, exported and verified, and then called
on texts that verification never saw. `--server` runs both on the `tensorflow_model_server` on
PATH. Results are added to FILE as they come, so a run can be stopped, or shared among processes.
"""

import argparse
import gc
import json
import os
import re
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import transformers

from tests.support import model_types
from tests.support.traced_parity import TABLE, TITLES, TfServing, export_and_compare

MARKER = "<!-- scripts/model_coverage.py writes what follows. -->"
NOTES = {
    "tokens": "reads a prompt one token at a time",
    "no_cache": "runs the whole row for each new token",
}


def result_of(case: str) -> dict[str, Any]:
    kind, model_type = case.split(":")
    with tempfile.TemporaryDirectory() as home:
        return {"case": case} | export_and_compare(Path(home), model_type, kind)


def readable(reason: str) -> str:
    """Returns a refusal without the details that only the tiny model or PyTorch's insides give."""
    rewritten = {
        "Could not guard on data": "Its code branches on the values of a tensor.",
        "differs from its reference": "Verification finds other tokens than Transformers gives.",
        "its graph differs|graph gives the shape": "The captured graph differs from PyTorch.",
        "its graph fails": "The captured graph fails on some lengths.",
        "No tiny model": "This was not tried, since the script cannot make a tiny model of it.",
    }
    found = (text for pattern, text in rewritten.items() if re.search(pattern, reason))
    return next(found, reason.replace("|", "/").replace("[", "(").replace("]", ")"))


def table(results: dict[str, dict[str, Any]]) -> str:
    summary = ["| Kind | Types | Exported | Wrong |", "|---|---|---|---|"]
    sections = []
    for kind, title in TITLES.items():
        names = model_types.text_only_types(kind)
        by_note = defaultdict(list)
        refused = []
        outcomes = [results[f"{kind}:{name}"] for name in names]
        for name, result in zip(names, outcomes, strict=True):
            if result["outcome"] == "exported":
                note = NOTES.get(result["stepping"], "")
                by_note["has its window lowered" if result["is_lowered"] else note].append(name)
            else:
                refused.append(f"| `{name}` | {readable(result['reason'])} |")
        exported = len(names) - len(refused)
        wrong = sum(result["outcome"] == "wrong" for result in outcomes)
        summary.append(
            f"| {title} | {len(names)} | {exported} ({exported / len(names):.0%}) | {wrong} |"
        )
        sections += ["", f"## {title}"]
        for note, group in sorted(by_note.items()):
            listed = ", ".join(f"`{name}`" for name in group)
            sections += ["", f"Exported, though each {note}: {listed}." if note else f"{listed}."]
        sections += ["", "| Not exported | Why |", "|---|---|", *refused]
    return "\n".join(
        ["", f"With Transformers {transformers.__version__}:", "", *summary, *sections, ""]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--server", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("model_coverage.jsonl"))
    arguments = parser.parse_args()
    gc.set_threshold(200_000, 50, 100)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    every_case = [f"{kind}:{name}" for kind in TITLES for name in model_types.text_only_types(kind)]

    def results() -> dict[str, dict[str, Any]]:
        arguments.results.touch()
        lines = arguments.results.read_text().splitlines()
        return {result["case"]: result for result in map(json.loads, lines)}

    with TfServing() if arguments.server else nullcontext():
        for case in arguments.cases or every_case:
            if arguments.cases or case not in results():
                line = json.dumps(result_of(case))
                print(line, flush=True)
                with arguments.results.open("a") as file:
                    file.write(f"{line}\n")
                # Each export collects garbage, and would walk all that earlier ones left.
                gc.collect()
                gc.freeze()
    if results().keys() >= set(every_case):
        introduction, _, _ = TABLE.read_text().partition(MARKER)
        TABLE.write_text(f"{introduction}{MARKER}\n{table(results())}")


if __name__ == "__main__":
    main()
