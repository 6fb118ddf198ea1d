"""The compiler on vocabularies whose tokens cross every boundary, so that each cut shows."""

import json
import random

import keras_hub
import pytest
import tensorflow as tf
from tokenizers import AddedToken, Tokenizer, models
from tokenizers import pre_tokenizers as pre

from tests.support import families, texts, tiny
from tfexport.errors import InputError
from tfexport.models.kerashub.tokenizers import pipeline_of
from tfexport.ops import utf8
from tfexport.sources.references.pipelines import pipeline_reference
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reader import describe

pytestmark = pytest.mark.slow

ROWS = texts.tricky(6000, seed=1)


def encode(pipeline, rows):
    return families.tokens_of(GraphTokenizer(describe(pipeline)), rows)


def hugging_face(pre_tokenizer, without="", **options):
    vocabulary, merges = tiny.trained(1500)
    vocabulary = {piece: id_ for piece, id_ in vocabulary.items() if not set(piece) & set(without)}
    merges = [tuple(merge.split(" ")) for merge in merges if not set(merge) & set(without)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **options))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_special_tokens([tiny.END])
    return tokenizer


def assert_equal_to(tokenizer, rows=ROWS):
    ids, starts, ends = encode(Pipeline.from_json(tokenizer.to_str(), "test"), rows)
    for row, got, wanted in zip(rows, ids, tokenizer.encode_batch(rows), strict=True):
        assert got == wanted.ids, repr(row)
    return ids, starts, ends


@pytest.mark.parametrize(
    "steps",
    [
        [pre.ByteLevel(add_prefix_space=False)],
        [pre.ByteLevel(add_prefix_space=True)],
        [pre.Split("the", "isolated"), pre.ByteLevel(add_prefix_space=True, use_regex=False)],
        [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)],
        [pre.Digits(individual_digits=False), pre.ByteLevel(False, use_regex=False)],
    ],
    ids=["gpt2", "prefix", "literal", "each-digit", "digit-runs"],
)
def test_pre_tokenizers(steps):
    _, starts, ends = assert_equal_to(hugging_face(pre.Sequence(steps)))
    for row, start, end in zip(ROWS, starts, ends, strict=True):
        assert [0, *end] == [*start, len(row.encode())]


@pytest.mark.parametrize("prefix", [False, True])
def test_keras_patterns_equal_the_graph_and_the_naive_rules(prefix):
    specials = ["<|", tiny.END, "he'"]
    vocabulary, merges = tiny.trained(1500)
    vocabulary = {piece: id_ for id_, piece in enumerate(dict.fromkeys([*vocabulary, *specials]))}
    tokenizer = keras_hub.tokenizers.BytePairTokenizer(
        vocabulary, merges, add_prefix_space=prefix, unsplittable_tokens=specials
    )
    pipeline = pipeline_of(tokenizer, "tf-data")
    assert encode(pipeline, ROWS)[0] == pipeline_reference(pipeline)(ROWS)
    clean = [row for row in ROWS if not set(row) & set("६Ĵ\x00")]
    assert encode(pipeline, clean)[0] == tf.function(tokenizer)(tf.constant(clean)).to_list()


def test_overlapping_added_tokens():
    tokenizer = hugging_face(pre.ByteLevel(add_prefix_space=False))
    tokenizer.add_tokens([AddedToken("s't", normalized=True), AddedToken("'t", normalized=False)])
    tokenizer.add_tokens(["<|", "é你", "\n\n", "\n\n\t", ".*"])
    assert_equal_to(tokenizer)


def test_merges_cross_a_byte_that_the_vocabulary_lacks():
    tokenizer = hugging_face(pre.ByteLevel(False, use_regex=False), without="Ą")
    ids, starts, ends = assert_equal_to(tokenizer, ["\x04t\x04h\x04", *ROWS])
    assert (ids[0], starts[0], ends[0]) == ([tokenizer.token_to_id("th")], [1], [4])


@pytest.mark.parametrize("seed", range(8))
def test_random_merge_tables(seed):
    """Shuffled ranks give tokens that do not encode to themselves, and several ways to one."""
    generator, pieces, merges = random.Random(seed), ["a", "b", "c"], []
    while len(merges) < 50:
        pair = generator.choice(pieces), generator.choice(pieces)
        if len("".join(pair)) < 7 and pair not in merges:
            merges.append(pair)
            pieces = list(dict.fromkeys([*pieces, "".join(pair)]))
    if seed % 2:
        generator.shuffle(merges)
    entries = sorted({*pieces, *pre.ByteLevel.alphabet()}) if seed >= 4 else [*pieces, "d"]
    vocabulary = {piece: i for i, piece in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=seed >= 4))
    tokenizer.pre_tokenizer = pre.ByteLevel(False, use_regex=seed % 4 < 2)
    words = ["".join(generator.choices("abc", k=generator.randint(1, 30))) for _ in range(2000)]
    parts = [piece * size for piece in pieces for size in (1, 2, 5, 20)]
    runs = ["".join(generator.choices(parts, k=3)) for _ in words]
    # The rounds leave only stretches of these unfinished.
    long = ["".join(words), "".join(runs), *(piece * 1001 for piece in pieces[:9])]
    # No merge crosses a d, and `ignore_merges` must not apply to the parts around it.
    parted = [f"{piece}d{piece}" for piece in pieces]
    assert_equal_to(tokenizer, pieces + words + runs + long + parted)


def test_special_tokens_as_text():
    tokenizer = hugging_face(pre.ByteLevel(add_prefix_space=False))
    plain = Pipeline.from_json(tokenizer.to_str(), "test").without_special_tokens()
    tokenizer.encode_special_tokens = True
    assert encode(plain, ROWS)[0] == [row.ids for row in tokenizer.encode_batch(ROWS)]


def test_a_broken_vocabulary_is_refused_by_entry():
    config = json.loads(pipeline_of(tiny.tokenizer(), "tf-data").text)
    config["model"]["merges"].append(["~", "~"])
    with pytest.raises(InputError, match="needs '~~'"):
        describe(Pipeline.from_config(config))
    config["model"]["vocab"]["~~"] = 5
    with pytest.raises(InputError, match="'~~' has the id 5"):
        describe(Pipeline.from_config(config))


def test_two_entries_with_one_id_are_refused_in_every_source():
    vocabulary, _ = tiny.trained()
    config = json.loads(hugging_face(pre.ByteLevel()).to_str())
    config["model"]["vocab"]["~~"] = 5
    with pytest.raises(InputError, match="'~~' has the id 5"):
        Pipeline.from_json(json.dumps(config), "test")
    tokenizer = tiny.tokenizer()
    tokenizer.vocabulary = vocabulary | {"~~": 5}
    with pytest.raises(InputError, match="'~~' has the id 5"):
        pipeline_of(tokenizer, "preset")


def test_utf8_checks_agree_with_python():
    edges = b"\x00a\x7f\x80\x8f\x90\x9f\xa0\xbb\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf4\xf5\xff"
    generator = random.Random(0)
    rows = [bytes(generator.choices(edges, k=generator.randint(0, 5))) for _ in range(50_000)]
    repaired = [row.decode(errors="replace").encode() for row in rows]
    assert utf8.repair(tf.constant(rows)).numpy().tolist() == repaired
    valid = [a == b for a, b in zip(rows, repaired, strict=True)]
    assert utf8.is_valid(tf.constant(rows)).numpy().tolist() == valid
