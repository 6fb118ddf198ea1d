"""Text in, beside the values that scripts/record_encoders.py took from Transformers."""

import numpy as np
import pytest

from tests.support import seeded
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tfexport.format.payloads import trimmed

SEEDED = ["clip_quick_gelu", "clip_gelu", "bert_pairs", "sentence", "roberta", "xlm_roberta"]


def check(ours, model):
    assert (ours.manifest.encoder.window, ours.user_warnings) == (model["window"], [])
    cases, pairs = model["texts"], model["pairs"]
    reply = ours.ask("inspect", [case["text"] for case in cases])
    assert trimmed(reply["token_ids"], reply["length"]) == [case["token_ids"] for case in cases]
    assert ("sentence_embedding" in reply) == ("sentence_embedding" in cases[0])
    for name in {"embedding", "sentence_embedding", "distance_from_unknown"} & reply.keys():
        assert_close(reply[name], [case[name] for case in cases])
    assert reply["truncated"].tolist() == [case["truncated"] for case in cases]
    for states, length, case in zip(reply["token_embeddings"], reply["length"], cases, strict=True):
        assert_close(
            states[:length][-12:, :: max(states.shape[1] // 32, 1)], case["token_embeddings"]
        )
        assert not np.any(states[length:])

    for signature, rows in [("classify", cases), ("classify_pair", pairs)] if pairs else []:
        second = [row.get("text_pair") for row in rows]
        reply = ours.ask(signature, [row["text"] for row in rows], text_pair=second)
        assert [label.decode() for label in reply["label"]] == [row["label"] for row in rows]
        for name in ("probabilities", "logits", "truncated"):
            assert_close(reply[name], [row[name] for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDED)
def test_seeded_weights(name, tmp_path):
    model = seeded.recorded()[name]
    ours = InProcess(seeded.write_folder(tmp_path, model))
    check(ours, model)
    ours.verify()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "bert", "sst2"])
def test_real_weights(name):
    model = seeded.recorded()[name]
    check(InProcess(model["source"]), model)


@pytest.mark.slow
def test_a_classifier_named_for_keras_hub_keeps_its_trained_head():
    model = seeded.recorded()["sst2"]
    ours, cases = InProcess(f"hf://{model['source']}"), model["texts"][:4]
    assert ours.manifest.encoder.architecture == "DistilBertBackbone"
    reply = ours.ask("classify", [case["text"] for case in cases])
    assert_close(reply["probabilities"], [case["probabilities"] for case in cases])
