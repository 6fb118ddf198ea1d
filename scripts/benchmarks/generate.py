"""Generation beside CTranslate2 in float32 and earlier commits, after short and long prompts.

Needs `pip install torch ctranslate2`. Each runtime has a process of its own, and they take turns,
so that a change in the machine's speed reaches them all. Every round has new prompts, since an
export would resume one that it has seen.
"""

import argparse
import ast
import inspect
import os
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import common as bench
import generation_peers as peers
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tfexport.format.manifest import Manifest

NEW_TOKENS, COPIED_TOKENS, ROUNDS = 32, 48, 3
SHAPES = [(1, 16), (8, 16), (1, 512)]
LONG_PROMPT, SHORT_NEIGHBOURS = 4096, 7
OURS, PLAIN, PEER, KERAS = "tfexport", "no speculation", "CTranslate2", "KerasHub, XLA"
Peers = dict[str, bench.Apart]


def bandwidth() -> float:
    """Bytes a second that all cores together read from memory."""
    parts = [np.ones(2**27, np.int32) for _ in range(os.cpu_count() or 1)]
    with ThreadPoolExecutor(len(parts)) as pool:
        best = min(bench.seconds(lambda: list(pool.map(np.max, parts))) for _ in range(10))
    return sum(part.nbytes for part in parts) / best


def race(running: Peers, rounds: Sequence[Any], count: int, *options: Any) -> tuple[Any, Any]:
    """Each runtime's tokens a second in each round but the first, which compiles, and its ids."""
    rates, made = ({name: list[Any]() for name in running} for _ in range(2))
    for prompts in rounds:
        for name, peer in running.items():
            seconds, ids = peer.timed(prompts, count, *options)
            rates[name].append(sum(map(len, ids)) / seconds)
            made[name] += ids
    return {name: own[1:] for name, own in rates.items()}, made


def cells(running: Peers, ours: str, rates: Any, made: Any) -> list[str]:
    def cell(name: str) -> str:
        ratio = statistics.median(rates[ours]) / statistics.median(rates[name])
        # The peers go on past the end token.
        differing = sum(a != b[: len(a)] for a, b in zip(made[ours], made[name], strict=True))
        note = f", {differing} differ" * bool(differing)
        return f"{statistics.median(rates[name]):.1f} ({ratio:.2f}{note})"

    return [cell(name) if name in rates else "" for name in running]


def acceptance(prompt: list[int], made: list[int]) -> tuple[int, int, int]:
    """Passes, guesses and accepted guesses, by replaying the graph's rules on a finished row."""
    from tfexport.models.decoding import prompt_lookup

    ids, at, bar = (
        np.array([prompt + made], np.int32),
        len(prompt) + 1,
        [prompt_lookup.INITIAL_MIN_MATCH],
    )
    passes, guessed, accepted = 1, 0, 0
    while at < ids.size:
        guesses, match = prompt_lookup.propose(ids[:, :at], np.array([at], np.int32))
        held = 0
        if prompt_lookup.is_promising(match, bar):
            guesses = guesses.numpy()[0, : ids.size - at - 1]
            held = int(np.cumprod(guesses == ids[0, at : at + guesses.size]).sum())
            guessed, bar = guessed + guesses.size, prompt_lookup.next_min_match(bar, match, [held])
        at, passes, accepted = at + 1 + held, passes + 1, accepted + held
    return passes, guessed, accepted


def loops(made: list[int]) -> bool:
    """Whether a third of a completion's runs of four tokens repeat an earlier one of its own."""
    runs = [tuple(made[at : at + 4]) for at in range(len(made) - 3)]
    return 3 * len(set(runs)) < 2 * len(runs)


def copy_tasks(prose: str) -> dict[str, list[str]]:
    sources = map(inspect.getsource, (ast.iter_child_nodes, ast.fix_missing_locations))
    code = [*sources, *map(inspect.getsource, (inspect.cleandoc, inspect.unwrap, inspect.getfile))]
    code += map(inspect.getsource, (statistics.median_low, statistics.median))
    plain = (" ".join(x.split()) for x in prose.split("\n\n") if not set(x) & set("`*=>:|"))
    passages = [text for text in plain if 400 < len(text) < 700][: len(code)]
    return {
        "Editing code": [
            f"# Before:\n{text}\n# After, with the function renamed:\ndef renamed(" for text in code
        ],
        "Answering from a passage": [
            f"Passage: {text}\nQuestion: What does the passage say?\nAnswer: "
            + " ".join(text.split()[:3])
            for text in passages
        ],
    }


def speculating(running: Peers, tokenizer: Tokenizer, prose: str) -> None:
    rows, ours = [], {name: running[name] for name in (OURS, PLAIN)}
    running = ours | {PEER: running[PEER]}
    starts = [prose[at : at + 80] for at in range(100_000, 135_000, 5000)]
    for task, texts in (copy_tasks(prose) | {"Sampled text": starts}).items():
        prompts = [tokenizer.encode(text).ids for text in texts]
        is_sampled = texts is starts
        chosen = ours if is_sampled else running
        options = [{"temperature": 1.0, "seed": 1}] * is_sampled
        rates, made = race(chosen, [[ids] for ids in prompts], COPIED_TOKENS, *options)
        fair = [at for at, ids in enumerate(made[OURS]) if at and ids and not loops(ids)]
        rates = {name: [own[at - 1] for at in fair] for name, own in rates.items()}
        passes, guessed, accepted = np.sum([acceptance(prompts[i], made[OURS][i]) for i in fair], 0)
        counts = f"{len(fair)} of {len(prompts) - 1}", f"{accepted} of {guessed}"
        per_pass = f"{(passes + accepted) / passes:.1f}"
        rows.append([task, *counts, per_pass, *cells(running, OURS, rates, made)])
    header = ["", "rows that do not loop", "guesses accepted", "tokens a pass", *running]
    bench.print_table("With speculation: tokens/s, prompt included (our multiple)", header, rows)


def stepping(running: Peers, ids: list[int]) -> None:
    rows, others = [], {name: peer for name, peer in running.items() if name != OURS}
    starts = iter(range(0, len(ids), 600))
    for batch, length in SHAPES:
        rounds = [[ids[next(starts) :][:length] for _ in range(batch)] for _ in range(ROUNDS + 1)]
        rows.append(
            [f"{batch}, {length}", *cells(others, PLAIN, *race(others, rounds, NEW_TOKENS))]
        )
    bench.print_table("Without: tokens/s (our multiple)", ["Batch, prompt", *others], rows)


def long_context(running: Peers, ids: list[int]) -> None:
    """Times the prefill of a long prompt, and a step after it, alone and beside short rows."""

    def seconds(peer: bench.Apart, prompts: list[list[int]], count: int) -> tuple[float, int]:
        elapsed, made = peer.timed(prompts, count)
        return elapsed, max(map(len, made))

    long = ids[-LONG_PROMPT:]
    short = [ids[at : at + 16] for at in range(0, 100 * SHORT_NEIGHBOURS, 100)]
    found = {}
    for name, peer in running.items():
        if name == PEER:
            start, *times = peer.timed([long], 2 * NEW_TOKENS, True)[1]
            found[name] = times[0] - start, statistics.mean(np.diff(times))
        elif name not in (OURS, KERAS):
            prefill, _ = seconds(peer, [long], 1)
            # These calls go on from the prompt's cache, and so time the steps alone.
            steps = seconds(peer, [long], 2 * NEW_TOKENS), seconds(peer, [long, *short], NEW_TOKENS)
            found[name] = prefill, *(elapsed / count for elapsed, count in steps)
    rows = [
        [name, *(f"{1e3 * x:,.0f} ({x / y:.2f})" for x, y in zip(own, found[PLAIN], strict=False))]
        for name, own in found.items()
    ]
    header = ["", "prefill", "step", f"step beside {SHORT_NEIGHBOURS} short rows"]
    bench.print_table(f"After {LONG_PROMPT:,} tokens: ms (our multiple)", header, rows)


def benchmark(repo: str, home: Path, prose: str, flags: argparse.Namespace) -> None:
    exports = {OURS: (bench.ROOT,), PLAIN: (bench.ROOT, "--no-speculation")}
    exports |= {x: (bench.code_at(x, home), "--no-speculation") for x in flags.beside}
    if flags.others:
        exports["bfloat16"] = bench.ROOT, "--no-speculation", "--dtype", "bfloat16"
    makers: dict[str, Any] = {
        name: (peers.tfexport, repo, bench.exported(code, repo, home / name, *options))
        for name, (code, *options) in exports.items()
    }
    makers[PEER] = peers.ctranslate2, repo, home
    if flags.others:
        makers[KERAS] = peers.keras_hub, repo, home
    tokenizer, speed = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")), bandwidth()
    model = Manifest.read(home / OURS / "1").model
    floor = model.parameters * 4 / speed
    print(f"\n{repo}: at {speed / 1e9:.1f} GB/s, reading the weights takes {floor * 1e3:.1f} ms")
    ids = tokenizer.encode(prose[2000:200_000]).ids
    with ExitStack() as stack:
        running = {name: stack.enter_context(bench.Apart(*x)) for name, x in makers.items()}
        stepping(running, ids)
        if model.context_window > LONG_PROMPT:
            long_context(running, ids)
        speculating(running, tokenizer, prose)


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("models", nargs="*", default=[bench.GPT2, bench.SMOL])
    parser.add_argument("--beside", metavar="COMMIT", action="append", default=[])
    parser.add_argument("--others", action="store_true", help="add KerasHub and bfloat16")
    parser.add_argument("--exports", type=Path, help="a folder that keeps them for the next run")
    flags = parser.parse_args()
    bench.print_machine()
    for repo in flags.models:
        with tempfile.TemporaryDirectory() as scratch:
            home = (flags.exports or Path(scratch)).resolve() / Path(repo).name
            benchmark(repo, home, bench.corpora(flags.share)["prose"], flags)


if __name__ == "__main__":
    main()
