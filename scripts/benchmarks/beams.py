"""Four beams on t5-small, beside Transformers and CTranslate2 in float32.

It needs the extra `torch`, and `pip install ctranslate2`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import common as bench

from tfexport.sources.references.hard_texts import PASSAGE

T5 = "google-t5/t5-small"
BEAMS, NEW_TOKENS, ROUNDS = 4, 48, 5
Generate = Callable[[list[str]], list[list[int]]]


def served(home: Path) -> Generate:
    import tfexport

    client = tfexport.Client(home / "out")
    options = {"num_beams": BEAMS, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return lambda texts: [row.token_ids for row in client.generate(texts, **options)]


def transformers(home: Path) -> Generate:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(T5), AutoTokenizer.from_pretrained(T5)
    options = {"num_beams": BEAMS, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def generate(texts: list[str]) -> list[list[int]]:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model.generate(**inputs, **options)[:, 1:].tolist()

    return generate


def ctranslate2(home: Path) -> Generate:
    import ctranslate2
    from transformers import AutoTokenizer

    folder = str(home / "ctranslate2")
    ctranslate2.converters.TransformersConverter(T5).convert(folder, quantization="float32")
    model = ctranslate2.Translator(folder, compute_type="float32", intra_threads=os.cpu_count())
    tokenizer = AutoTokenizer.from_pretrained(T5)
    lengths = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}

    def generate(texts: list[str]) -> list[list[int]]:
        pieces = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
        results = model.translate_batch(pieces, beam_size=BEAMS, **lengths)
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return generate


def main() -> None:
    bench.print_machine()
    words = PASSAGE.split() * 4
    texts = [f"summarize: {' '.join(words[9 * row :][:100])}" for row in range(8)]
    makers = {"tfexport": served, "Transformers": transformers, "CTranslate2": ctranslate2}
    rows = []
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = sys.executable, "-m", "tfexport", T5, home / "out", "--signatures", "complete"
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        peers = [stack.enter_context(bench.Apart(make, home)) for make in makers.values()]
        for batch in (1, 8):
            turns = [[peer.timed(texts[:batch]) for peer in peers] for _ in range(ROUNDS + 1)][1:]
            assert turns[0][0][1] == turns[0][1][1], "The ids differ from Transformers'."
            times = [statistics.median(turn[i][0] for turn in turns) for i in range(len(peers))]
            rows.append([batch, *(f"{1e3 * t:,.0f} ({t / times[0]:.2f})" for t in times)])
    title = f"{BEAMS} beams, {NEW_TOKENS} new tokens: ms, and tfexport's multiple of that speed"
    bench.print_table(title, ["Batch", *makers], rows)


if __name__ == "__main__":
    main()
