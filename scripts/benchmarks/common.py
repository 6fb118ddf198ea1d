"""What the benchmarks share: their texts, timing and tables."""

import argparse
import gettext
import os
import platform
import random
import re
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["KERAS_BACKEND"] = "tensorflow"
# The real vocabularies are read by the tests' own helpers.
ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECE, BATCH = 2000, 64
LANGUAGES = {
    **{"German": "de", "Vietnamese": "vi", "Russian": "ru", "Greek": "el", "Arabic": "ar"},
    **{"Hindi": "hi", "Thai": "th", "Chinese": "zh_CN", "Japanese": "ja", "Korean": "ko"},
}
_PACKAGES = "python3.11-doc libgtk-3-common libglib2.0-data"
_made: list[Callable[..., Any]] = []


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--share",
        type=Path,
        default=Path("/usr/share"),
        help=f"where these Debian packages are installed: {_PACKAGES}",
    )
    return parser


def corpora(share: Path) -> dict[str, str]:
    """English prose, code, GTK's and GLib's messages in ten languages, a table, and emoji."""
    manual = share / "doc/python3.11/html/_sources"
    if not (manual.is_dir() and (share / "locale/th/LC_MESSAGES/gtk30.mo").is_file()):
        sys.exit(f"Install the texts first: apt-get install {_PACKAGES}")

    def read(files: Iterable[Path]) -> str:
        return "".join(file.read_text("utf-8") for file in sorted(files))

    def messages(language: str) -> str:
        domains = "gtk30", "gtk30-properties", "glib20"
        found = (gettext.translation(name, share / "locale", [language]) for name in domains)
        return "\n".join(dict.fromkeys(text for x in found for text in x._catalog.values()))

    prose = read([*manual.glob("howto/*"), *manual.glob("tutorial/*")])
    generator, words = random.Random(0), re.findall("[A-Za-z]+", prose)
    draw, emoji = generator.randrange, [chr(point) for point in range(0x1F300, 0x1F650)]
    table = (
        f"{draw(10**7)},20{draw(30):02}-{draw(1, 13):02}-{draw(1, 29):02},{word},"
        f"{generator.gauss(0, 500):.3f},{draw(16**8):08x}\n"
        for word in words[:6000]
    )
    chat = (word + "".join(generator.choices(emoji, k=draw(3))) for word in words[:40_000])
    return {
        "prose": prose,
        "code": read(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:1_300_000],
        **{name: messages(code) for name, code in LANGUAGES.items()},
        "table": "".join(table),
        "emoji": " ".join(chat),
    }


def batches(text: str) -> list[list[str]]:
    """Whole batches, or one that is short."""
    pieces = [text[start : start + PIECE] for start in range(0, len(text) - PIECE, PIECE)]
    starts = range(0, max(len(pieces) - BATCH, 0) + 1, BATCH)
    return [pieces[start : start + BATCH] for start in starts]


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


def code_at(commit: str, home: Path) -> Path:
    """Checks a commit of this project out under `home`."""
    if not (folder := home / f"code-{commit}").exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
    return folder


def export_command(code: Path, *arguments: object) -> dict[str, Any]:
    """The keywords for `subprocess` that run an export with the project in `code`."""
    command = [sys.executable, "-P", "-m", "tfexport", *map(str, arguments)]
    return {"args": command, "env": os.environ | {"PYTHONPATH": str(code)}}


def exported(code: Path, source: str, out: Path, *flags: str) -> Path:
    """Exports into `out`, unless an earlier run has."""
    if not (out / "1").exists():
        subprocess.run(**export_command(code, source, out, *flags), check=True, capture_output=True)
    return out


def served(out: Path) -> Callable[..., Any]:
    """Loads an export as TF-Serving does, and returns what calls its signatures."""
    from tfexport.client.runtime.session import ModelSession, disable_xla

    disable_xla()
    return ModelSession(out / "1").call


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores")


def run_jobs(description: str | None, jobs: dict[str, Callable[[Path], None]]) -> None:
    """Runs the jobs that the command line names, or all, each in a temporary folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    chosen = parser.parse_args().jobs
    print_machine()
    for job in chosen:
        with tempfile.TemporaryDirectory() as home:
            jobs[job](Path(home))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
