"""`encode` and `classify` on short texts, beside ONNX Runtime, Transformers and earlier commits.

Needs `pip install onnxruntime onnx torch`. All of them go from text to the answer, in float32. Each
has a process of its own, and they take turns, so that a change in the machine's speed reaches all.
"""

import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import common as bench
import numpy as np

from tfexport.format.payloads import request

Answer = Callable[[list[str]], np.ndarray]

# For each batch size, the batches of one turn.
SHAPES = {1: 24, 32: 2}
MODELS = {
    "encode": "sentence-transformers/all-MiniLM-L6-v2",
    "classify": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def ours(signature: str, out: Path) -> Answer:
    call, output = bench.served(out), {"encode": "embedding", "classify": "logits"}[signature]
    return lambda texts: call(signature, request(signature, texts))[output]


def from_text(signature: str, model: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Answer:
    """Puts a tokenizer before `model`, and for `encode` the pooling after it."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[signature], "tokenizer.json"))
    tokenizer.enable_padding()

    def answer(texts: list[str]) -> np.ndarray:
        rows = tokenizer.encode_batch(texts)
        inputs = {k: np.array([getattr(row, name) for row in rows]) for k, name in INPUTS.items()}
        output = model(inputs)
        if signature == "classify":
            return output
        total = (output * inputs["attention_mask"][..., None].astype(np.float32)).sum(1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    return answer


def torch_model(signature: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    kind = "AutoModel" if signature == "encode" else "AutoModelForSequenceClassification"
    return getattr(transformers, kind).from_pretrained(MODELS[signature])


def transformers_on_torch(signature: str, home: Path) -> Answer:
    import torch

    model = torch.inference_mode()(torch_model(signature).forward)
    return from_text(
        signature, lambda x: model(**{k: torch.from_numpy(x[k]) for k in x})[0].numpy()
    )


def onnx_runtime(signature: str, home: Path) -> Answer:
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx_file(signature, home))
    return from_text(signature, lambda inputs: session.run(None, inputs)[0])


def onnx_file(signature: str, home: Path) -> str:
    """The embedder's published graph, or the classifier as PyTorch exports it."""
    if signature == "encode":
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    import torch

    model, file = torch_model(signature), str(home / "classifier.onnx")
    model.set_attn_implementation("eager")
    sample = {name: torch.ones(2, 9, dtype=torch.int64) for name in INPUTS}
    axes = {name: {0: "rows", 1: "tokens"} for name in INPUTS}
    torch.onnx.export(
        model, (), file, kwargs=sample, input_names=list(INPUTS), dynamic_axes=axes, dynamo=False
    )
    return file


def sentences(prose: str) -> list[str]:
    found = re.findall(r"(?<=\. )[A-Z][a-z,' ]+\.", " ".join(prose.split()))
    short = sorted({sentence for sentence in found if 4 <= len(sentence.split()) <= 24})
    return random.Random(0).sample(short, len(short))


def compare(
    peers: dict[str, bench.Apart], texts: list[str], size: int, rounds: int
) -> list[list[str]]:
    times: dict[str, list[float]] = {name: [] for name in peers}
    generator = random.Random(size)
    first = {name: peer.timed(texts[:size])[1] for name, peer in peers.items()}
    for _ in range(rounds):
        batches = [generator.sample(texts, size) for _ in range(SHAPES[size])]
        for name, peer in peers.items():
            # The last peer's threads may still be spinning.
            time.sleep(0.05)
            times[name].append(1e3 * statistics.mean(peer.times(batches)))
    medians = {name: statistics.median(own) for name, own in times.items()}
    gaps = {name: np.abs(answer - first["tfexport"]).max() for name, answer in first.items()}
    return [
        [name, f"{ms:.1f}", f"{ms / medians['tfexport']:.2f}", f"{gaps[name]:.0e}"]
        for name, ms in medians.items()
    ]


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("signatures", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--beside", metavar="COMMIT", action="append", default=[])
    parser.add_argument("--exports", type=Path, help="a folder that keeps them for the next run")
    flags = parser.parse_args()
    bench.print_machine()
    texts = sentences(bench.corpora(flags.share)["prose"])
    print(f"{len(texts)} sentences of 4 to 24 words")
    for signature in flags.signatures:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            home = (flags.exports or Path(scratch)).resolve()
            codes = {"tfexport": bench.ROOT} | {x: bench.code_at(x, home) for x in flags.beside}
            makers = {
                name: (
                    ours,
                    signature,
                    bench.exported(code, MODELS[signature], home / f"{signature}-{name}"),
                )
                for name, code in codes.items()
            }
            makers["ONNX Runtime"] = onnx_runtime, signature, home
            makers["Transformers"] = transformers_on_torch, signature, home
            peers = {name: stack.enter_context(bench.Apart(*x)) for name, x in makers.items()}
            header = ["", "ms a batch", "tfexport's multiple", "largest difference"]
            for size in SHAPES:
                rows = compare(peers, texts, size, flags.rounds)
                bench.print_table(f"{signature}, {MODELS[signature]}, batch {size}", header, rows)


if __name__ == "__main__":
    main()
