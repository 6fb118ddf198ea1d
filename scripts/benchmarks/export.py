"""The time and memory of an export, and the speed of what it wrote, beside an earlier commit.

The jobs are the main one, a seeded checkpoint shaped like Llama 3.2 1B, and any Hugging Face name.
Downloads are not timed. Version 0.1.0 needs 20 GB of memory for the large job.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import common as bench
import ml_dtypes
import numpy as np
import psutil
from safetensors.numpy import save_file

from tfexport.format.manifest import Manifest
from tfexport.format.payloads import request
from tfexport.sources import hubs

ROOT = Path(__file__).resolve().parents[2]
LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072, "tie_word_embeddings": True, "rope_theta": 500000.0,
    "bos_token_id": 128000, "eos_token_id": 128001,
    "rope_scaling": {
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}  # fmt: skip
SENTENCE = "The ferry leaves at seven, unless the fog is too thick. "
CALLS = {
    "`generate`, 1 row": ("generate", [SENTENCE], {"max_new_tokens": 32}),
    "`generate`, 8 rows": ("generate", [SENTENCE] * 8, {"max_new_tokens": 32}),
    "`generate`, a long prompt": ("generate", [SENTENCE * 36], {"max_new_tokens": 1}),
    "`embed`, 1 row": ("embed", [SENTENCE], {}),
    "`embed`, 32 rows": ("embed", [SENTENCE * (1 + row % 3) for row in range(32)], {}),
}
ROUNDS = 9


def write_llama(folder: Path) -> Path:
    from tests.support import vocabularies

    width, inner, keys = LLAMA["hidden_size"], LLAMA["intermediate_size"], 8 * 64
    block = {f"self_attn.{x}_proj": (keys if x in "kv" else width, width) for x in "qkvo"}
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    block |= {"mlp.down_proj": (width, inner)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(16) for name, shape in block.items()}
    shapes |= {"embed_tokens": (LLAMA["vocab_size"], width), "norm": (width,)}
    draw = np.random.default_rng(0).standard_normal
    tensors = {
        f"model.{name}.weight": (draw(shape, np.float32) * 0.02 + (len(shape) == 1)).astype(
            ml_dtypes.bfloat16
        )
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    vocabularies.published("llama3").save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 131072}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return folder


def export(code: Path, source: str, out: Path) -> tuple[float, int]:
    """The seconds, and the peak memory of all its processes together."""
    start, peak = time.perf_counter(), 0
    job = psutil.Popen(
        [sys.executable, "-P", "-m", "tfexport", source, out],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": str(code)},
    )
    while job.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (job, *job.children(True))))
        time.sleep(0.05)
    if job.returncode:
        sys.exit(job.returncode)
    return time.perf_counter() - start, peak


def served(version: Path) -> Callable[..., Any]:
    from tfexport.client.runtime.session import ModelSession, disable_xla

    disable_xla()
    return ModelSession(version).call


def compare_calls(versions: list[Path]) -> list[list[str]]:
    """The exports take turns, so that a change in the machine's speed reaches them all."""
    rows, offered = [], Manifest.read(versions[0]).signatures
    with ExitStack() as stack:
        peers = [stack.enter_context(bench.Apart(served, version)) for version in versions]
        for label, (name, texts, options) in CALLS.items():
            if name in offered:
                given = name, request(name, texts, **options)
                # The first round prepares the signature.
                times = [[peer.timed(*given)[0] for peer in peers] for _ in range(ROUNDS + 1)][1:]
                medians = (f"{1e3 * statistics.median(t):.1f}" for t in zip(*times, strict=True))
                ratio = statistics.median(turn[0] / turn[-1] for turn in times)
                rows.append([label, *medians, f"{ratio:.2f}"])
    return rows


def benchmark(job: str, codes: dict[str, Path], home: Path) -> None:
    if job == "large":
        source = str(write_llama(home / "llama"))
    else:
        source = "gpt2_base_en" if job == "main" else job
        hubs.hugging_face(bench.GPT2 if job == "main" else job, with_weights=True)
    rows, versions = [], [home / f"out{number}/1" for number in range(len(codes))]
    for (name, code), version in zip(codes.items(), versions, strict=True):
        seconds, peak = export(code, source, version.parent)
        size = sum(path.stat().st_size for path in version.rglob("*"))
        rows.append([name, f"{seconds:.0f}", f"{peak / 1e9:.2f}", f"{size / 1e9:.2f}"])
    bench.print_table(job, ["", "seconds", "peak GB, all processes", "export GB"], rows)
    if job != "large":
        bench.print_table("Milliseconds a call", ["", *codes, "ratio"], compare_calls(versions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["main", "large"])
    parser.add_argument("--beside", metavar="COMMIT", help="run each job at this commit too")
    flags, codes = parser.parse_args(), {"this tree": ROOT}
    bench.print_machine()
    with tempfile.TemporaryDirectory() as folder:
        if commit := flags.beside:
            codes[commit] = Path(folder, "code")
            subprocess.run(["git", "clone", "--quiet", ROOT, codes[commit]], check=True)
            subprocess.run(["git", "checkout", "--quiet", commit], cwd=codes[commit], check=True)
        for job in flags.jobs:
            (home := Path(folder, "job")).mkdir()
            benchmark(job, codes, home)
            shutil.rmtree(home)


if __name__ == "__main__":
    main()
