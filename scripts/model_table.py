"""Exports a tiny seeded model of each of KerasHub's text tasks, and rewrites the docs' table.

Run it in the environment of scripts/test.py. It exits with 1 if any task fails.
"""

import argparse
import gc
import re
import sys
import tempfile
import traceback
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import benchmarks.common  # noqa: F401

from tests.support.keras_classes import NOT_EXPORTED, TASKS, task_of
from tests.support.task_checks import check_export

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/models.md"


def path_of(home: Path, name: str) -> str | None:
    """The graph that `--graph auto` takes, or None after a failure."""
    if name in NOT_EXPORTED:
        return f"none: it {NOT_EXPORTED[name]}"
    gc.set_threshold(200_000, 50, 100)
    try:
        kind = check_export(task_of(name), home / name).graph.kind
    except Exception:
        print(name, "failed:", traceback.format_exc(), flush=True)
        return None
    print(name, kind, flush=True)
    return kind


def rewrite(paths: dict[str, str | None]) -> None:
    """A task that failed loses its row, and one that was not run keeps it."""
    page = PAGE.read_text()
    paths = dict(re.findall(r"\| `(\w+)` \| ((?:tuned|traced|none).*) \|", page)) | paths
    table = "| Architecture | Task | Graph |\n|---|---|---|\n"
    for name in sorted(filter(paths.get, TASKS)):
        architecture = TASKS[name].backbone_cls.__name__.removesuffix("Backbone")
        table += f"| {architecture} | `{name}` | {paths[name]} |\n"
    PAGE.write_text(re.sub(r"\| Architecture \|.*\n(\|.*\n)+", table, page))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=sorted(TASKS), help="names of task classes")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the exports here")
    flags = parser.parse_args()
    # Workers are replaced to free their graphs. ProcessPoolExecutor can hang when it does that.
    pool = get_context("spawn").Pool(2, maxtasksperchild=6)
    with tempfile.TemporaryDirectory() as scratch, pool:
        found = pool.map(partial(path_of, flags.keep or Path(scratch)), flags.tasks, chunksize=1)
        rewrite(paths := dict(zip(flags.tasks, found, strict=True)))
    if failed := [name for name, path in paths.items() if not path]:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
