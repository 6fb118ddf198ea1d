"""The graph traced from PyTorch, beside the tuned graph and PyTorch itself, on MiniLM and SmolLM2.

It needs the extra `torch`. Each runtime has a process of its own, and they take turns.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import common as bench
import generation_peers
import numpy as np

import tfexport

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GRAPHS, NEW_TOKENS = ("traced", "tuned"), 32
SENTENCE = "The ferry leaves at seven, unless the fog is too thick."


def exported(repo: str, home: Path, signature: str) -> dict[str, Path]:
    for graph in GRAPHS:
        # Speculation would copy the repeated sentence, and so hide the cost of a step.
        options = "--graph", graph, "--signatures", signature, "--no-speculation"
        command = sys.executable, "-m", "tfexport", repo, home / graph, *options
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return {graph: home / graph for graph in GRAPHS}


def served_embedder(out: Path) -> Callable[..., Any]:
    return tfexport.Client(out).encode


def pytorch_embedder() -> Callable[..., Any]:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM).encode


def pytorch_generator() -> Callable[..., Any]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(bench.SMOL, dtype=torch.float32)

    def generate(prompts: list[list[int]], count: int) -> Any:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts])
        output = model.generate(ids, attention_mask=ids > 0, max_new_tokens=count, do_sample=False)
        return output[:, width:].tolist()

    return generate


def compare(title: str, makers: dict[str, Any], cases: dict[str, Sequence[Any]]) -> None:
    """Each case has the arguments of each round. The first round only warms up."""
    rows = []
    with ExitStack() as stack:
        peers = [stack.enter_context(bench.Apart(*make)) for make in makers.values()]
        for label, rounds in cases.items():
            turns = [[peer.timed(*given) for peer in peers] for given in rounds][1:]
            for _, answer in turns[0]:
                np.testing.assert_allclose(answer, turns[0][-1][1], atol=1e-4)
            times = [statistics.median(turn[i][0] for turn in turns) for i in range(len(peers))]
            rows.append([label, *(f"{1e3 * t:,.0f}" for t in times), f"{times[1] / times[0]:.2f}"])
    bench.print_table(f"{title}: median ms", ["", *makers, "Traced over tuned, in speed"], rows)


def embedding(home: Path) -> None:
    makers = {graph: (served_embedder, x) for graph, x in exported(MINILM, home, "encode").items()}
    texts = [" ".join([SENTENCE] * (1 + row % 4)) for row in range(32)]
    cases = {"1 sentence": [(texts[:1],)] * 60, "32 texts": [(texts,)] * 12}
    compare("all-MiniLM-L6-v2", makers | {"PyTorch": (pytorch_embedder,)}, cases)


def generating(home: Path) -> None:
    outs = exported(bench.SMOL, home, "generate_ids")
    makers = {graph: (generation_peers.tfexport, bench.SMOL, out) for graph, out in outs.items()}
    (ids,) = tfexport.Client(outs["tuned"]).tokenize([" ".join([SENTENCE] * 60)])

    def rounds(lengths: Sequence[int]) -> list[Any]:
        # Each prompt starts with a token of its own, so that the tuned graph resumes none.
        first = 1000 + sum(lengths) * 10
        return [
            ([[first + 10 * turn + i, *ids[: n - 1]] for i, n in enumerate(lengths)], NEW_TOKENS)
            for turn in range(4)
        ]

    cases = {
        "1 × 32 tokens": rounds([32]),
        "1 × 512": rounds([512]),
        "8 × 32": rounds([32] * 8),
        "8 of 32 to 88": rounds(range(32, 96, 8)),
    }
    compare(f"SmolLM2, {NEW_TOKENS} new tokens", makers | {"PyTorch": (pytorch_generator,)}, cases)


def main() -> None:
    jobs = {"embedding": embedding, "generating": generating}
    bench.run_jobs(__doc__, jobs)


if __name__ == "__main__":
    main()
