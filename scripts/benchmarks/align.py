"""`align` beside encoding with Hugging Face tokenizers and walking the offsets in Python."""

import os
import tempfile

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import common as bench
import tensorflow as tf
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tfexport
from tfexport.client.runtime.session import ModelSession
from tfexport.format.payloads import request

PAIR = (bench.GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct")
ROUNDS = 5


def walk(tokenizers: list[Tokenizer], text: str) -> list[tuple[int, int]]:
    """After how many tokens of each side every group closes."""
    student, teacher = ([end for _, end in t.encode(text).offsets] for t in tokenizers)
    closes, i, j = [], 0, 0
    while i < len(student) and j < len(teacher):
        ours, theirs = student[i], teacher[j]
        i, j = i + (ours <= theirs), j + (theirs <= ours)
        if ours == theirs:
            closes.append((i, j))
    return closes


def main() -> None:
    prose = bench.corpora(bench.arguments(__doc__).parse_args().share)["prose"]
    tf.config.threading.set_intra_op_parallelism_threads(1)
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1
    )
    bench.print_machine()
    with tempfile.TemporaryDirectory() as home:
        report = tfexport.export(PAIR[0], home, teacher=PAIR[1], tokenizer_only=True)
        model = ModelSession(report.path, config)
        model.warm_up()
    files = [hf_hub_download(repo, "tokenizer.json") for repo in PAIR]
    rows = []
    for size in (20_000, 200_000, 1_000_000):
        text = (prose * 2)[:size]
        reply = model.call("align", by_text := request("align", [text]))
        by_ids = request("align_ids", [(reply["student_ids"][0], reply["teacher_ids"][0])])
        rounds = [
            (
                bench.seconds(model.call, "align", by_text),
                bench.seconds(model.call, "align_ids", by_ids),
                # New tokenizers each time, so that their caches have not seen the text.
                bench.seconds(walk, list(map(Tokenizer.from_file, files)), text),
            )
            for _ in range(ROUNDS)
        ]
        times = [sorted(column)[ROUNDS // 2] for column in zip(*rounds, strict=True)]
        rows.append([f"{size:,}", *(f"{t * 1e3:.1f}" for t in times), f"{times[2] / times[0]:.1f}"])
    header = ["characters", "align ms", "align_ids ms", "tokenizers and Python ms", "align ×"]
    bench.print_table("GPT-2 against SmolLM2, one thread", header, rows)


if __name__ == "__main__":
    main()
