"""Each runtime of generate.py, as a function from prompts and a count to new ids."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common as bench
import numpy as np

Generate = Callable[[list[list[int]], int], list[list[int]]]


def tfexport(repo: str, home: Path) -> Generate:
    from tfexport.format.payloads import request

    call = bench.served(home)

    def generate(prompts: list[list[int]], count: int, options: Any = None) -> list[list[int]]:
        given = request("generate_ids", prompts, max_new_tokens=count, **(options or {}))
        reply = call("generate_ids", given)
        return [
            row[:size].tolist()
            for row, size in zip(reply["token_ids"], reply["length"], strict=True)
        ]

    return generate


def keras_hub(repo: str, home: Path) -> Generate:
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset(f"hf://{repo}", preprocessor=None)
    model.compile(sampler="greedy", jit_compile=True)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        padding = [(0, 0), (0, count)]
        ids = np.array(prompts, np.int32)
        inputs = {"token_ids": np.pad(ids, padding), "padding_mask": np.pad(ids >= 0, padding)}
        return model.generate(inputs, stop_token_ids=None)["token_ids"][:, -count:].tolist()

    return generate


def ctranslate2(repo: str, home: Path) -> Generate:
    import os

    import ctranslate2
    from transformers import AutoTokenizer

    folder = str(home / "ctranslate2")
    ctranslate2.converters.TransformersConverter(repo).convert(
        folder, quantization="float32", force=True
    )
    generator = ctranslate2.Generator(folder, compute_type="float32", intra_threads=os.cpu_count())
    pieces = AutoTokenizer.from_pretrained(repo).convert_ids_to_tokens

    def generate(prompts: list[list[int]], count: int, gives_times: bool = False) -> Any:
        """With `gives_times`, it returns the time of its start and then of each token."""
        options = {"max_length": count, "min_length": count, "include_prompt_in_result": False}
        times = [time.perf_counter()]
        if gives_times:
            options["callback"] = lambda _: times.append(time.perf_counter())
        results = generator.generate_batch([pieces(prompt) for prompt in prompts], **options)
        if gives_times:
            return times
        return [result.sequences_ids[0] for result in results]

    return generate
