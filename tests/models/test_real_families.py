"""Real checkpoints, beside what scripts/record_real_models.py recorded."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import REAL_RECORDING
from tests.support.in_process import InProcess

pytestmark = pytest.mark.slow

RECORDED = json.loads(REAL_RECORDING.read_bytes())


@pytest.mark.parametrize(
    ("repo", "end_id"),
    [
        ("google-t5/t5-small", 1),
        pytest.param("facebook/bart-large-cnn", 2, marks=pytest.mark.large),
    ],
)
def test_greedy_ids_and_their_text(repo, end_id):
    cases, tokenizer = RECORDED[repo], AutoTokenizer.from_pretrained(repo)
    assert len({case["prompt"] for case in cases}) == 50
    assert sum(case["tied"] for case in cases) < 5
    client = InProcess(repo).client(batch_size=50)
    made = client.generate([case["prompt"] for case in cases], max_new_tokens=12)
    for case, got in zip(cases, made, strict=True):
        ids = got.token_ids + [end_id] * (got.finish_reason == "stop")
        assert (ids[: len(case["ids"])] if case["tied"] else ids) == case["ids"], case["prompt"]
        assert got.completion == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.large
def test_barts_classifier():
    cases = RECORDED[repo := "facebook/bart-large-mnli"]
    texts, pairs = ([case[name] for case in cases] for name in ("text", "text_pair"))
    got = InProcess(repo).client().classify_pair(texts, pairs)
    for name in ("logits", "probabilities"):
        found = [getattr(row, name) for row in got]
        np.testing.assert_allclose(found, [case[name] for case in cases], rtol=0, atol=1e-4)
