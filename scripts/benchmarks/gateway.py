"""Streaming and the gateway beside a plain call, with a 200-token prompt and 128 new tokens.

Give it an export of SmolLM2, and perhaps one from before the prefix cache. Every call has a new
prompt and is sampled with a seed, so that neither the cache nor speculation shortens it.
"""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import common as bench
import psutil
import urllib3

from tests.support import commands
from tfexport import Client

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 200, 128, 3
SAMPLING: dict[str, Any] = {"temperature": 1.0, "seed": 1}


def streaming(client: Client, door: Any, prompts: Any) -> list[str]:
    """The prompts differ in their first token only, and times are compared token for token."""
    firsts, wholes, plain_firsts = [], [], []
    while len(wholes) < ROUNDS:
        body = next(prompts)
        one, plain, streamed = ([first, *body] for first in (1000, 1001, 1002))
        first = bench.seconds(lambda x: client.generate_ids([x], max_new_tokens=1), one)
        start = time.perf_counter()
        (made,) = client.generate_ids([plain], max_new_tokens=NEW_TOKENS, **SAMPLING)
        middle, times = time.perf_counter(), []
        asked = {"prompt": streamed, "max_tokens": NEW_TOKENS, "stream": True, **SAMPLING}
        for chunk in door.completions.create(model="model", **asked):
            times.append(time.perf_counter() - middle)
            reason = chunk.choices[0].finish_reason
        if made.finish_reason == reason == "length":
            plain_firsts.append(first)
            firsts.append(times[0] / first)
            wholes.append(times[-1] / (middle - start))
    return [f"{statistics.median(x):.2f}" for x in (plain_firsts, firsts, wholes)]


def added_ms(client: Client, url: str) -> float:
    pool, body = urllib3.PoolManager(), {"model": "model", "prompt": [1000], "max_tokens": 1}
    differences = (
        bench.seconds(lambda: pool.request("POST", f"{url}/completions", json=body | SAMPLING))
        - bench.seconds(lambda: client.generate_ids([[1000]], max_new_tokens=1, **SAMPLING))
        for _ in range(100)
    )
    return statistics.median(differences) * 1e3


def seconds_after_hanging_up(server: Any, url: str, prompt: list[int]) -> float:
    """Until the server uses under half a core, after a caller who did not stream has gone."""
    body = {"model": "model", "prompt": prompt, "max_tokens": 1000, "n": 4, **SAMPLING}
    try:
        urllib3.request("POST", f"{url}/completions", json=body, timeout=6, retries=False)
    except urllib3.exceptions.ReadTimeoutError:
        start, family = time.perf_counter(), psutil.Process(server.process.pid).children(True)
        while sum(child.cpu_percent(0.1) for child in family) > 50:
            pass
        return time.perf_counter() - start
    return float("nan")


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("exports", type=Path, nargs="+")
    flags, rows = parser.parse_args(), []
    for out in flags.exports:
        with (
            commands.serving(out, "--name", "model") as server,
            commands.gateway(server.grpc) as gateway,
            Client(server.grpc, timeout=600) as client,
        ):
            (ids,) = client.tokenize([bench.corpora(flags.share)["prose"][2000:200_000]])
            prompts = (ids[at : at + PROMPT_TOKENS - 1] for at in itertools.count(0, 400))
            gateway.client.completions.create(model="model", prompt="Hi", max_tokens=4)
            figures = streaming(client, gateway.client, prompts)
            after = seconds_after_hanging_up(server, gateway.url, next(prompts))
            added = added_ms(client, gateway.url)
            rows.append([out, server.engine, *figures, f"{added:.1f}", f"{after:.1f}"])
    header = ["first token s", "first text ×", "whole stream ×", "added ms", "s after a hang-up"]
    bench.print_machine()
    bench.print_table("Through the gateway", ["", "engine", *header], rows)


if __name__ == "__main__":
    main()
