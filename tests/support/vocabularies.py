"""Real vocabularies: from Hugging Face, and from the files in the publishers' own packages."""

import base64
import gzip
import json
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre

from tfexport.tokenizer.alphabet import ALPHABET, spell

_LLAMA3_TOKENS = ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id")
# For each tiktoken file: its package, its path, the source that states its pattern and the
# name of the pattern there, and its first special tokens.
TIKTOKEN = {
    "llama3": (
        *("llama-models", "llama_models/llama3/tokenizer.model"),
        *("llama_models/llama3/tokenizer.py", "pat_str"),
        [f"<|{name}|>" for name in _LLAMA3_TOKENS],
    ),
    "llama4": (
        *("llama-models", "llama_models/llama4/tokenizer.model"),
        *("llama_models/llama4/tokenizer.py", "O200K_PATTERN"),
        ["<|begin_of_text|>", "<|end_of_text|>"],
    ),
    "qwen": (
        *("dashscope", "dashscope/resources/qwen.tiktoken"),
        *("dashscope/tokenizers/qwen_tokenizer.py", "PAT_STR"),
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    ),
}


def packaged(package, path):
    return Path(distribution(package).locate_file(path))


def downloaded(repo, name):
    return Path(hf_hub_download(repo, name))


def ranks_of(name):
    lines = packaged(*TIKTOKEN[name][:2]).read_text().splitlines()
    return {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}


def pattern_of(name):
    package, _, source, variable, _ = TIKTOKEN[name]
    line = packaged(package, source).read_text().split(f"{variable} = r", 1)[1].split("\n")[0]
    return line[: line.rindex('"')].strip('"')


def as_bpe(ranks, first_id=0):
    """As Transformers converts a tiktoken file: every way to make a token is a merge."""
    merges = []
    for token in ranks:
        halves = [(token[:i], token[i:]) for i in range(1, len(token))]
        found = sorted((ranks[a], ranks[b], a, b) for a, b in halves if a in ranks and b in ranks)
        merges += [f"{spell(a)} {spell(b)}" for *_, a, b in found]
    return {spell(token): first_id + rank for token, rank in ranks.items()}, merges


@cache
def from_tiktoken(name):
    vocabulary, merges = as_bpe(ranks_of(name))
    special = {token: id_ for id_, token in enumerate(TIKTOKEN[name][4], len(vocabulary))}
    return vocabulary | special, merges


def published(name):
    """The `tokenizer.json` of a tiktoken vocabulary, as its publisher lays it out."""
    vocabulary, merges = from_tiktoken(name)
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=name != "qwen"))
    split = pre.Split(Regex(pattern_of(name)), "isolated")
    tokenizer.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    if name == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(TIKTOKEN[name][4])
    return tokenizer


def tekken():
    """Its vocabulary, merges and pattern."""
    file = packaged("mistral-common", "mistral_common/data/tekken_240911.json")
    content = json.loads(file.read_bytes())
    config = content["config"]
    first = config["default_num_special_tokens"]
    entries = content["vocab"][: config["default_vocab_size"] - first]
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in entries}
    vocabulary, merges = as_bpe(ranks, first)
    return vocabulary | {"<unk>": 0, "<s>": 1, "</s>": 2}, merges, config["pattern"]


def mistral_proto(version="tokenizer.model.v1"):
    return packaged("mistral-common", f"mistral_common/data/{version}").read_bytes()


def converted_proto(legacy):
    """Mistral's model as Transformers converts Llama 2's, in its older or its newer layout."""
    model = sentencepiece.SentencePieceProcessor(model_proto=mistral_proto())
    ids = {model.id_to_piece(id_): id_ for id_ in range(len(model))}
    halves = ((p[:i], p[i:]) for p in ids for i in range(1, len(p)) if ids[p] > 258)
    merges = [(a, b) for a, b in halves if a in ids and b in ids]
    merges.sort(key=lambda pair: -model.get_score(ids["".join(pair)]))
    bpe = models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(bpe)
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


@cache
def clip():
    file = packaged("open-clip-torch", "open_clip/bpe_simple_vocab_16e6.txt.gz")
    merges = gzip.decompress(file.read_bytes()).decode().split("\n")[1 : 49152 - 256 - 2 + 1]
    symbols = sorted(ALPHABET)
    pieces = [*symbols, *(symbol + "</w>" for symbol in symbols)]
    pieces += [merge.replace(" ", "") for merge in merges] + ["<|startoftext|>", "<|endoftext|>"]
    return {piece: id_ for id_, piece in enumerate(pieces)}, merges
