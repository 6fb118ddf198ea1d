"""An export under concurrent requests, beside an earlier export of the same source, over gRPC.

TF-Serving gets no flags but its ports and the model. With those it has four request threads a
core and refuses the rest, so the clients try again; --threads lifts that one limit.
"""

import argparse
import statistics
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import common as bench
import grpc
import psutil

from tests.support import commands
from tfexport.client.runtime.protos import predict_request
from tfexport.format.payloads import request
from tfexport.serve.config import BINARY

CLIENTS = 16
SENTENCES = (
    *("When does the ferry leave?", "The soup needs more salt.", "How do I reset my password?"),
    *("Rain is likely in the north by Friday.", "She sold the house and moved to the coast."),
    *("My order has not arrived yet.", "The ferry leaves at seven, unless the fog is too thick."),
)
# GPT-2 goes on counting for as long as it may.
ENDLESS = "1, 2, 3, 4, 5, 6, 7,"
_REFUSALS = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE


def message(signature: str, text: str, new_tokens: int = 32) -> bytes:
    made = predict_request(signature, request(signature, [text], max_new_tokens=new_tokens))
    made.model_spec.name = "model"
    return made.SerializeToString()


class Server:
    def __init__(self, port: int, process: psutil.Process) -> None:
        self._process, channel = process, grpc.insecure_channel(f"127.0.0.1:{port}")
        grpc.channel_ready_future(channel).result(600)
        # On serialized messages, so that the clients take little of the machine.
        self.predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")

    def seconds(self, sent: bytes, timeout: float = 600) -> float:
        """Until it is answered, or `timeout`."""
        start = time.perf_counter()
        while True:
            try:
                self.predict(sent, timeout=timeout - (time.perf_counter() - start))
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    time.sleep(0.05)
                    continue
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise
            return time.perf_counter() - start

    def rate(self, messages: list[bytes], seconds: float) -> float:
        start, numbers = time.perf_counter(), count()

        def client(_: int) -> None:
            while time.perf_counter() - start < seconds:
                self.seconds(messages[next(numbers) % len(messages)])

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(client, range(CLIENTS)))
        return next(numbers) / (time.perf_counter() - start)

    def seconds_to_idle(self) -> float:
        start = time.perf_counter()
        while self._process.cpu_percent(0.2) > 30:
            pass
        return time.perf_counter() - start - 0.2


@contextmanager
def serving(out: Path, flags: argparse.Namespace) -> Iterator[Server]:
    if flags.engine == "embedded":
        with commands.serving(out, "--engine", "embedded", "--name", "model") as started:
            yield Server(started.port, psutil.Process(started.process.pid).children()[0])
        return
    (port,) = commands.free_ports(1)
    command = [
        BINARY,
        f"--port={port}",
        "--model_name=model",
        f"--model_base_path={out.absolute()}",
    ]
    command += [f"--grpc_max_threads={flags.threads}"] * bool(flags.threads)
    with commands.stopped_afterwards(psutil.Popen(command, stderr=subprocess.DEVNULL)) as process:
        yield Server(port, process)


def in_turns(servers: list[Server], measure: Callable[[Server], float], rounds: int) -> list[float]:
    """Each server's median, so that a change in the machine's speed reaches them all."""
    turns = [[measure(server) for server in servers] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


def beside_long_generations(server: Server, deadline: float = 10) -> list[str]:
    long, short = message("generate", ENDLESS, 900), message("generate", SENTENCES[0], 8)
    tokenize, end, times = message("tokenize", SENTENCES[-1]), time.perf_counter() + deadline, []
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        for _ in range(CLIENTS):
            pool.submit(server.seconds, long, deadline)
        time.sleep(1)
        brief = pool.submit(server.seconds, short)
        while time.perf_counter() < end - 0.5:
            times.append(server.seconds(tokenize))
            time.sleep(0.02)
    p99 = sorted(times)[int(len(times) * 0.99)]
    return [f"{1e3 * p99:,.0f}", f"{brief.result():.1f}", f"{server.seconds_to_idle():.1f}"]


def flood(server: Server, requests: int = 300) -> str:
    sent, results, times = message("generate", ENDLESS, 900), Counter[str](), []
    lock = threading.Lock()

    def note(start: float, call: Any) -> None:
        with lock:
            results[call.code().name] += 1
            times.extend([time.perf_counter() - start] * (call.code() in _REFUSALS))

    calls = []
    for _ in range(requests):
        start = time.perf_counter()
        calls.append(call := server.predict.future(sent, timeout=6))
        call.add_done_callback(partial(note, start))
        time.sleep(0.01)
    for call in calls:
        call.code()
    server.seconds_to_idle()
    return f"{len(times)} of {requests}" + (f", within {1e3 * max(times):.0f} ms" if times else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("earlier", type=Path, metavar="EARLIER")
    parser.add_argument("--engine", choices=["tf-serving", "embedded"], default="tf-serving")
    parser.add_argument("--threads", type=int, help="--grpc_max_threads")
    parser.add_argument("--signatures", nargs="+", default=["generate", "embed"])
    flags, rows = parser.parse_args(), []
    bench.print_machine()
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(out, flags)) for out in (flags.out, flags.earlier)]
        for name in flags.signatures:
            messages, is_slow = [message(name, text) for text in SENTENCES], name == "generate"
            rate = partial(Server.rate, messages=messages, seconds=6 if is_slow else 2)
            now, before = in_turns(servers, rate, 1 if is_slow else 3)
            label = f"`{name}`, requests a second from {CLIENTS} clients"
            rows.append([label, f"{now:.3g}", f"{before:.3g}", f"{now / before:.2f}"])
            alone = partial(Server.seconds, sent=messages[3])
            now, before = (1e3 * x for x in in_turns(servers, alone, 7 if is_slow else 61))
            rows.append(
                [f"`{name}` alone, ms", f"{now:.1f}", f"{before:.1f}", f"{now / before:.2f}"]
            )
        if "generate" in flags.signatures:
            labels = (
                f"`tokenize` beside {CLIENTS} long generations, p99 ms",
                "8 new tokens beside them, s",
                "Work left after their deadline, s",
            )
            found = zip(labels, *map(beside_long_generations, servers), strict=True)
            rows += [[*row, ""] for row in found]
            rows.append(["Refused of a flood", flood(servers[0]), "", ""])
    bench.print_table(flags.engine, ["", "OUT", "EARLIER", "ratio"], rows)


if __name__ == "__main__":
    main()
