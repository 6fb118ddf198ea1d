"""The reloaded GPT-2 exports against KerasHub in Python, KerasHub's graph and `tokenizers`."""

from types import SimpleNamespace

import keras_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import tfexport
from tests.support import families, texts
from tfexport.sources.references.hard_texts import hard_texts

pytestmark = pytest.mark.slow

MARKERS = families.MARKERS


@pytest.fixture(scope="module")
def preset(gpt2_folder):
    return keras_hub.tokenizers.Tokenizer.from_preset(str(gpt2_folder))


@pytest.fixture(scope="module", params=["preset", "tf-data", "original"])
def mode(request, preset, gpt2_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("mode")
    options = {"tokenizer_only": True, "signatures": ["offsets", "detokenize"]}
    if request.param == "preset":
        out, reference = request.getfixturevalue("gpt2_export").out, preset
    elif request.param == "tf-data":
        tfexport.export("hf://openai-community/gpt2", out, match="tf-data", **options)
        reference = families.in_graph(preset)
    else:
        tfexport.export("openai-community/gpt2", out, **options)
        original = Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))

        def reference(rows):
            return [row.ids for row in original.encode_batch_fast(rows)]

    client = tfexport.Client(out, batch_size=512)
    assert client.info()["match"] == request.param
    return SimpleNamespace(name=request.param, client=client, reference=reference)


def assert_parity(mode, rows):
    for row, got, wanted in zip(
        rows, mode.client.tokenize(rows), mode.reference(rows), strict=True
    ):
        assert got == wanted, repr(row)


def test_known_differences_between_the_modes(mode):
    newlines = [17250, 13, *([198, 198] if mode.name == "original" else [628]), 3886, 68]
    quote = [7, 1549, 1045] if mode.name == "preset" else [10786, 7890]
    assert mode.client.tokenize(["Hi.\n\nBye", "('data"]) == [newlines, quote]


def test_text_is_never_lost_or_forged(mode):
    assert mode.client.tokenize(["६", "ĴA", "a\x00b"]) == [
        [24231, 105],
        [128, 112, 32],
        [64, 188, 65],
    ]


def test_hard_texts(mode):
    assert_parity(mode, hard_texts(["<|endoftext|>"]))
    assert_parity(mode, texts.tricky(3000))


def test_a_megabyte_of_real_text(mode):
    assert_parity(mode, texts.real())


def test_every_code_point(mode):
    # Whether 's and the line breaks hold together shows the character's class in the ids.
    assert_parity(mode, texts.every_code_point("@'s\n\n", skip=MARKERS))
    assert_parity(mode, [f"{marker}'s\n\n{marker}" for marker in MARKERS])


@settings(max_examples=60)
@given(st.lists(texts.any_text, min_size=1, max_size=8))
def test_properties(mode, rows):
    assert_parity(mode, rows)
    together = mode.client.offsets(rows)
    assert mode.client.detokenize([one.token_ids for one in together]) == rows
    for row, one in zip(rows, together, strict=True):
        assert mode.client.offsets([row]) == [one]
        assert [0, *one.end] == [*one.start, len(row.encode())]
        spans = [row.encode()[start:end] for start, end in zip(one.start, one.end, strict=True)]
        assert mode.client.detokenize_bytes([[id_] for id_ in one.token_ids]) == spans


@pytest.mark.parametrize("unit", ["a", " ", "ab,é"])
def test_a_megabyte_with_no_break(mode, unit, gpt2_folder):
    row = unit * (10**6 // len(unit.encode()))
    (ids,) = mode.client.tokenize([row])
    assert mode.client.detokenize([ids]) == [row]
    if mode.name != "tf-data":  # KerasHub's graph would take days.
        assert [ids] == mode.reference([row])
