"""Damages well-formed JSON at random, and says what its readers must make of the result."""

import base64
import copy
import json
from functools import cache
from types import SimpleNamespace

from tensorflow.core.framework import types_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support import families, texts
from tfexport.errors import InputError, ServerError
from tfexport.serve.frontend.json_tensors import parse_body, read_inputs
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reader import describe

ODD = [None, True, False, 0, 1, -1, 7, 2**31, 2**64, 10**400, 0.5, 1e39, float("nan"), [], {}, [[]]]
ODD += ["", " ", "a", "ab", "é", "▁", "\0", "\ud800", "\udc80", "(", "a*", "[", "\\", "</w>", "##"]
ODD += [{"b64": ""}, {"b64": "/w=="}, {"b64": "é"}, {"b64": 1}, "Sequence", "Removed", "first"]
ODD += ["\udcc3\udca9"]


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    # Or nearly every change would land in the vocabulary.
    for key in list(keys)[-12:]:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def mutated(seeds, random):
    document = copy.deepcopy(random.choice(seeds))
    for _ in range(random.randint(1, 3)):
        if not (places := list(_places(document))):
            break
        holder, key = random.choice(places)
        donor, name = random.choice(list(_places(random.choice(seeds))))
        old = holder.pop(key)
        flipped = not old if isinstance(old, bool) else [old]
        new = copy.deepcopy(random.choice([random.choice(ODD), donor[name], flipped]))
        if random.random() < 0.85:
            if isinstance(holder, list):
                holder.insert(key, new)
            else:
                holder[key if random.random() < 0.9 else str(random.choice(ODD))] = new
    data = bytearray(json.dumps(document).encode())
    if random.random() < 0.1:
        at = random.randrange(len(data))
        data[at : at + random.randint(0, 3)] = random.randbytes(random.randint(0, 2))
    return bytes(data)


INPUTS = {
    name: SimpleNamespace(dtype=getattr(types_pb2, f"DT_{dtype}"))
    for name, dtype in (("text", "STRING"), ("ids", "INT32"), ("top_p", "FLOAT"))
}
BODIES = [
    {"inputs": {"text": ["a", {"b64": "YQ=="}], "ids": [[1, 2], [3, 4]], "top_p": [0.5, 1]}},
    {"signature_name": "s", "instances": [{"text": "a", "ids": [1], "top_p": 1.0}] * 2},
]


def _leaves(value):
    return [x for item in value for x in _leaves(item)] if isinstance(value, list) else [value]


def check_body(body):
    """A refusal, or the very values that were sent. Returns whether it was read."""
    try:
        tensors = read_inputs(request := parse_body(body), INPUTS)
    except ServerError as error:
        assert error.code == "INVALID_ARGUMENT"
        json.dumps(error.message, ensure_ascii=False).encode()
        return False
    rows = request.get("instances")
    sent = {name: [row[name] for row in rows] for name in INPUTS} if rows else request["inputs"]
    assert tensors["ids"].tolist() == sent["ids"]
    assert tensors["top_p"].size == len(_leaves(sent["top_p"]))
    for got, text in zip(tensors["text"].flat, _leaves(sent["text"]), strict=True):
        if isinstance(text, dict):
            assert got == base64.b64decode(text["b64"] + "==")
        elif got.decode(errors="ignore").encode() == got:
            assert got.decode() == text
    return True


@cache
def tokenizer_files():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = ["[UNK]", "▁", "a", "b", "##a", "##b", "ab", "▁a"]
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    bytes_ = Tokenizer(
        models.BPE({p: i for i, p in enumerate([*alphabet, "ab", "Ġa"])}, [("a", "b"), ("Ġ", "a")])
    )
    split = pre_tokenizers.Split(Regex(r"\d{1,3}|\s+(?!\S)"), "isolated")
    bytes_.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel()])
    bytes_.normalizer, bytes_.decoder = normalizers.NFC(), decoders.ByteLevel()
    characters = Tokenizer(models.BPE(ids, [("a", "b"), ("▁", "a")], unk_token="[UNK]"))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁"), normalizers.Strip()]
    characters.normalizer = normalizers.Sequence(steps)
    characters.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Strip(" ", 1)])
    words = Tokenizer(models.WordPiece(ids))
    words.pre_tokenizer, words.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    words.normalizer = normalizers.BertNormalizer()
    unigram = Tokenizer(models.Unigram([(p, -1.0 - i % 3) for i, p in enumerate(pieces)], 0))
    unigram.pre_tokenizer, unigram.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    for tokenizer in (tokenizers := [bytes_, characters, words, unigram]):
        tokenizer.add_tokens([AddedToken("<s>", special=True), AddedToken("bb", lstrip=True)])
    return [json.loads(tokenizer.to_str()) for tokenizer in tokenizers]


def check_tokenizer(data, compile_it):
    """A refusal, or the ids of `tokenizers`. Returns whether it was read."""
    try:
        description = describe(Pipeline.from_json(text := data.decode(errors="replace"), "it"))
    except InputError as error:
        str(error).encode()
        return False
    if compile_it:
        rows = ["", "ab a<s> bb abab", " a  b\n", "é▁##a 1234", *texts.tricky(30)]
        ids, *_ = families.tokens_of(GraphTokenizer(description), rows)
        assert ids == families.in_tokenizers(text)(rows)
    return True
