"""The tokenizers that `tokenizing.py` runs, each on one thread.

Each imports its own library, so that its process holds no other.
"""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import common as bench
from tokenizers import Tokenizer

Encode = Callable[[list[str]], Any]
# Each takes the text of a tokenizer.json.
Peer = Callable[[str], Encode]

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["RAYON_NUM_THREADS"] = "1"
os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = "1"


def export(folder: Path) -> Encode:
    import tensorflow as tf

    from tfexport.client.runtime.session import ModelSession
    from tfexport.format.payloads import request

    # -1 runs the ops in the calling thread.
    model = ModelSession(folder, tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1))
    model.warm_up()
    return lambda texts: model.call("tokenize", request("tokenize", texts))


def keras_graph() -> Encode:
    import keras_hub
    import tensorflow as tf

    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(f"hf://{bench.GPT2}")
    graph = tf.function(tokenizer, input_signature=[tf.TensorSpec([None], tf.string)])
    graph(tf.constant(["warm up"]))
    return lambda texts: graph(tf.constant(texts))


def tiktoken(ranks: dict[bytes, int], pattern: str) -> Encode:
    from tiktoken import Encoding

    encoding = Encoding("peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return lambda texts: [encoding.encode_ordinary(text) for text in texts]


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
