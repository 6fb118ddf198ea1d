"""The tokenizers that `benchmark_tokenize.py` runs beside an export, each on one thread."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from tokenizers import Tokenizer

Encode = Callable[[list[str]], Any]
# Each takes the text of a tokenizer.json.
Peer = Callable[[str], Encode]

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["RAYON_NUM_THREADS"] = "1"


def hugging_face(file: str) -> Encode:
    return Tokenizer.from_str(file).encode_batch_fast


def openvino(file: str) -> Encode:
    # Its package reports usage unless told not to.
    os.environ["CI"] = "true"
    from openvino import Core
    from openvino_tokenizers import convert_tokenizer
    from transformers import PreTrainedTokenizerFast

    source = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(file))
    model = convert_tokenizer(source, add_special_tokens=False)
    compiled = Core().compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1})
    compiled(["warm up"])
    return compiled


def gigatoken(file: str) -> Encode:
    import gigatoken

    tokenizer = gigatoken.Tokenizer(Tokenizer.from_str(file))
    tokenizer.encode_batch(["warm up"])
    return tokenizer.encode_batch


def with_caches() -> dict[str, Peer]:
    """Those that are installed. They remember words, so each round needs new ones."""
    optional = {"openvino_tokenizers": openvino, "gigatoken": gigatoken}
    return {"tokenizers": hugging_face} | {k: peer for k, peer in optional.items() if find_spec(k)}
