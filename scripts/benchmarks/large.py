"""A vocabulary of 150,000 tokens: the time to export and to load it, and what a second core gives.

Run it in the environment of scripts/test.py, which has the vocabulary.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import common as bench
import tiktoken

from tests.support import vocabularies
from tfexport.format.payloads import request

ROUNDS = 7


def served(folder: Path, threads: int, texts: list[str]) -> list[float]:
    """Seconds to load, to warm up and to tokenize. A process can size its thread pools once."""
    import tensorflow as tf
    import tensorflow_text  # noqa: F401

    from tfexport.client.runtime.session import ModelSession

    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads
    )
    models: list[ModelSession] = []
    load = bench.seconds(lambda: models.append(ModelSession(folder, config)))
    warm_up, batch = bench.seconds(models[0].warm_up), request("tokenize", texts)
    best = min(bench.seconds(models[0].call, "tokenize", batch) for _ in range(ROUNDS))
    return [load, warm_up, best]


def main() -> None:
    corpora = bench.corpora(bench.arguments(__doc__).parse_args().share)
    texts = [row for text in corpora.values() for rows in bench.batches(text)[:4] for row in rows]
    size = sum(len(text.encode()) for text in texts) / 1e6
    ranks, pattern = vocabularies.ranks_of("qwen"), vocabularies.pattern_of("qwen")
    peer = tiktoken.Encoding("qwen", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    bench.print_machine()
    with tempfile.TemporaryDirectory() as home:
        vocabularies.published("qwen").save(file := f"{home}/tokenizer.json")
        command = [sys.executable, "-m", "tfexport", file, f"{home}/out"]
        export = bench.seconds(lambda: subprocess.run(command, check=True, capture_output=True))
        rows = []
        for threads in (1, 2):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                load, warm_up, ours = pool.submit(
                    served, Path(home, "out/1"), threads, texts
                ).result()
            theirs = min(
                bench.seconds(lambda n=threads: peer.encode_ordinary_batch(texts, num_threads=n))
                for _ in range(ROUNDS)
            )
            rows.append(
                [threads, *(f"{x:.1f}" for x in (load, warm_up, size / ours, size / theirs))]
            )
    header = ["threads", "load s", "warm-up s", "tfexport MB/s", "tiktoken MB/s"]
    bench.print_table(f"Qwen exports in {export:.0f} s. One batch of {size:.1f} MB:", header, rows)


if __name__ == "__main__":
    main()
