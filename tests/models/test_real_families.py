"""Whole exports of real checkpoints, beside what scripts/record_real_models.py recorded."""

import json
import os
import shutil

import numpy as np
import pytest

import tfexport
from tests.support.checkpoints import REAL_RECORDING

pytestmark = pytest.mark.slow
large = pytest.mark.skipif(
    not os.environ.get("TFEXPORT_TEST_LARGE"), reason="set TFEXPORT_TEST_LARGE=1"
)

RECORDED = json.loads(REAL_RECORDING.read_bytes())


@pytest.fixture
def exported(tmp_path):
    def export(repo):
        tfexport.export(repo, tmp_path, max_text_bytes=10_000)
        return tfexport.Client(tmp_path, timeout=600)

    yield export
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("repo", "end_id"),
    [("google-t5/t5-small", 1), pytest.param("facebook/bart-large-cnn", 2, marks=large)],
)
def test_greedy_ids(exported, repo, end_id):
    cases = RECORDED[repo]
    assert len({case["prompt"] for case in cases}) == 50
    assert sum(case["tied"] for case in cases) < 5
    made = exported(repo).generate([case["prompt"] for case in cases], max_new_tokens=12)
    for case, got in zip(cases, made, strict=True):
        ids = got.token_ids + [end_id] * (got.finish_reason == "stop")
        assert (ids[: len(case["ids"])] if case["tied"] else ids) == case["ids"], case["prompt"]


@large
def test_barts_classifier(exported):
    cases = RECORDED[repo := "facebook/bart-large-mnli"]
    texts, pairs = ([case[name] for case in cases] for name in ("text", "text_pair"))
    got = exported(repo).classify_pair(texts, pairs)
    for name in ("logits", "probabilities"):
        found = [getattr(row, name) for row in got]
        np.testing.assert_allclose(found, [case[name] for case in cases], rtol=0, atol=1e-4)
