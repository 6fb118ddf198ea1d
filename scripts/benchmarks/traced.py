"""The traced graph beside KerasHub in Python on GPT-2, and beside the tuned one too on bert-base.

Each runtime has a process of its own, and they take turns, so that a change in the machine's speed
reaches them all.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import common as bench
import generation_peers
import numpy as np

import tfexport

BERT = "google-bert/bert-base-uncased"
GRAPHS, NEW_TOKENS, ROUNDS = ("traced", "tuned"), 32, 3
SENTENCE = "The ferry leaves at seven, unless the fog is too thick."
Make = tuple[Any, ...]


def classifier() -> Any:
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    return keras_hub.models.TextClassifier.from_preset(f"hf://{BERT}", num_classes=2)


def exporter() -> Callable[..., Any]:
    model = classifier()
    return lambda out, graph: tfexport.export(model, out, graph=graph).path


def served_classifier(out: Path) -> Callable[..., Any]:
    client = tfexport.Client(out)
    return lambda texts: [row.logits for row in client.classify(texts)]


def keras_classifier() -> Callable[..., Any]:
    model = classifier()
    return lambda texts: model.predict(texts, verbose=0)


def compare(title: str, makers: dict[str, Make], cases: dict[str, tuple[Any, ...]]) -> None:
    """The last of `makers` is KerasHub, which the others must equal."""
    rows = []
    with ExitStack() as stack:
        peers = [stack.enter_context(bench.Apart(*make)) for make in makers.values()]
        for label, given in cases.items():
            # The first round compiles.
            turns = [[peer.timed(*given) for peer in peers] for _ in range(ROUNDS + 1)][1:]
            for _, answer in turns[0]:
                np.testing.assert_allclose(answer, turns[0][-1][1], atol=1e-3)
            times = [statistics.median(turn[i][0] for turn in turns) for i in range(len(peers))]
            rows.append([label, *(f"{1e3 * t:,.0f} ({times[-1] / t:.2f})" for t in times)])
    bench.print_table(f"{title}: ms, and times KerasHub's speed", ["", *makers], rows)


def generating(home: Path) -> None:
    """The tuned graph is left to generate.py, since it would resume these repeated prompts."""
    command = "-m", "tfexport", f"hf://{bench.GPT2}", home, "--graph", "traced"
    subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
    (ids,) = tfexport.Client(home).tokenize([" ".join([SENTENCE] * 60)])
    makers: dict[str, Make] = {"traced": (generation_peers.tfexport, bench.GPT2, home)}
    makers["KerasHub, XLA"] = generation_peers.keras_hub, bench.GPT2, home
    cases = {
        f"{batch} × {length} tokens": ([ids[row:][:length] for row in range(batch)], NEW_TOKENS)
        for batch, length in ((1, 16), (8, 16), (1, 512))
    }
    compare(f"GPT-2, {NEW_TOKENS} new tokens", makers, cases)


def classifying(home: Path) -> None:
    with bench.Apart(exporter) as exporting:
        made = {graph: exporting.timed(home / graph, graph)[1] for graph in GRAPHS}
    makers: dict[str, Make] = {graph: (served_classifier, out) for graph, out in made.items()}
    makers["KerasHub's `predict`"] = (keras_classifier,)
    texts = [" ".join([SENTENCE] * (1 + row % 3)) for row in range(8)]
    compare("bert-base", makers, {"1 sentence": (texts[:1],), "8 short texts": (texts,)})


def main() -> None:
    jobs = {"generating": generating, "classifying": classifying}
    bench.run_jobs(__doc__, jobs)


if __name__ == "__main__":
    main()
