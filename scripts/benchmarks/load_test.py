"""Mixed traffic on loopback while versions are swapped. Exits 1 on a lost request, a wrong answer
or growing memory.

OUT is an export, which is copied and not changed. Answers are compared with its stored reference.
"""

import argparse
import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import tfexport
from tfexport.exporting.signatures.shared.continuations import agreed_ids
from tfexport.format.manifest import Manifest
from tfexport.format.versions import find_version
from tfexport.sources.references.expected import Expected

CLIENTS = 8
# How far the memory under any later version may pass that under the first.
GROWTH = 1.25
FEWEST_SWAPS = 2
SETTLING_SECONDS = 5


class Traffic:
    def __init__(self, folder: Path) -> None:
        self._expected, self._model = Expected.read(folder), Manifest.read(folder).model
        self.done = threading.Event()

    def send(self, address: str, seed: int) -> Counter[str]:
        generator, counts = random.Random(seed), Counter[str]()
        kinds = [self._tokenize, self._offsets, self._align, self._bad_row]
        kinds += [self._generate] if self._model else []
        with tfexport.Client(address, retries=0) as client:
            while not self.done.is_set():
                try:
                    outcome = "right" if generator.choice(kinds)(client, generator) else "wrong"
                except tfexport.TfexportError as error:
                    outcome = "lost"
                    print(error, file=sys.stderr)
                counts[outcome] += 1
                # Leaves the server a core on which to load the next version.
                time.sleep(0.03)
        return counts

    def _rows(self, generator: random.Random, ids: Any) -> tuple[list[str], list[list[int]]]:
        chosen = generator.choices(range(len(ids)), k=generator.choice([1, 1, 3, 12]))
        return [self._expected.texts[i] for i in chosen], [ids[i] for i in chosen]

    def _tokenize(self, client: tfexport.Client, generator: random.Random) -> bool:
        texts, ids = self._rows(generator, self._expected.ids)
        return client.tokenize(texts) == ids

    def _offsets(self, client: tfexport.Client, generator: random.Random) -> bool:
        texts, ids = self._rows(generator, self._expected.ids)
        return [row.token_ids for row in client.offsets(texts)] == ids

    def _align(self, client: tfexport.Client, generator: random.Random) -> bool:
        texts, ids = self._rows(generator, self._expected.teacher_ids)
        return [row.teacher_ids for row in client.align(texts)] == ids

    def _generate(self, client: tfexport.Client, generator: random.Random) -> bool:
        assert self._model
        text, wanted = generator.choice(list(self._expected.continuations.items()))
        (row,) = client.generate([text], max_new_tokens=len(wanted.ids))
        return agreed_ids(wanted, row.token_ids, self._model.end_ids) == row.token_ids

    def _bad_row(self, client: tfexport.Client, generator: random.Random) -> bool:
        try:
            client.tokenize(["fine", b"\xff" + generator.randbytes(20)])
        except tfexport.RowError as error:
            return (error.row, error.code) == (1, "invalid_utf8")
        return False


def swap(base: Path, number: int, address: str) -> None:
    """Publish a copy as version `number`, and wait until the one before it has gone."""
    shutil.copytree(base / str(number - 1), base / "next").rename(base / str(number))
    with tfexport.Client(f"{address}/versions/{number - 1}", retries=0) as old:
        for _ in range(1200):
            try:
                old.signatures()
            except tfexport.ServerError:
                shutil.rmtree(base / str(number - 1))
                return
            time.sleep(0.5)
    sys.exit(f"Version {number} did not take over in ten minutes.")


def megabytes(server: psutil.Process, seconds: float) -> float:
    """The median while one version serves."""
    # The server returns an old version's memory a moment after that version has stopped answering.
    time.sleep(SETTLING_SECONDS)
    samples = []
    for _ in range(10):
        time.sleep(seconds / 10)
        samples.append(sum(child.memory_info().rss for child in server.children()) / 1e6)
    return statistics.median(samples)


def run(base: Path, flags: argparse.Namespace) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = ["--port", str(a.getsockname()[1]), "--rest-port", str(b.getsockname()[1])]
    command = [sys.executable, "-m", "tfexport", "serve", str(base), "--engine", flags.engine]
    server = psutil.Popen([*command, *ports, "--json"], stdout=subprocess.PIPE)
    traffic, pool = Traffic(base / "1"), ThreadPoolExecutor(CLIENTS)
    try:
        found, start = json.loads(server.stdout.readline()), time.monotonic()
        addresses = [found["grpc"], found["rest"]] * (CLIENTS // 2)
        clients = [pool.submit(traffic.send, address, i) for i, address in enumerate(addresses)]
        sizes = [megabytes(server, flags.seconds / 15)]
        while time.monotonic() - start < flags.seconds or len(sizes) <= FEWEST_SWAPS:
            swap(base, len(sizes) + 1, found["rest"])
            sizes.append(megabytes(server, flags.seconds / 15))
    finally:
        traffic.done.set()
        pool.shutdown()
        server.terminate()
        server.wait()
    counts = sum((client.result() for client in clients), Counter[str]())
    return {
        "engine": found["engine"],
        "seconds": round(time.monotonic() - start),
        **{outcome: counts[outcome] for outcome in ("right", "wrong", "lost")},
        "megabytes by version": [round(size) for size in sizes],
    }


def fault_in(result: dict[str, Any]) -> str | None:
    first, *later = result["megabytes by version"]
    if result["wrong"] or result["lost"] or not result["right"]:
        return "Some requests were lost or wrong."
    if max(later) > GROWTH * first:
        return f"The server's memory grew from {first} MB to {max(later)} MB."
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--engine", default="auto")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(find_version(flags.out), Path(home, "1"))
        result = run(Path(home), flags)
    print(json.dumps(result))
    sys.exit(fault_in(result))


if __name__ == "__main__":
    main()
