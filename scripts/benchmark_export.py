"""The time, memory and size of `python -m tfexport gpt2_base_en out/`, after the download."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import benchmarking as bench
import psutil

from tfexport.loaders import hubs


def main() -> None:
    weights = (
        (hubs.hugging_face(bench.GPT2, with_weights=True) / "model.safetensors").stat().st_size
    )
    bench.print_machine()
    with tempfile.TemporaryDirectory() as out:
        start, peak = time.perf_counter(), 0
        job = psutil.Popen(
            [sys.executable, "-m", "tfexport", "gpt2_base_en", out], stdout=subprocess.DEVNULL
        )
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (job, *job.children(True))))
            time.sleep(0.05)
        elapsed = time.perf_counter() - start
        if job.returncode:
            sys.exit(job.returncode)
        size = sum(path.stat().st_size for path in Path(out).rglob("*"))
    header = ["seconds", "peak GB, all processes", "export MB", "checkpoint MB"]
    row = [f"{elapsed:.0f}", f"{peak / 1e9:.2f}", f"{size / 1e6:.0f}", f"{weights / 1e6:.0f}"]
    bench.print_table("The main job", header, [row])


if __name__ == "__main__":
    main()
