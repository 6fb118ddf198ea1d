"""What the benchmarks share: their texts, timing and tables."""

import argparse
import gzip
import os
import platform
import random
import re
import string
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["KERAS_BACKEND"] = "tensorflow"
# The real vocabularies are read by the tests' own helpers.
sys.path.append(str(Path(__file__).resolve().parent.parent))

GPT2 = "openai-community/gpt2"
PIECE, BATCH = 2000, 64


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--share",
        type=Path,
        default=Path("/usr/share"),
        help="where Debian's python3.11-doc and debian-reference-ja are installed",
    )
    return parser


def corpora(share: Path) -> dict[str, str]:
    manual = share / "doc/python3.11/html/_sources"
    japanese = share / "debian-reference/debian-reference.ja.txt.gz"
    if not (manual.is_dir() and japanese.is_file()):
        sys.exit("Install the texts first: apt-get install python3.11-doc debian-reference-ja")

    def read(files: Iterable[Path]) -> str:
        return "".join(file.read_text("utf-8") for file in sorted(files))

    return {
        "prose": read([*manual.glob("howto/*"), *manual.glob("tutorial/*")]),
        "code": read(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:1_300_000],
        "Japanese": gzip.decompress(japanese.read_bytes()).decode(),
    }


def batches(text: str) -> list[list[str]]:
    pieces = [text[start : start + PIECE] for start in range(0, len(text) - PIECE, PIECE)]
    return [pieces[start : start + BATCH] for start in range(0, len(pieces) - BATCH + 1, BATCH)]


def new_word(generator: random.Random) -> str:
    return "".join(generator.choices(string.ascii_lowercase, k=10))


def short_texts(prose: str, count: int, seed: int = 0) -> list[str]:
    """Texts of 200 bytes, each with one word that no cache has seen."""
    generator, plain = random.Random(seed), prose.encode("ascii", "ignore").decode()
    starts = (generator.randrange(len(plain) - 200) for _ in range(count))
    return [f"{plain[start : start + 189]} {new_word(generator)}" for start in starts]


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
