"""The time and memory of an export, and a server's time to load it, beside earlier commits.

The jobs are the main one, a seeded checkpoint shaped like Llama 3.2 1B, and any Hugging Face name.
Downloads are not timed. The load is timed if tensorflow_model_server is on PATH.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import common as bench
import ml_dtypes
import numpy as np
import psutil
from safetensors.numpy import save_file

from tfexport.serve.config import BINARY
from tfexport.sources import hubs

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
# An export prints a line that starts with each of these as it gets there.
PHASES = "Reading the weights", "Compiling", "Writing", "Running the ref", "Loading", "Verifying"
LOADS = 3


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


def export(code: Path, source: str, out: Path) -> list[tuple[float, int]]:
    """For the start and each phase, its seconds and the peak memory of all processes together."""
    starts, peaks = [time.perf_counter()], [0]
    command = bench.export_command(code, source, out)
    job = psutil.Popen(**command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def watch() -> None:
        while job.poll() is None:
            with suppress(psutil.Error):
                size = sum(x.memory_info().rss for x in (job, *job.children(recursive=True)))
                peaks[-1] = max(peaks[-1], size)
            time.sleep(0.05)

    threading.Thread(target=watch).start()
    for line in job.stderr:
        if line.startswith(PHASES):
            starts.append(time.perf_counter())
            peaks.append(0)
    if job.wait():
        sys.exit(f"The export of {code} failed: {line}")
    return list(zip(np.diff([*starts, time.perf_counter()]), peaks, strict=True))


def load(out: Path) -> tuple[float, int]:
    """The seconds in which TF-Serving loads and warms up an export, and its peak memory."""
    flags = "--port=0", f"--grpc_socket_path={out}.sock", f"--model_base_path={out}"
    # The times come from its log, which common.py has turned off.
    env = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0"}
    with subprocess.Popen([BINARY, *flags], stderr=subprocess.PIPE, text=True, env=env) as server:
        next(line for line in server.stderr if "Reading SavedModel" in line)
        start = time.perf_counter()
        next(line for line in server.stderr if "Successfully loaded" in line)
        seconds = time.perf_counter() - start
        status = Path(f"/proc/{server.pid}/status").read_text()
        server.kill()
    return seconds, 1024 * int(status.partition("VmHWM:")[2].split()[0])


def benchmark(job: str, codes: dict[str, Path], home: Path) -> None:
    if job == "large":
        source = str(write_llama(home / "llama"))
    else:
        source = "gpt2_base_en" if job == "main" else job
        hubs.hugging_face(bench.GPT2 if job == "main" else job, with_weights=True)
    outs = {name: home / f"out{number}" for number, name in enumerate(codes)}
    rows = []
    for name, code in codes.items():
        phases = export(code, source, outs[name])
        total = sum(seconds for seconds, _ in phases), max(peak for _, peak in phases)
        cells = (f"{seconds:.0f} ({peak / 1e9:.2f})" for seconds, peak in (total, *phases))
        size = sum(path.stat().st_size for path in outs[name].rglob("*"))
        rows.append([name, f"{size / 1e6:,.0f}", *cells])
    header = ["", "export MB", "Whole", "Start", *PHASES]
    bench.print_table(f"{job}: seconds (peak GB of all processes)", header, rows)
    if shutil.which(BINARY):
        # The exports take turns, so that a change in the machine's speed reaches them all.
        turns = [
            [load(out) for out in outs.values()] for _ in range(1 if job == "large" else LOADS)
        ]
        rows = [
            [name, f"{statistics.median(x for x, _ in own):.1f}", f"{own[0][1] / 1e9:.2f}"]
            for name, *own in zip(outs, *turns, strict=True)
        ]
        bench.print_table("Load and warm-up on TF-Serving", ["", "seconds", "peak GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["main", "large"])
    parser.add_argument("--beside", metavar="COMMIT", action="append", default=[])
    flags = parser.parse_args()
    bench.print_machine()
    with tempfile.TemporaryDirectory() as folder:
        codes = {"this tree": bench.ROOT}
        codes |= {commit: bench.code_at(commit, Path(folder)) for commit in flags.beside}
        for job in flags.jobs:
            (home := Path(folder, "job")).mkdir()
            benchmark(job, codes, home)
            shutil.rmtree(home)


if __name__ == "__main__":
    main()
