"""`tokenize` beside tiktoken, Hugging Face tokenizers and KerasHub's graph, on one thread.

Run it in the environment of scripts/test.py, which has the vocabularies. OpenVINO Tokenizers
(with transformers) and gigatoken join in if they are installed.
"""

import operator
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import benchmarking as bench
import keras_hub
import tensorflow as tf
import tiktoken
import tokenizer_peers as peers
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizer_peers import Encode

import tfexport
from tests.support import families, vocabularies
from tfexport.archive.contract import request
from tfexport.runtime.session import Model
from tfexport.tokenizer.alphabet import unspell

MODES = {
    "GPT-2": ("preset", "tf-data", "original"),
    "Llama 3": ("preset", "original"),
    "Qwen": ("preset", "original"),
}
ROUNDS = 3


def loaded(folder: Path) -> Encode:
    # -1 runs the ops in the calling thread.
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1
    )
    model = Model(folder, config)
    model.warm_up()
    return lambda texts: model.call("tokenize", request("tokenize", texts))


def exported(home: Path, name: str, match: Any) -> Encode:
    return loaded(tfexport.export(families.keras_tokenizer(name), home, match=match).path)


def keras_graph() -> Encode:
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(f"hf://{bench.GPT2}")
    graph = tf.function(tokenizer, input_signature=[tf.TensorSpec([None], tf.string)])
    graph(tf.constant(["warm up"]))
    return lambda texts: graph(tf.constant(texts))


def tiktoken_peer(name: str) -> Encode:
    if name == "GPT-2":
        entries = families.keras_tokenizer(name).vocabulary.items()
        ranks, pattern = {unspell(p): id_ for p, id_ in entries if id_ < 50256}, r50k_pat_str
    else:
        key = name.lower().replace(" ", "")
        ranks, pattern = vocabularies.ranks_of(key), vocabularies.pattern_of(key)
    peer = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return lambda texts: [peer.encode_ordinary(text) for text in texts]


def throughput(name: str, ours: dict[str, Encode], corpora: dict[str, str]) -> None:
    """The peers take turns batch by batch, so that a drift in the machine's speed hits them all."""
    stateless, file = ours | {"tiktoken": tiktoken_peer(name)}, families.FAMILIES[name][1]()
    rates: dict[str, dict[str, list[float]]] = {}

    def measure(peer: str, encode: Encode, corpus: str, batch: list[str]) -> None:
        rate = sum(len(text.encode()) for text in batch) / 1e6 / bench.seconds(encode, batch)
        rates.setdefault(peer, {}).setdefault(corpus, []).append(rate)

    for _ in range(ROUNDS):
        # The corpora share few words, so one new cache a round keeps the text unseen.
        cached = {peer: make(file) for peer, make in peers.with_caches().items()}
        for corpus, text in corpora.items():
            for batch in bench.batches(text):
                for peer, encode in (stateless | cached).items():
                    measure(peer, encode, corpus, batch)
    if name == "GPT-2":
        for corpus, text in corpora.items():
            measure("KerasHub's graph", keras_graph(), corpus, bench.batches(text)[0])

    def cell(peer: str, corpus: str) -> str:
        own, *bases = (rates[p][corpus] for p in (peer, "tiktoken", "tokenizers"))
        ratios = (statistics.median(map(operator.truediv, own, base)) for base in bases)
        return "{:.2f} ({:.2f}×, {:.1f}×)".format(statistics.median(own), *ratios)

    rows = [[peer, *(cell(peer, corpus) for corpus in corpora)] for peer in rates]
    bench.print_table(f"{name}: MB/s (× tiktoken, × tokenizers)", ["", *corpora], rows)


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
    parser = bench.arguments(__doc__)
    parser.add_argument("--only", choices=MODES, action="append", help="a vocabulary")
    flags = parser.parse_args()
    corpora = bench.corpora(flags.share)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    bench.print_machine()
    for name in flags.only or MODES:
        with tempfile.TemporaryDirectory() as home:
            ours = {f"tfexport {m}": exported(Path(home, m), name, m) for m in MODES[name]}
        throughput(name, ours, corpora)
        if name == "GPT-2":
            latency(ours, corpora["prose"])
            scaling(ours, corpora["prose"])


if __name__ == "__main__":
    main()
