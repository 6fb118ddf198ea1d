"""Greedy generation beside KerasHub with XLA, Transformers and CTranslate2, all in float32.

Needs `pip install torch transformers ctranslate2`. Each runtime has a process of its own, and
they take turns, so that a change in the machine's speed reaches them all.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import common as bench
import numpy as np
from generation_peers import PEERS
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tfexport import Client

NEW_TOKENS, ROUNDS = 32, 3
SHAPES = [(1, 16), (8, 16), (1, 512)]


def bandwidth() -> float:
    """Bytes a second that all cores together read from memory."""
    parts = [np.ones(2**27, np.int32) for _ in range(os.cpu_count() or 1)]
    with ThreadPoolExecutor(len(parts)) as pool:
        best = min(bench.seconds(lambda: list(pool.map(np.max, parts))) for _ in range(10))
    return sum(part.nbytes for part in parts) / best


def compare(
    peers: dict[str, bench.Apart], prompts: list[list[int]], floor: float
) -> list[list[str]]:
    times: dict[tuple[str, int], list[float]] = {}
    made = {}
    for _ in range(ROUNDS + 1):
        for name, peer in peers.items():
            for count in (1, NEW_TOKENS):
                seconds, made[name] = peer.timed(prompts, count)
                times.setdefault((name, count), []).append(seconds)
    # The first round compiles.
    median = {key: statistics.median(values[1:]) for key, values in times.items()}
    rates = {name: sum(map(len, made[name])) / median[name, NEW_TOKENS] for name in peers}
    rows = []
    for name in peers:
        step = (median[name, NEW_TOKENS] - median[name, 1]) / (NEW_TOKENS - 1)
        same = sum(a == b for a, b in zip(made[name], made["tfexport"], strict=True))
        cells = f"{median[name, 1] * 1e3:.0f}", f"{step * 1e3:.0f}", f"{rates[name]:.1f}"
        rows.append(
            [
                name,
                *cells,
                f"{rates['tfexport'] / rates[name]:.2f}",
                f"{floor / step:.0%}",
                f"{same}/{len(prompts)}",
            ]
        )
    return rows


def benchmark(repo: str, home: Path, prose: str) -> None:
    subprocess.run([sys.executable, "-m", "tfexport", repo, home], check=True, capture_output=True)
    ids = (
        Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")).encode(prose[2000:60_000]).ids
    )
    speed = bandwidth()
    floor = Client(home).info()["model"]["parameters"] * 4 / speed
    print(f"\n{repo}: at {speed / 1e9:.1f} GB/s, reading the weights takes {floor * 1e3:.1f} ms")
    with ExitStack() as stack:
        peers = {n: stack.enter_context(bench.Apart(make, repo, home)) for n, make in PEERS.items()}
        first = [peers["tfexport"].timed([ids[:16]], 8)[0] for _ in range(10)]
        print(f"After warm-up, the first request takes {first[0] / first[-1]:.2f} × the tenth")
        for batch, length in SHAPES:
            prompts = [ids[row * 600 :][:length] for row in range(batch)]
            header = [
                "",
                "first token ms",
                "step ms",
                "tokens/s",
                "tfexport ×",
                "of bandwidth",
                "same ids",
            ]
            bench.print_table(
                f"Batch {batch}, prompt of {length}", header, compare(peers, prompts, floor)
            )


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument(
        "models", nargs="*", default=[bench.GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"]
    )
    flags = parser.parse_args()
    bench.print_machine()
    for repo in flags.models:
        with tempfile.TemporaryDirectory() as home:
            benchmark(repo, Path(home), bench.corpora(flags.share)["prose"])


if __name__ == "__main__":
    main()
