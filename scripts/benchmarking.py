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
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["KERAS_BACKEND"] = "tensorflow"
# The real vocabularies are read by the tests' own helpers.
sys.path.append(str(Path(__file__).resolve().parent.parent))

GPT2 = "openai-community/gpt2"
PIECE, BATCH = 2000, 64
_made: list[Callable[..., Any]] = []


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


class Apart(ProcessPoolExecutor):
    """The function that `make` returns, in a process of its own.

    In a shared one, what a peer leaves of the heap can slow another by half.
    """

    def __init__(self, make: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
        super().__init__(1, get_context("spawn"))
        self.submit(_make, make, *arguments).result()

    def timed(self, *arguments: Any) -> tuple[float, Any]:
        """The seconds of one call, and its result."""
        return self.submit(_timed, *arguments).result()

    def times(self, inputs: Sequence[Any]) -> list[float]:
        """The seconds of a call on each input."""
        return self.submit(_times, inputs).result()


def _make(make: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
    _made.append(make(*arguments))


def _timed(*arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = _made[0](*arguments)
    return time.perf_counter() - start, result


def _times(inputs: Sequence[Any]) -> list[float]:
    return [seconds(_made[0], one) for one in inputs]


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
