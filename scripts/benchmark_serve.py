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
from pathlib import Path

import benchmarking as bench
import grpc
import psutil
from tensorflow_serving.apis import predict_pb2

import tfexport
from tfexport.archive.contract import request
from tfexport.archive.protos import predict_request

SECONDS = 10
Batches = list[list[str]]


class Server:
    def __init__(self, process: psutil.Popen) -> None:
        self._process = process
        self.engine = json.loads(process.stdout.readline())["engine"]
        channel = grpc.insecure_channel(
            "127.0.0.1:18500", [("grpc.max_receive_message_length", -1)]
        )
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
    flags = [
        "--name",
        "model",
        "--engine",
        engine,
        "--port",
        "18500",
        "--rest-port",
        "18501",
        "--json",
    ]
    command = [sys.executable, "-m", "tfexport", "serve", str(out), *flags]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        yield Server(process)
    finally:
        process.terminate()
        process.wait()


def memory(out: Path, engine: str) -> list[str]:
    generator, sizes = random.Random(0), []
    with serving(out, engine) as server:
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
        outs = {"tfexport": Path(home, "strip"), "KerasHub": Path(home, "track")}
        tfexport.export(f"hf://{bench.GPT2}", outs["tfexport"], tokenizer_only=True)
        tfexport.export(f"hf://{bench.GPT2}", outs["KerasHub"], cache="track")
        rows = []
        for name, batches in loads.items():
            for clients in (1, 16):
                results = []
                for out in outs.values():
                    # A new server each time, so that no cache has seen the text.
                    with serving(out, flags.engine) as server:
                        results.append(server.load(batches, clients))
                cells = [
                    f"{value:.3g}" if value < 100 else f"{value:.0f}"
                    for r in results
                    for value in r
                ]
                rows.append([name, clients, *cells, f"{results[0][0] / results[1][0]:.1f}"])
        columns = [f"{side} {unit}" for side in outs for unit in ("req/s", "p50 ms", "p99 ms")]
        bench.print_table(f"tokenize on {server.engine}", ["", "clients", *columns, "ratio"], rows)
        rows = [[name, *memory(out, flags.engine)] for name, out in outs.items()]
        bench.print_table(
            "Server MB after never-repeated words", ["", "100,000", "500,000", "1,000,000"], rows
        )


if __name__ == "__main__":
    main()
