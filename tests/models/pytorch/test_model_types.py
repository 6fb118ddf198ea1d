"""Tiny models of Transformers' own types, traced from PyTorch and compared with it."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import model_types
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tests.support.traced_parity import (
    TEXTS,
    assert_generates_as_pytorch,
    export_and_compare,
    published_outcomes,
)
from tfexport.errors import UnsupportedError
from tfexport.models.pytorch.aten import registry

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.usefixtures("no_subprocess")]

PUBLISHED = published_outcomes()


def test_the_table_has_every_text_only_type():
    listed = {
        (kind, name) for kind in model_types.KINDS for name in model_types.text_only_types(kind)
    }
    assert listed >= PUBLISHED.keys()
    assert len(listed - PUBLISHED.keys()) < len(listed) / 20, "Run scripts/model_coverage.py."


@pytest.mark.rotating(70)
@pytest.mark.parametrize("kind, name", [case for case, exports in PUBLISHED.items() if exports])
def test_a_type_that_the_table_lists(kind, name, tmp_path):
    result = export_and_compare(tmp_path, name, kind)
    assert result["outcome"] == "exported", result


def test_big_bird_is_served_only_where_its_attention_is_full(tmp_path):
    model = model_types.write_folder(tmp_path, "big_bird", "masked")
    ours = InProcess(tmp_path)
    # With one random block, Transformers turns to sparse attention past 7 blocks of 8 tokens.
    assert ours.manifest.encoder.window == 56
    assert any("window is lowered to 56" in text for text in ours.user_warnings)

    text = "<mask>" + " q" * 100
    short, long = ours.client().fill_mask(["<mask>", text])
    ids = AutoTokenizer.from_pretrained(tmp_path)(text, truncation=True, max_length=56).input_ids
    wanted = model(torch.tensor([ids])).logits[0, 1].softmax(0).topk(5).values
    assert (short.truncated, long.truncated) == (False, True)
    assert_close(long.probabilities[0], wanted.detach())


@pytest.mark.rotating(2)
def test_an_op_that_we_lack_is_refused_by_name(tmp_path, monkeypatch):
    model_types.write_folder(tmp_path, "electra", "masked")
    monkeypatch.delitem(registry.LOWERINGS, "embedding")
    with pytest.raises(UnsupportedError, match=r"op (embedding|index_select)"):
        InProcess(tmp_path)


@pytest.mark.rotating(2)
def test_a_lowering_that_is_wrong_is_caught(tmp_path, monkeypatch):
    model_types.write_folder(tmp_path, "electra", "masked")
    monkeypatch.setitem(registry.LOWERINGS, "gelu", lambda call, tensor, **_: tensor)
    with pytest.raises(UnsupportedError, match="differs from PyTorch"):
        InProcess(tmp_path)


@pytest.mark.rotating(2)
def test_a_mixture_of_experts_keeps_the_contract_of_generation(tmp_path):
    model = model_types.write_folder(tmp_path, "mixtral", "causal")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="mixtral"):
        InProcess(tmp_path, graph="tuned")
    client = InProcess(tmp_path).client()
    assert_generates_as_pytorch(client, model, tokenizer)

    for text, row in zip(TEXTS, client.score(TEXTS), strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert_close(row.logprobs[-len(logprobs) :], logprobs[:, 0].detach())

    options = {"max_new_tokens": [3, 9, 6], "temperature": [0.0, 1.0, 0.7], "seed": [1, 2, 3]}
    together = client.generate(TEXTS, **options)
    for index, text in enumerate(TEXTS):
        own = {name: values[index] for name, values in options.items()}
        assert client.generate([text], **own) == [together[index]]

    whole = client.generate(TEXTS[:1], max_new_tokens=12)[0].completion
    assert "".join(client.stream(TEXTS[0], max_new_tokens=12)) == whole
    stop = next(x for x in whole[1:] if x.isascii())
    (row,) = client.generate(TEXTS[:1], max_new_tokens=12, stop=[stop])
    assert (row.completion, row.finish_reason) == (whole.partition(stop)[0], "stop")


@pytest.mark.parametrize("graph", ["tuned", "traced"])
@pytest.mark.rotating(2)
def test_yarn_lengthens_the_window(graph, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    changes = {"max_position_embeddings": 32, "rope_parameters": rope | {"rope_theta": 1e4}}
    model = model_types.write_folder(tmp_path, "qwen2", "causal", **changes)
    ids = np.random.default_rng(0).integers(4, 300, 127).tolist()
    (ours := InProcess(tmp_path, graph=graph)).plan.network.variables()
    (row,) = ours.client().top_logprobs([ids], 1)
    wanted = model(torch.tensor([ids])).logits[0].log_softmax(-1).max(-1).values
    assert_close(np.ravel(row.top_logprobs)[-100:], wanted[-101:-1].detach())
