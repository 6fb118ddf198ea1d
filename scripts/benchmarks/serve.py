"""Served `tokenize` beside KerasHub's graph with its cache tracked, on one engine, over gRPC."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import common as bench
import grpc
import psutil
from tensorflow_serving.apis import predict_pb2

import tfexport
from tests.support import commands
from tfexport.client.runtime.protos import predict_request
from tfexport.format.payloads import request

SECONDS = 10
Batches = list[list[str]]


class Server:
    def __init__(self, process: psutil.Popen) -> None:
        self._process = process
        found = json.loads(process.stdout.readline())
        self.engine, options = found["engine"], [("grpc.max_receive_message_length", -1)]
        channel = grpc.insecure_channel(found["grpc"].split("/")[2], options)
        # On serialized messages, so that the client takes little of the machine.
        self._predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")

    @property
    def megabytes(self) -> float:
        return sum(child.memory_info().rss for child in self._process.children()) / 1e6

    def load(self, batches: Batches, clients: int, seconds: float = SECONDS) -> list[float]:
        """Requests a second, p50 and p99 in ms. Each batch is sent once, until time is up."""
        messages = [predict_request("tokenize", request("tokenize", batch)) for batch in batches]
        for message in messages:
            message.model_spec.name = "model"
        waiting = iter([predict_pb2.PredictRequest.SerializeToString(m) for m in messages])
        start = time.perf_counter()

        def client(_: int) -> list[float]:
            times = []
            while time.perf_counter() - start < seconds and (message := next(waiting, None)):
                times.append(bench.seconds(self._predict, message))
            return times

        with ThreadPoolExecutor(clients) as pool:
            times = sorted(t for own in pool.map(client, range(clients)) for t in own)
        rate = len(times) / (time.perf_counter() - start)
        return [rate, statistics.median(times) * 1e3, times[int(len(times) * 0.99)] * 1e3]


@contextmanager
def serving(out: Path, engine: str) -> Iterator[Server]:
    ports = map(str, commands.free_ports())
    flags = ["--name", "model", "--engine", engine, "--json"]
    flags += ["--port", next(ports), "--rest-port", next(ports)]
    command = [sys.executable, "-m", "tfexport", "serve", str(out), *flags]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        yield Server(process)
    finally:
        process.terminate()
        process.wait()


def memory(server: Server) -> list[str]:
    generator, sizes = random.Random(0), []
    for _ in range(10):
        words = [" ".join(bench.new_word(generator) for _ in range(100)) for _ in range(1000)]
        server.load([words[i : i + 20] for i in range(0, 1000, 20)], 1, seconds=600)
        sizes.append(server.megabytes)
    return [f"{sizes[index]:.0f}" for index in (0, 4, 9)]


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("--engine", default="auto")
    flags = parser.parse_args()
    corpora = bench.corpora(flags.share)
    loads = {
        "200 bytes": [[text] for text in bench.short_texts(corpora["prose"], 20_000)],
        "64 × 2,000": bench.batches(corpora["prose"]) + bench.batches(corpora["code"]),
    }
    bench.print_machine()
    with tempfile.TemporaryDirectory() as home:
        ours, theirs = Path(home, "strip"), Path(home, "track")
        tfexport.export(f"hf://{bench.GPT2}", ours, tokenizer_only=True)
        # The limit keeps the longest hard texts, which take its graph minutes, out of verification.
        tfexport.export(f"hf://{bench.GPT2}", theirs, cache="track", max_text_bytes=4000)
        rows = []
        with serving(ours, flags.engine) as server:
            for (name, batches), clients in product(loads.items(), (1, 16)):
                # With no cache, it gains nothing from a repeat, and needs some to fill the time.
                results = [server.load(batches * (20_000 // len(batches) // 16 + 1), clients)]
                # A new server each time, so that its cache has not seen the text.
                with serving(theirs, flags.engine) as peer:
                    results.append(peer.load(batches, clients))
                cells = [f"{x:.3g}" if x < 100 else f"{x:,.0f}" for r in results for x in r]
                rows.append([name, clients, *cells, f"{results[0][0] / results[1][0]:.1f}"])
                print(*rows[-1], file=sys.stderr)
            units = ("req/s", "p50 ms", "p99 ms")
            columns = [f"{side} {unit}" for side in ("tfexport", "KerasHub") for unit in units]
            header = ["", "clients", *columns, "ratio"]
            bench.print_table(f"tokenize on {server.engine}", header, rows)
            header = ["100,000", "500,000", "1,000,000"]
            bench.print_table("Server MB after never-repeated words", header, [memory(server)])


if __name__ == "__main__":
    main()
