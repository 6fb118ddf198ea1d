"""`apply … tokenize` from JSON Lines to Parquet, beside the bare signature and `datasets.map`.

Give it an export of GPT-2. Each runs on a corpus and on ten times as much, with all cores. A rate
is the difference in bytes over the difference in time, which leaves out starting up.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common as bench

MEGABYTES = 10
BARE = """
import json, os, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tfexport.format.payloads import request
from tfexport.client.runtime.session import ModelSession
(model := ModelSession(Path(sys.argv[3]) / "1")).warm_up()
rows = [json.loads(line)["text"] for line in open(sys.argv[1])]
requests = [request("tokenize", rows[at : at + 256]) for at in range(0, len(rows), 256)]
start = time.perf_counter()
with ThreadPoolExecutor(os.cpu_count()) as pool:
    sum(pool.map(lambda given: len(model.call("tokenize", given)), requests))
print(time.perf_counter() - start)
"""
MAP = f"""
import sys, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("{bench.GPT2}")
rows = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[2])
encode = lambda batch: tokenizer(batch["text"], return_attention_mask=False)
rows.map(encode, batched=True, remove_columns=["text"]).to_parquet(sys.argv[2] + "/ids.parquet")
"""


def write_corpus(file: Path, text: str, megabytes: int) -> Path:
    generator, left = random.Random(0), megabytes * 10**6
    with file.open("w") as out:
        while left > 0:
            row = text[(at := generator.randrange(len(text))) : at + generator.randrange(200, 4000)]
            left -= len(row.encode())
            print(json.dumps({"text": row}), file=out)
    return file


def measure(*arguments: object) -> tuple[float, float]:
    """The seconds that the program prints or else takes, and its peak memory in MB."""
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    seconds = float(printed) if BARE in arguments else time.perf_counter() - start
    return seconds, usage.ru_maxrss / 1e3


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    texts = bench.corpora(flags.share)
    rates: dict[str, list[float]] = {"apply": [], "the bare signature": [], "datasets.map": []}
    peaks = {}
    with tempfile.TemporaryDirectory() as home:
        files = [
            write_corpus(Path(home, f"{size}.jsonl"), texts["prose"] + texts["code"], size)
            for size in (MEGABYTES, 10 * MEGABYTES)
        ]

        def once(name: str, file: Path) -> tuple[float, float]:
            with tempfile.TemporaryDirectory() as out:
                if name != "apply":
                    return measure("-c", MAP if "map" in name else BARE, file, out, flags.export)
                job = "apply", flags.export, "tokenize", "--dataset", file, "--out", out
                return measure("-m", "tfexport", *job)

        for _ in range(flags.rounds):
            for name, own in rates.items():
                (short, small), (long, large) = (once(name, file) for file in files)
                own.append(9 * MEGABYTES / (long - short))
                peaks[name] = f"{small:.0f}, {large:.0f}"
    ours = statistics.median(rates["apply"])
    medians = {name: statistics.median(own) for name, own in rates.items()}
    rows = [[name, f"{x:.1f}", f"{ours / x:.2f}", peaks[name]] for name, x in medians.items()]
    bench.print_machine()
    bench.print_table("Tokenizing a corpus", ["", "MB/s", "apply ×", "peak MB, and at 10×"], rows)


if __name__ == "__main__":
    main()
