"""Checks every family in every mode against its reference, and rewrites the table in the docs.

Run it in the environment of scripts/test.py, which has the vocabularies. It exits with 1 at the
first text that differs.
"""

import gc
import re
import sys
from pathlib import Path

import benchmarking  # noqa: F401
from hypothesis import HealthCheck, given, settings

from tests.support import families, texts
from tfexport.references.parity import comparison
from tfexport.references.texts import hard_texts
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe

PAGE = Path(__file__).resolve().parent.parent / "docs/models.md"
MODES = ("preset", "tf-data", "original")
BATCH = 2048


def generated(count: int) -> list[str]:
    found: list[str] = []

    @settings(max_examples=count, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(texts.any_text)
    def collect(text: str) -> None:
        found.append(text)

    collect()
    return found + texts.tricky(5000) + texts.unicode_soup(10_000)


def check(name: str, match: str, shared: list[str]) -> int:
    case = families.case(name, match)
    graph = GraphTokenizer(describe(case.pipeline))
    # KerasHub's BPE graph needs minutes for a megabyte of real text, so it gets a tenth.
    real = texts.real()[:: 10 if case.pipeline.has_keras_patterns else 1]
    rows = hard_texts(case.pipeline.control_tokens) + real + shared
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        ids, *_ = families.tokens_of(graph, batch)
        for text, ours, theirs in zip(batch, ids, case.encode(batch), strict=True):
            if ours != theirs:
                sys.exit(f"{name}, {match}:\n{comparison(text, export=ours, reference=theirs)}")
    print(name, match, len(rows), flush=True)
    return len(rows)


def main() -> None:
    gc.set_threshold(200_000, 50, 100)
    shared = generated(1000) + texts.many_scripts() + families.code_point_texts()
    shared += texts.every_code_point("a@'s\n", families.MARKERS)
    lines = [["Vocabulary", *(f"`{match}`" for match in MODES)], ["---"] * 4]
    for name in families.FAMILIES:
        counts = {match: f"{check(name, match, shared):,}" for match in families.modes_of(name)}
        lines.append([name, *(counts.get(match, "") for match in MODES)])
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    PAGE.write_text(re.sub(r"\| Vocabulary \|.*\n(\|.*\n)+", table, PAGE.read_text()))


if __name__ == "__main__":
    main()
