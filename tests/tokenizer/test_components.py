"""Each part of a `tokenizer.json` against `tokenizers`, on small trained vocabularies."""

import json
import random
import re

import pytest
import tensorflow as tf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.support import families, texts, tiny, vocabularies
from tfexport.errors import InputError
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reader import describe
from tfexport.tokenizer.sentencepiece_proto import ModelProto

ROWS = texts.tricky(1500, seed=2) + texts.unicode_soup(4000, seed=2)
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def read(tokenizer):
    return describe(Pipeline.from_json(tokenizer.to_str(), "test"))


def assert_equal_to(tokenizer, rows=ROWS):
    ids, starts, ends = families.tokens_of(GraphTokenizer(read(tokenizer)), rows)
    wanted = families.in_tokenizers(tokenizer.to_str())(rows)
    for row, got, want in zip(rows, ids, wanted, strict=True):
        assert got == want, repr(row)
    return starts, ends


def revealing(*steps, normalizer=None):
    """Every byte is a token, and the last of a word another, so each change and cut shows."""
    pieces = [byte + end for end in ("", "</w>") for byte in sorted(pre.ByteLevel.alphabet())]
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [], end_of_word_suffix="</w>"))
    has_bytes = any(isinstance(step, pre.ByteLevel) for step in steps)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, *([] if has_bytes else [BYTES])])
    tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def precompiled():
    spec = ModelProto.FromString(tiny.proto()).normalizer_spec
    return norm.Precompiled(spec.precompiled_charsmap)


NORMALIZERS = {
    "NFC": norm.NFC,
    "NFKC": norm.NFKC,
    "ALBERT's": lambda: norm.Sequence(
        [norm.Replace("``", '"'), norm.NFKD(), norm.StripAccents(), norm.Lowercase()]
    ),
    "cased BERT's": lambda: norm.BertNormalizer(strip_accents=True, lowercase=False),
    "edges": lambda: norm.Sequence(
        [norm.Nmt(), norm.Strip(), norm.Replace(Regex(" {2,}"), "▁"), norm.Prepend("▁")]
    ),
    "Precompiled": precompiled,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMALIZERS)
def test_normalizers(name):
    tokenizer = revealing(normalizer=NORMALIZERS[name]())
    tokenizer.add_tokens([AddedToken("DON'T", normalized=True)])
    marks = "a" + "\u0301\u0323" * 3000
    assert_equal_to(tokenizer, [*ROWS, marks])


def test_each_character_in_each_place_of_a_grapheme():
    before_mark = ["@a", "@\u0340", "@\u200d™", "™@\u200d™", "@\u094d\u0958", "क@\u0958"]
    places = "\u0301 ".join([*before_mark, "क@\u094d\u0958", "™@ "])
    rows = texts.every_code_point(places, thinned=True)
    tokenizer = Tokenizer(models.WordLevel())
    tokenizer.normalizer = precompiled()
    (step,) = read(revealing(normalizer=tokenizer.normalizer)).steps[1:]
    got = families.after_step(step, rows)
    assert got == [tokenizer.normalizer.normalize_str(row) for row in rows]


BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
PRE_TOKENIZERS = {
    **{
        f"{behavior} {invert}": [pre.Split(Regex(r"\s|[.\-]+|a"), behavior, invert)]
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
    "Falcon": [
        *(pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False)),
        *(pre.Digits(individual_digits=False), pre.Split(Regex("[0-9][0-9][0-9]"), "isolated")),
    ],
    "Llama 3": [pre.Split(Regex(vocabularies.pattern_of("llama3")), "isolated")],
    "Qwen": [pre.Split(Regex(vocabularies.pattern_of("qwen")), "isolated")],
    "Bloom": [pre.Split(Regex(" ?[^(\\s|[.,!?…。，、।۔،])]+"), "isolated")],
    "Whitespace": [pre.Whitespace(), pre.CharDelimiterSplit("e"), pre.ByteLevel(True)],
    "BERT's": [pre.BertPreTokenizer()],
    "BERT's over bytes": [BYTES, pre.BertPreTokenizer()],
    "T5's": [pre.WhitespaceSplit(), pre.Metaspace()],
    "first space": [pre.Metaspace(prepend_scheme="first")],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizers(name):
    generator = random.Random(0)
    parts = [*" \n\r\t\xa0''.!1١aSſLlrReé", "<s>"]
    dense = ["".join(generator.choices(parts, k=12)) for _ in range(5000)]
    assert_equal_to(revealing(*PRE_TOKENIZERS[name]), ROWS + dense)


@pytest.mark.slow
def test_random_patterns():
    generator = random.Random(0)
    atoms = [
        r"\p{L}",
        r"\p{N}",
        r"\s",
        r"[\r\n]",
        r"[^\s\p{L}\p{N}]",
        " ",
        "a",
        r"\.",
        "(?i:'s|'t)",
    ]

    def branch():
        chosen = generator.choices(atoms[:-1], k=generator.randint(0, 2))
        parts = [atom + generator.choice(["", "?", "*", "+", "+?", "{1,3}"]) for atom in chosen]
        parts.insert(generator.randint(0, len(parts)), generator.choice([*atoms, r"\s+(?!\S)"]))
        return "".join(parts)

    for _ in range(6):
        pattern = Regex("|".join(branch() for _ in range(4)))
        assert_equal_to(revealing(pre.Split(pattern, "isolated")), ROWS[:1500])


def test_added_tokens_with_flags():
    tokenizer = revealing()
    tokenizer.add_tokens(
        [
            AddedToken("<mask>", lstrip=True, normalized=False),
            AddedToken("[MASK]", rstrip=True, normalized=False),
            AddedToken("---", lstrip=True, rstrip=True, normalized=False),
            AddedToken("a", single_word=True, normalized=False),
            AddedToken("e", single_word=True, lstrip=True),
        ]
    )
    starts, ends = assert_equal_to(tokenizer, ["x \n<mask>[MASK]  --- ", *ROWS])
    assert list(zip(starts[0], ends[0], strict=True)) == [(0, 1), (1, 9), (9, 17), (17, 21)]


def trained(model, trainer, splitter):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.Metaspace()
    tokenizer.train_from_iterator([line.replace("\0", "") for line in tiny.corpus()], trainer)
    return tokenizer


def changed(tokenizer, **options):
    config = json.loads(tokenizer.to_str())
    vocabulary = config["model"]["vocab"]
    if options.get("byte_fallback"):
        for piece in (f"<0x{byte:02X}>" for byte in range(256)):
            if isinstance(vocabulary, list):
                vocabulary.append([piece, -20.0])
            else:
                vocabulary[piece] = len(vocabulary)
    config["model"] |= options
    return Tokenizer.from_str(json.dumps(config))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unk_token": "<unk>"},
        {"unk_token": "<unk>", "fuse_unk": True, "ignore_merges": True},
        {"unk_token": "<unk>", "byte_fallback": True},
    ],
    ids=str,
)
def test_bpe_over_characters(options):
    trainer = trainers.BpeTrainer(
        vocab_size=600, limit_alphabet=110, special_tokens=["<unk>"], show_progress=False
    )
    assert_equal_to(changed(trained(models.BPE(), trainer, pre.Metaspace(split=False)), **options))


def test_byte_fallback_without_any_byte_entry_does_nothing():
    model = models.BPE({"<unk>": 0, "a": 1}, [], unk_token="<unk>", byte_fallback=True)
    assert_equal_to(Tokenizer(model), ["a", "aéb a", ""])


@pytest.mark.parametrize("fallback", [False, True])
def test_unigram(fallback):
    trainer = trainers.UnigramTrainer(
        vocab_size=500, special_tokens=["<unk>"], unk_token="<unk>", show_progress=False
    )
    tokenizer = changed(trained(models.Unigram(), trainer, pre.Metaspace()), byte_fallback=fallback)
    config = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    # Long words are searched in blocks of steps, in the middle of which some of them end.
    long = ["".join(ROWS[size:]).replace(" ", "")[:size] for size in range(1, 400, 2)]
    rows = [*ROWS, *long, "ꙮ<unk>ꙮ <unk>", "-" * 999, "e" * 2001, "ꙮ" * 300]
    assert_equal_to(Tokenizer.from_str(json.dumps(config)), rows)


def test_word_piece():
    ids = {piece: id_ for id_, piece in enumerate(tiny.word_pieces())}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]", max_input_chars_per_word=7))
    tokenizer.pre_tokenizer = pre.WhitespaceSplit()
    assert_equal_to(tokenizer, [*ROWS, "## ##a ### a##"])


def test_merges_as_strings_or_pairs():
    vocabulary, merges = tiny.trained()
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    tokenizer.pre_tokenizer = BYTES
    config = json.loads(tokenizer.to_str())
    config["model"]["merges"] = merges
    assert describe(Pipeline.from_json(json.dumps(config), "test")) == read(tokenizer)


@pytest.mark.parametrize(
    ("named", "make"),
    [
        ("ByteLevel normalizer", lambda: revealing(normalizer=norm.ByteLevel())),
        ("UnicodeScripts", lambda: revealing(pre.UnicodeScripts())),
        ("(?<=", lambda: revealing(pre.Split(Regex("(?<=a)b"), "isolated"))),
        ("a++", lambda: revealing(pre.Split(Regex("a++"), "isolated"))),
        ("(?i:ss)", lambda: revealing(pre.Split(Regex("(?i:ss)"), "isolated"))),
        ("match nothing", lambda: revealing(pre.Split(Regex("a|b*"), "isolated"))),
        ("after ByteLevel", lambda: revealing(BYTES, pre.Metaspace())),
        (
            "'first'",
            lambda: revealing(pre.Metaspace(prepend_scheme="first"), normalizer=norm.Strip()),
        ),
        ("dropout", lambda: changed(revealing(), dropout=0.5)),
        ("<0x00>", lambda: Tokenizer(models.BPE({"<0x01>": 0}, [], byte_fallback=True))),
        ("WordLevel", lambda: Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(named, make):
    with pytest.raises(InputError, match=re.escape(named)):
        read(make())


def test_text_after_a_special_token_gets_no_first_space():
    tokenizer = revealing(pre.Metaspace(prepend_scheme="first", split=False))
    ids, _ = GraphTokenizer(read(tokenizer)).ids(tf.constant(["hi"]), within_turn=True)
    assert ids.numpy().tolist() == tokenizer.encode("<s>hi").ids[1:]
