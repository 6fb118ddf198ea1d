"""`tokenize` beside Hugging Face tokenizers, tiktoken and KerasHub's graph, on one thread.

Needs `pip install tiktoken`.
"""

import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import benchmarking as bench
import keras_hub
import tensorflow as tf
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import Tokenizer

import tfexport
from tfexport.archive.contract import request
from tfexport.runtime.session import Model
from tfexport.tokenizer.alphabet import unspell

Encode = Callable[[list[str]], Any]
MODES = ("preset", "tf-data", "original")
ROUNDS = 5


def exported(home: Path, match: Any) -> Encode:
    report = tfexport.export(f"hf://{bench.GPT2}", home / match, match=match, tokenizer_only=True)
    # -1 runs the ops in the calling thread.
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1
    )
    model = Model(report.path, config)
    model.warm_up()
    return lambda texts: model.call("tokenize", request("tokenize", texts))


def keras_graph() -> Encode:
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(f"hf://{bench.GPT2}")
    graph = tf.function(tokenizer, input_signature=[tf.TensorSpec([None], tf.string)])
    graph(tf.constant(["warm up"]))
    return lambda texts: graph(tf.constant(texts))


def hugging_face() -> Encode:
    return Tokenizer.from_file(hf_hub_download(bench.GPT2, "tokenizer.json")).encode_batch_fast


def tiktoken_peer() -> Encode:
    vocabulary = Tokenizer.from_file(hf_hub_download(bench.GPT2, "tokenizer.json")).get_vocab()
    ranks = {unspell(piece): id_ for piece, id_ in vocabulary.items() if id_ < 50256}
    peer = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    return lambda texts: [peer.encode_ordinary(text) for text in texts]


def rate(encode: Encode, batches: list[list[str]]) -> float:
    size = sum(len(text.encode()) for batch in batches for text in batch)
    return size / 1e6 / sum(bench.seconds(encode, batch) for batch in batches)


def throughput(ours: dict[str, Encode], corpora: dict[str, str]) -> None:
    table: dict[str, list[str]] = {}
    stateless = ours | {"tiktoken": tiktoken_peer()}
    for text in corpora.values():
        batches = bench.batches(text)
        # Those with a cache are made anew, so that the text is unseen in every round.
        rounds = [
            {
                name: rate(f, batches)
                for name, f in (stateless | {"tokenizers": hugging_face()}).items()
            }
            for _ in range(ROUNDS)
        ]
        rates = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
        rates["KerasHub's graph"] = rate(keras_graph(), batches[:1])
        for name, value in rates.items():
            table.setdefault(name, []).append(f"{value:.2f} ({value / rates['tokenizers']:.2f}×)")
    rows = [[name, *cells] for name, cells in table.items()]
    bench.print_table("MB/s (× tokenizers), batches of 64 × 2,000 characters", ["", *corpora], rows)


def latency(ours: dict[str, Encode], prose: str) -> None:
    texts, keras = bench.short_texts(prose, 300), keras_graph()
    # Give the cache the prose, so that it misses little but the new word.
    keras([text[:189] for text in texts])
    times = {
        name: statistics.median(bench.seconds(encode, [text]) for text in texts)
        for name, encode in (ours | {"KerasHub's graph": keras}).items()
    }
    slowest = times["KerasHub's graph"]
    rows = [[name, f"{time * 1e3:.2f}", f"{slowest / time:.1f}"] for name, time in times.items()]
    bench.print_table("200 bytes with an unseen word", ["", "ms", "× KerasHub's graph"], rows)


def scaling(ours: dict[str, Encode], prose: str) -> None:
    letters = "".join(filter(str.isalpha, prose.encode("ascii", "ignore").decode())).lower()
    shapes = {
        "one letter": "a",
        "one word": letters,
        "spaces": " ",
        "no space": "".join(prose.split()),
    }
    rows = []
    for shape, unit in shapes.items():
        text, cells = unit * (10**6 // len(unit) + 1), []
        for encode in ours.values():
            timed = partial(bench.seconds, encode)
            small, large = (min(timed([text[:n]]) for _ in range(3)) for n in (10**5, 10**6))
            cells.append(f"{large * 1e3:.0f} ({large / small:.0f}×)")
        rows.append([shape, *cells])
    bench.print_table("ms for 1 MB (× the time for 100 KB)", ["", *ours], rows)


def main() -> None:
    corpora = bench.corpora(bench.arguments(__doc__).parse_args().share)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    bench.print_machine()
    with tempfile.TemporaryDirectory() as home:
        ours = {f"tfexport {match}": exported(Path(home), match) for match in MODES}
    throughput(ours, corpora)
    latency(ours, corpora["prose"])
    scaling(ours, corpora["prose"])


if __name__ == "__main__":
    main()
