"""Real vocabularies against the library that defines each mode.

These cases take each path through the compiler once. `scripts/parity_table.py` runs every family
in every mode, on more text and with no code point left out.
"""

import os

import pytest
import tensorflow as tf
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import families, texts, vocabularies
from tfexport.sources.references.hard_texts import hard_texts
from tfexport.sources.references.pipelines import decoding_reference
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe

pytestmark = [pytest.mark.slow, pytest.mark.rotating(3)]

CASES = {
    "RoBERTa": ["original"],
    "Whisper": ["original"],
    "Llama 3": ["original"],
    "Qwen": ["original"],
    "DeepSeek": ["original"],
    "Mistral Tekken": ["preset"],
    "CLIP": ["preset", "tf-data"],
    "BERT uncased": ["preset", "tf-data", "original"],
    "T5": ["preset", "tf-data", "original"],
    "Flan-T5": ["original"],
    "Mistral": ["preset"],
    "Mistral, with Metaspace": ["original"],
}
# These repeat a path with a larger vocabulary.
LARGE = {
    "Llama 3": ["preset"],
    "Llama 4": ["original"],
    "BERT multilingual": ["original"],
    "XLM-R": ["preset", "original"],
}
CHOSEN = [*CASES.items(), *(LARGE.items() if os.environ.get("TFEXPORT_TEST_LARGE") else ())]
NAMED = ["it  's", "DON'T", "1234567", "a\r\n\r\nb", "a\xa0\xa0b", "<s> a", "cafe\u0301"]


@pytest.fixture(
    scope="module",
    params=[(name, match) for name, matches in CHOSEN for match in matches],
    ids=" ".join,
)
def case(request):
    found = families.case(*request.param)
    found.name, found.match = request.param
    found.graph = GraphTokenizer(describe(found.pipeline))
    return found


def assert_parity(case, rows):
    ids, starts, ends = families.tokens_of(case.graph, rows)
    for row, got, wanted, start, end in zip(
        rows, ids, case.encode(rows), starts, ends, strict=True
    ):
        assert got == wanted, repr(row)
        edges = [0, *(edge for pair in zip(start, end, strict=True) for edge in pair)]
        assert [*edges, len(row.encode())] == sorted([*edges, len(row.encode())]), repr(row)
    return ids, starts, ends


def test_hard_texts(case):
    rows = NAMED + hard_texts(case.pipeline.control_tokens)
    assert_parity(case, rows + texts.tricky(1000) + texts.unicode_soup(3000))


def test_real_text_in_many_scripts(case):
    rows = texts.real()[::40] + texts.many_scripts(2000)
    ids, *_ = assert_parity(case, rows)
    if decode := decoding_reference(case.pipeline):
        padded = tf.ragged.constant(ids)
        got = case.graph.detokenizer.decode(padded.to_tensor(), padded.row_lengths())
        assert [text.decode() for text in got.numpy()] == list(map(decode, ids))
    if case.name in ("Llama 3", "Llama 4") and case.match == "original":
        name = case.name.lower().replace(" ", "")
        ranks, pattern = vocabularies.ranks_of(name), vocabularies.pattern_of(name)
        publisher = tiktoken.Encoding(
            name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )
        assert ids == publisher.encode_ordinary_batch(rows)


def test_code_points(case):
    assert_parity(case, families.code_point_texts())


@settings(max_examples=12)
@given(st.lists(texts.any_text, max_size=8))
def test_a_row_is_the_same_alone(case, rows):
    together = assert_parity(case, [*rows, ""])
    for index, row in enumerate(rows):
        assert families.tokens_of(case.graph, [row]) == [[part[index]] for part in together]
    assert families.tokens_of(case.graph, []) == [[], [], []]


def test_offsets_lead_back_through_normalization(case):
    """Each word, however it is spelled, is covered by its own tokens and by no others."""
    words = ["Ångström", "A\u030angstro\u0308m", "ﬁne", "ＷＩＤＥ", "한국어", "İstanbul", "end"]
    data = "  ".join(words).encode()
    _, (starts,), (ends,) = families.tokens_of(case.graph, [data])
    spans = [data[start:end] for start, end in zip(starts, ends, strict=True)]
    # White space and stripped accents may belong to no token.
    skipped = str.maketrans("", "", " \u0308\u030a")
    assert b"".join(spans).decode().translate(skipped) == data.decode().translate(skipped)
    assert all(b" " not in span.strip() for span in spans)
