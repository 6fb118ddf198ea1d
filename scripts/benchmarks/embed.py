"""`embed` on short sentences of mixed length, beside ONNX Runtime, Transformers and KerasHub.

Needs `pip install onnxruntime torch`. All of them go from text to the mean of the last hidden
state, in float32. Each has a process of its own, and they take turns, so that a change in the
machine's speed reaches them all.
"""

import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import common as bench
import numpy as np

from tfexport import Client

Embed = Callable[[list[str]], np.ndarray]

# For each batch size, the batches of one turn.
SHAPES = {1: 16, 32: 1}
# Where a model's float32 ONNX graph is published.
ONNX = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}


def ours(repo: str, home: str) -> Embed:
    client = Client(home)
    return lambda texts: np.array([row.embedding for row in client.embed(texts)])


def keras_hub_predict(repo: str, home: str) -> Embed:
    import keras_hub

    # Its preprocessor pads to a fixed length.
    task = keras_hub.models.TextEmbedder.from_preset(f"hf://{repo}", normalize=False)
    return lambda texts: task.predict(texts, batch_size=len(texts), verbose=0)


def transformers_on_torch(repo: str, home: str) -> Embed:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModel.from_pretrained(repo, dtype=torch.float32)

    @torch.inference_mode()
    def embed(texts: list[str]) -> np.ndarray:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        return ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()

    return embed


def onnx_runtime(repo: str, home: str) -> Embed:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.enable_padding()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX[repo], "onnx/model.onnx"))
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def embed(texts: list[str]) -> np.ndarray:
        rows = tokenizer.encode_batch(texts)
        inputs = {k: np.array([getattr(row, name) for row in rows]) for k, name in names.items()}
        mask = inputs["attention_mask"][..., None].astype(np.float32)
        return (session.run(None, inputs)[0] * mask).sum(1) / mask.sum(1)

    return embed


PEERS = {
    "tfexport": ours,
    "ONNX Runtime": onnx_runtime,
    "Transformers": transformers_on_torch,
    "KerasHub": keras_hub_predict,
}


def sentences(prose: str) -> list[str]:
    found = re.findall(r"(?<=\. )[A-Z][a-z,' ]+\.", " ".join(prose.split()))
    short = sorted({sentence for sentence in found if 4 <= len(sentence.split()) <= 24})
    return random.Random(0).sample(short, len(short))


def compare(
    peers: dict[str, bench.Apart], texts: list[str], size: int, rounds: int
) -> list[list[str]]:
    times: dict[str, list[float]] = {name: [] for name in peers}
    first, generator = {}, random.Random(size)
    for turn in range(rounds + 1):
        batches = [generator.sample(texts, size) for _ in range(SHAPES[size])]
        for name, peer in peers.items():
            # The last peer's threads may still be spinning.
            time.sleep(0.1)
            # KerasHub takes long, and as long for any text, so fewer turns and batches will do.
            is_slow = name == "KerasHub"
            if turn <= 2 or not is_slow:
                times[name].append(statistics.mean(peer.times(batches[:4] if is_slow else batches)))
            if not turn:
                first[name] = peer.timed(batches[0])[1]
    rows = []
    for name, own in times.items():
        # The first turn compiles.
        ratios = [theirs / mine for theirs, mine in zip(own, times["tfexport"], strict=False)][1:]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        gap = np.abs(first[name] - first["tfexport"]).max()
        cells = f"{statistics.median(own[1:]) * 1e3:.1f}", f"{statistics.median(ratios):.2f}"
        rows.append([name, *cells, spread, f"{gap:.0e}"])
    return rows


def benchmark(repo: str, home: str, texts: list[str], rounds: int) -> None:
    if not Path(home).exists():
        command = [sys.executable, "-m", "tfexport", repo, home]
        subprocess.run(command, check=True, capture_output=True)
    with ExitStack() as stack:
        peers = {
            name: stack.enter_context(bench.Apart(make, repo, home))
            for name, make in PEERS.items()
            if make is not onnx_runtime or repo in ONNX
        }
        header = ["", "ms a batch", "tfexport ×", "over the turns", "largest difference"]
        for size in SHAPES:
            bench.print_table(f"{repo}, batch {size}", header, compare(peers, texts, size, rounds))


def main() -> None:
    parser = bench.arguments(__doc__)
    models = ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"]
    parser.add_argument("models", nargs="*", default=models)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--exports", help="a folder in which to keep the exports between runs")
    flags = parser.parse_args()
    bench.print_machine()
    texts = sentences(bench.corpora(flags.share)["prose"])
    print(f"{len(texts)} sentences of 4 to 24 words")
    for repo in flags.models:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(repo, f"{flags.exports or scratch}/{Path(repo).name}", texts, flags.rounds)


if __name__ == "__main__":
    main()
