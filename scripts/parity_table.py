"""Exports every family in every mode, compares it with its reference, and rewrites the docs' table.

Run it in the environment of scripts/test.py, which has the vocabularies. It exits with 1 at the
first export that fails, or text that differs.
"""

import gc
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import benchmarks.common  # noqa: F401
from hypothesis import HealthCheck, given, settings

import tfexport
from tests.support import families, texts
from tfexport.sources.references.hard_texts import hard_texts
from tfexport.sources.references.parity import comparison

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/tokenizers.md"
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


def check(name: str, match: str, shared: list[str], home: Path) -> int:
    case = families.case(name, match)
    if match == "original" and (file := families.FAMILIES[name][1]):
        (source := home / "tokenizer.json").write_text(file(), "utf-8")
    else:
        source = families.keras_tokenizer(name)
    report = tfexport.export(source, home / "out", match=match)
    client = tfexport.Client(report.path, timeout=3600, batch_size=BATCH)
    # KerasHub's BPE graph needs minutes for a megabyte of real text, so it gets a tenth.
    real = texts.real()[:: 10 if case.pipeline.has_keras_patterns else 1]
    rows = hard_texts(case.pipeline.control_tokens) + real + shared
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        for text, ours, theirs in zip(
            batch, client.tokenize(batch), case.encode(batch), strict=True
        ):
            if ours != theirs:
                sys.exit(f"{name}, {match}:\n{comparison(text, export=ours, reference=theirs)}")
    print(name, match, len(rows), flush=True)
    return len(rows)


def row_of(shared: list[str], name: str) -> list[str]:
    gc.set_threshold(200_000, 50, 100)
    counts = {}
    for match in families.modes_of(name):
        with tempfile.TemporaryDirectory() as home:
            counts[match] = f"{check(name, match, shared, Path(home)):,}"
    return [name, *(counts.get(match, "") for match in MODES)]


def main() -> None:
    shared = generated(1000) + texts.many_scripts() + families.code_point_texts()
    shared += texts.every_code_point("a@'s\n", families.MARKERS)
    lines = [["Vocabulary", *(f"`{match}`" for match in MODES)], ["---"] * 4]
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        lines += pool.map(partial(row_of, shared), families.FAMILIES)
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    PAGE.write_text(re.sub(r"\| Vocabulary \|.*\n(\|.*\n)+", table, PAGE.read_text()))


if __name__ == "__main__":
    main()
