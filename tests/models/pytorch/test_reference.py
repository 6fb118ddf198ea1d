"""Exports that are verified against Transformers, PEFT and sentence-transformers themselves."""

import json

import numpy as np
import pytest

import tfexport
from tests.support import checkpoints, seeded
from tests.support import task_cases as cases
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tfexport.models.families import qwen

pytestmark = [pytest.mark.slow, pytest.mark.torch]


@pytest.mark.parametrize("name", ["gemma2", "phi3_longrope", "t5", "lora_classifier"])
def test_a_family(name, tmp_path):
    assert InProcess(checkpoints.write_folder(tmp_path, name)).verify() == "transformers"


def test_a_token_head(tmp_path):
    ours = InProcess(seeded.write_folder(tmp_path, cases.recorded()["BertForQuestionAnswering"]))
    assert ours.verify("serving_default", "answer_document") == "transformers"


def test_a_window_that_only_a_long_row_reaches_is_checked(tmp_path, monkeypatch):
    kinds = ["sliding_attention", "full_attention"]
    checkpoints.write_folder(tmp_path, "qwen2_sliding", sliding_window=600, layer_types=kinds)
    # This misreading puts the window on the other layer.
    monkeypatch.setattr(qwen, "window_by_type", lambda _, index: 600 if index else None)
    with pytest.raises(tfexport.VerificationError, match="differs from its reference"):
        InProcess(tmp_path).verify("generate_ids", "score_ids")


def test_a_folder_that_sentence_transformers_wrote(tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = seeded.write_folder(tmp_path / "body", cases.recorded()["like_bge"])
    torch.manual_seed(0)
    later = modules.Pooling(32, "cls"), modules.LayerNorm(32), modules.Dense(32, 8)
    torch.nn.init.normal_(later[1].norm.weight)
    model = SentenceTransformer(modules=[modules.Transformer(str(body)), *later])
    model.save(str(source := tmp_path / "source"), create_model_card=False)
    settings = json.loads((file := source / "sentence_bert_config.json").read_text())
    arguments = {"do_lower_case": False, "model_max_length": 8}
    file.write_text(json.dumps(settings | {"tokenizer_args": arguments}))

    report = tfexport.export(source, tmp_path / "out", signatures=["encode"])
    assert "sentence-transformers" in report.manifest.verification.model_reference.description
    rows = tfexport.Client(report.path).serving_default(cases.SENTENCES)
    wanted = SentenceTransformer(str(source)).encode(cases.SENTENCES)
    assert_close([row.embedding for row in rows], wanted)


def test_a_reranker_that_took_a_training_step(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    seeded.write_folder(tmp_path, cases.recorded()["reranker"])
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    pair = AutoTokenizer.from_pretrained(tmp_path)("a", "b", return_tensors="pt")
    model(**pair, labels=torch.tensor([1.0]))
    assert model.config.problem_type == "regression"
    model.config.save_pretrained(tmp_path)

    wanted = CrossEncoder(str(tmp_path)).predict([(cases.QUERY, x) for x in cases.SENTENCES[:4]])
    rows = (ours := InProcess(tmp_path)).client().rerank(cases.QUERY, cases.SENTENCES[:4])
    assert [row.index for row in rows] == np.argsort(-wanted).tolist()
    assert_close([row.score for row in rows], -np.sort(-wanted))
    ours.verify("classify_pair")
