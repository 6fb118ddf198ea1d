"""For each signature and protocol, the most memory that a request under 1 MB adds to a server.

OUT has the default limits. A request is cut off after --seconds, since one that fills the
limit on tokens takes minutes, in slices that are all alike.
"""

import argparse
import json
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import common as bench
import psutil

import tfexport
from tests.support import commands
from tfexport.format.payloads import request

SENT = 10**6
# Each byte of this is a token of its own.
DENSE = "~^" * (SENT // 2 - 10_000)


def worst_cases(manifest: dict[str, Any]) -> Iterator[tuple[str, str, list[Any]]]:
    """Requests that come as near to the limits as they can: a signature, a label, and the rows."""
    limits, encoder, model = manifest["limits"], manifest["encoder"], manifest["model"]
    reply, width, window = limits["max_reply_values"], encoder["width"], encoder["window"]

    def beside_empty(row: Any, rows: int) -> list[Any]:
        return [row, *[row[:0]] * (min(rows, limits["max_rows"]) - 1)]

    for name, outputs in ("tokenize", 1), ("offsets", 3), ("align", 5):
        yield (
            name,
            "a megabyte of tokens beside empty rows",
            beside_empty(DENSE, reply // outputs // SENT),
        )
    length = limits["sequence_length"]
    yield "preprocess", "empty rows", beside_empty("", reply // (2 if model else 3) // length)
    for name in ("detokenize", "pieces"):
        yield name, "one row of ids", [[7] * (SENT // 4 - 100)]
    yield "align_ids", "one pair of rows", [([7] * (SENT // 8 - 100),) * 2]
    yield "info", "empty rows", beside_empty("", reply // (len(json.dumps(manifest)) + 1))
    yield "embed", "one letter a row", ["a"] * (reply // 2 // width)
    rows = reply // ((window + 2) * (width + 1))
    yield "inspect", "a full window beside short rows", [DENSE[:window], *["a"] * (rows - 1)]
    yield "neighbours", "distinct ids", [list(range(1000, 9000))]
    if "tag" in manifest["signatures"]:
        yield "tag_document", "a megabyte of tokens", [DENSE]
    if "answer" in manifest["signatures"]:
        yield "answer_document", "a megabyte of tokens", ["Who?"]
    if "fill_mask" in manifest["signatures"]:
        masks = manifest["token_head"]["mask_token"] * (window - 2)
        yield "fill_mask", "windows of masks", [masks] * (SENT // len(masks))
    if model:
        rows = limits["max_model_tokens"] // window
        yield "score", "full windows", [DENSE[: window - 8]] * rows
        yield "generate", "long prompts", [DENSE[: window - 64]] * (rows - 8)


def added_megabytes(server: psutil.Process, call: Any) -> tuple[float, float, bool]:
    """Also the seconds, and whether the call ended in time."""
    sizes, done = [server.memory_info().rss], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(server.memory_info().rss)

    threading.Thread(target=watch).start()
    start, has_ended = time.perf_counter(), False
    try:
        with suppress(tfexport.ServerError):
            errors, has_ended = set(call()["error"]) - {b""}, True
            assert not errors, errors
        return (max(sizes) - sizes[0]) / 1e6, time.perf_counter() - start, has_ended
    finally:
        done.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--signatures", nargs="+")
    parser.add_argument("--cut-off", nargs="*", default=["score", "generate"], metavar="SIGNATURE")
    flags, rows = parser.parse_args(), []
    bench.print_machine()
    # Or one request would reuse the memory that another has left with the allocator.
    returning = {"MALLOC_TRIM_THRESHOLD_": str(2**20), "MALLOC_MMAP_THRESHOLD_": str(2**20)}
    with commands.serving(flags.out, "--engine", flags.engine, env=returning) as started:
        children = psutil.Process(started.process.pid).children()
        server = max(children, key=lambda child: child.memory_info().rss)
        for name, label, given in worst_cases(tfexport.Client(flags.out).info()):
            if name not in (flags.signatures or [name]):
                continue
            tensors = request(name, given, max_new_tokens=56, overlap=2**20, text_pair=DENSE)
            cells = []
            for address in (started.grpc, started.rest):
                # TF-Serving goes on with a REST request whose caller has gone.
                is_endless = name in flags.cut_off
                if is_endless and address == started.rest:
                    cells += ["", ""]
                    continue
                client = tfexport.Client(address, timeout=flags.seconds if is_endless else 290)
                size, seconds, has_ended = added_megabytes(
                    server,
                    lambda: client.model.transport.call(name, tensors),  # noqa: B023
                )
                cells += [f"{size:,.0f}", f"{seconds:.1f}" if has_ended else "cut off"]
                while server.cpu_percent(0.3) > 30:
                    pass
            rows.append([f"`{name}`", f"{label.capitalize()} ({len(given):,})", *cells])
            print(*rows[-1], file=sys.stderr)
    header = ["", "Request (rows)", "gRPC MB", "s", "REST MB", "s"]
    bench.print_table(started.engine, header, rows)


if __name__ == "__main__":
    main()
