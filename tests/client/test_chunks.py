"""`Client.chunks`, with Transformers' tokenizers to say what fits."""

from itertools import pairwise

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.in_process import InProcess
from tfexport import InputError, RowError

PARTS = ["The ferry left.", "unbelievably", " ", "\n\n", "東京です。", "🤦‍♀️", "e\u0301", "1,5", "!"]


@pytest.fixture(scope="module", params=["google-bert/bert-base-uncased", "openai-community/gpt2"])
def chunker(request):
    ours = InProcess(request.param, tokenizer_only=True)
    own = ours.plan.bundle.tokenizer.transformers
    return ours, lambda text: len(own(text, add_special_tokens=False)["input_ids"])


@settings(max_examples=6)
@given(
    st.lists(st.lists(st.sampled_from(PARTS), max_size=25).map("".join), min_size=6, max_size=6),
    st.integers(12, 24),
    st.integers(0, 8),
)
def test_chunks_cover_the_text_and_fit(chunker, texts, most, overlap):
    ours, size = chunker
    for text, spans in zip(texts, ours.client().chunks(texts, most, overlap), strict=True):
        edges = {0, *(match.end() for match in regex.finditer(r"\X", text))}
        assert all(size(text[a:b]) <= most and {a, b} <= edges for a, b in spans)
        assert ([spans[0].start, spans[-1].end] if text else spans) == (
            [0, len(text)] if text else []
        )
        for one, next_ in pairwise(spans):
            assert one.start < next_.start <= one.end < next_.end
            assert overlap or next_.start == one.end


def test_sentences_and_then_words_are_kept_whole(chunker):
    client, text = (
        chunker[0].client(),
        "The boat left at dawn. It was red. Nobody saw it go",
    )
    parts = [[text[a:b].strip() for a, b in client.chunks([text], n)[0]] for n in (8, 4)]
    assert parts[0][:1] == ["The boat left at dawn."]
    assert " ".join(parts[1]) == text
    first, second, *_ = client.chunks([text], 8, overlap=3)[0]
    assert text[second.start : first.end] == " at dawn."


def test_what_cannot_be_chunked(chunker):
    client = chunker[0].client(errors="return")
    hangul, surrogate, good = client.chunks(["a 한", "\ud800", "a"], 1)
    assert isinstance(hangul, RowError) and "raise max_tokens" in str(hangul)
    assert (surrogate.row, surrogate.code, good) == (1, "invalid_utf8", [(0, 1)])
    for arguments, message in (((), "Give max_tokens"), ((4, 4), "overlap is 4")):
        with pytest.raises(InputError, match=message):
            client.chunks(["a"], *arguments)
