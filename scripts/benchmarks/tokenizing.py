"""`tokenize` beside tiktoken, Hugging Face tokenizers and KerasHub's graph, on one thread.

Run it in the environment of scripts/test.py, which has the vocabularies. OpenVINO Tokenizers
(with transformers) and gigatoken join in if they are installed.
"""

import operator
import random
import statistics
import string
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import common as bench
import tokenizer_peers as peers

MODES: dict[str, tuple[Any, ...]] = {
    "GPT-2": ("preset", "tf-data", "original"),
    "Llama 3": ("preset", "original"),
    "Qwen": ("preset", "original"),
    "BERT uncased": ("preset", "original"),
    "T5": ("preset", "original"),
    "XLM-R": ("preset", "original"),
}
REPOS = {
    "BERT uncased": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}
ROUNDS = 5


Ours = dict[str, bench.Apart]


def prepare(name: str, home: Path) -> tuple[str, dict[bytes, int], str]:
    """Exports each mode. Returns the tokenizer.json, and tiktoken's ranks and pattern for BPE."""
    from tiktoken_ext.openai_public import r50k_pat_str

    import tfexport
    from tests.support import families, vocabularies
    from tfexport.tokenizer.alphabet import unspell

    tokenizer, file = families.keras_tokenizer(name), families.FAMILIES[name][1]()
    if repo := REPOS.get(name):
        tfexport.export(tokenizer, home / "preset", match="preset")
        tfexport.export(repo, home / "original", tokenizer_only=True)
        return file, {}, ""
    for match in MODES[name]:
        tfexport.export(tokenizer, home / match, match=match)
    if name == "GPT-2":
        entries = tokenizer.vocabulary.items()
        return file, {unspell(piece): id_ for piece, id_ in entries if id_ < 50256}, r50k_pat_str
    key = name.lower().replace(" ", "")
    return file, vocabularies.ranks_of(key), vocabularies.pattern_of(key)


def throughput(name: str, stateless: Ours, file: str, corpora: dict[str, str]) -> None:
    """The peers take turns corpus by corpus, so that a drift in the machine's speed hits all."""
    rates: dict[str, dict[str, list[float]]] = {}

    def measure(label: str, peer: bench.Apart, corpus: str) -> None:
        batches = bench.batches(corpora[corpus])[:2]
        sizes = (len("".join(batch).encode()) / 1e6 for batch in batches)
        own = rates.setdefault(label, {}).setdefault(corpus, [])
        own += map(operator.truediv, sizes, peer.times(batches))

    for _ in range(ROUNDS):
        with ExitStack() as stack:
            # The corpora share few words, so one new cache a round keeps the text unseen.
            makers = peers.with_caches().items()
            cached = {label: stack.enter_context(bench.Apart(make, file)) for label, make in makers}
            for corpus in corpora:
                for label, peer in (stateless | cached).items():
                    measure(label, peer, corpus)
    base = "tiktoken" if "tiktoken" in rates else "tokenizers"
    medians = [[statistics.median(rates[peer][corpus]) for peer in rates] for corpus in corpora]
    ratios = [
        [statistics.median(map(operator.truediv, own[x], rates[base][x])) for own in rates.values()]
        for x in corpora
    ]
    rows = [
        [corpus, *map("{:.2f} ({:.2f}×)".format, *cells)]
        for corpus, *cells in zip(corpora, medians, ratios, strict=True)
    ]
    for label, pick in (("median", statistics.median), ("worst", min)):
        rows.append([label, *(f"{pick(column):.2f}×" for column in zip(*ratios, strict=True))])
    bench.print_table(f"{name}: MB/s (× {base})", ["", *rates], rows)


def latency(ours: Ours, prose: str) -> None:
    texts = bench.short_texts(prose, 1000)
    requests = [[text] for text in texts]
    each: dict[str, list[float]] = {}
    with bench.Apart(peers.keras_graph) as keras:
        # Give the cache the prose, so that it misses little but the new word.
        keras.times([[text[:189] for text in texts]])
        for start in range(0, len(requests), 100):
            for name, peer in (ours | {"KerasHub's graph": keras}).items():
                each.setdefault(name, []).extend(peer.times(requests[start : start + 100]))
    times = {name: statistics.median(own) for name, own in each.items()}
    slowest = times["KerasHub's graph"]
    rows = [[name, f"{time * 1e3:.2f}", f"{slowest / time:.1f}"] for name, time in times.items()]
    bench.print_table("200 bytes with an unseen word", ["", "ms", "× KerasHub's graph"], rows)


def scaling(ours: Ours, prose: str) -> None:
    letters = "".join(filter(str.isalpha, prose.encode("ascii", "ignore").decode())).lower()
    digits = "".join(random.Random(0).choices(string.digits, k=10**6))
    shapes = {"one letter": "a", "one word": letters, "digits": digits, "dashes": "-"}
    shapes |= {"combining marks": "\u0301", "spaces": " ", "no space": "".join(prose.split())}
    shapes |= {"prose in one row": prose}

    def megabyte(unit: str) -> str:
        return (unit.encode() * (10**6 // len(unit) + 1))[: 10**6].decode(errors="ignore")

    def seconds(rows: list[str]) -> list[float]:
        return [min(peer.times([rows] * 2)) for peer in ours.values()]

    text = megabyte(prose)
    plain = seconds([text[at : at + bench.PIECE] for at in range(0, len(text), bench.PIECE)])
    rows = [["prose in rows", *(f"{own * 1e3:.0f}" for own in plain)]]
    for shape, unit in shapes.items():
        pairs = zip(seconds([megabyte(unit)]), plain, strict=True)
        rows.append([shape, *(f"{own * 1e3:.0f} ({own / base:.1f}×)" for own, base in pairs)])
    bench.print_table("ms for 1 MB (× prose in rows)", ["", *ours], rows)


def benchmark(name: str, home: Path, corpora: dict[str, str]) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        file, ranks, pattern = pool.submit(prepare, name, home).result()
    with ExitStack() as stack:
        ours = {
            f"tfexport {match}": stack.enter_context(bench.Apart(peers.export, home / match / "1"))
            for match in MODES[name]
        }
        stateless = dict(ours)
        if ranks:
            stateless["tiktoken"] = stack.enter_context(bench.Apart(peers.tiktoken, ranks, pattern))
        throughput(name, stateless, file, corpora)
        scaling(ours, corpora["prose"])
        if name == "GPT-2":
            latency(ours, corpora["prose"])


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("--only", choices=MODES, action="append", help="a vocabulary")
    flags = parser.parse_args()
    corpora = bench.corpora(flags.share)
    bench.print_machine()
    for name in flags.only or MODES:
        with tempfile.TemporaryDirectory() as home:
            benchmark(name, Path(home), corpora)


if __name__ == "__main__":
    main()
