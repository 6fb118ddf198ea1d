"""Whole exports, from each kind of source and with each option."""

import json
from dataclasses import replace

import keras_hub
import pytest
import tensorflow as tf
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorflow_serving.apis import prediction_log_pb2
from tokenizers import Tokenizer

import tfexport
from tests.support import commands, tiny


def test_the_main_job(gpt2_export, gpt2, gpt2_folder):
    assert "Using hf://openai-community/gpt2" in gpt2_export.stderr
    assert not [
        line for line in gpt2_export.stderr.splitlines() if ".cc:" in line or "WARN" in line
    ]
    ids, model, *rest = gpt2_export.stdout.splitlines()
    assert "ids equal those of KerasHub called from Python" in ids and "KerasHub's model" in model
    assert len(rest) == 2 and rest[0].startswith("Wrote out/1")
    assert gpt2_export.stdout.endswith("Serve it: tfexport serve out\n")
    assert [path.name for path in gpt2_export.out.iterdir()] == ["1"]
    manifest = gpt2.info()
    assert (manifest["name"], manifest["match"]) == ("gpt2_base_en", "preset")
    assert manifest["source"]["revision"] == gpt2_folder.name
    assert manifest["verification"]["passed"]


def test_the_weights_are_stored_once(gpt2_export):
    size = sum(path.stat().st_size for path in gpt2_export.out.rglob("*"))
    assert 1 < size / (124_439_808 * 4) < 1.05


def test_each_signature_has_a_warm_up_request(tiny_report):
    file = tiny_report.path / "assets.extra/tf_serving_warmup_requests"
    logs = map(
        prediction_log_pb2.PredictionLog.FromString,
        tf.data.TFRecordDataset(file).as_numpy_iterator(),
    )
    names = [log.predict_log.request.model_spec.signature_name for log in logs]
    assert sorted(names) == tiny_report.manifest.signatures


def test_the_graph_optimizer_is_off_by_tf_servings_own_setting(tiny_report):
    # In saved_model_config.proto, `session_overrides` is 1 and its `disable_meta_optimizer` is 3.
    def fields(data):
        return {x.field_number: x.data for x in UnknownFieldSet(Empty.FromString(data))}

    config = fields((tiny_report.path / "assets.extra/saved_model_config.pb").read_bytes())
    assert list(config) == [1] and fields(config[1]) == {3: 1}


@pytest.mark.slow
def test_a_runtime_that_ignores_that_setting_gives_the_same(tiny_copy, tiny_client):
    (tiny_copy / "1/assets.extra/saved_model_config.pb").unlink()
    other = tfexport.Client(tiny_copy)
    assert other.generate(["The quick", ""]) == tiny_client.generate(["The quick", ""])


@pytest.mark.slow
def test_a_second_version_with_other_options(embedded, tiny_copy, tmp_path, gpt2_folder):
    tiny.gpt2().save(file := tmp_path / "my model.keras")
    first = (tiny_copy / "1/saved_model.pb").read_bytes()
    result = commands.succeed(
        *("export", file, tiny_copy, "--special-tokens", "text", "--sequence-length", 5, "--json"),
        *("--match", "preset"),
        *("--teacher", gpt2_folder / "tokenizer.json", "--max-new-tokens", 2),
        *("--max-rows", 40, "--max-text-bytes", 999, "--max-request-bytes", 40_000),
    )
    assert json.loads(result.stdout)["path"] == str(tiny_copy / "2")
    assert "tokenizes differently from version 1" in result.stderr
    assert "gives another embedding than version 1" in result.stderr
    assert (tiny_copy / "1/saved_model.pb").read_bytes() == first

    (file := tmp_path / "rows.txt").write_text("Hello\nA<|endoftext|>\n")
    result = commands.run("compare", embedded.grpc, tiny_copy, "--dataset", file, "--json")
    measures = json.loads(result.stdout)["measures"]
    failed = {name for name, measure in measures.items() if not measure["passed"]}
    assert result.returncode == 1 and failed > {"ids", "embeddings", "logprobs", "completions"}
    assert [row["text"] for row in measures["ids"]["worst"]] == ["A<|endoftext|>"]

    client, text = tfexport.Client(tiny_copy), "Hello<|endoftext|>"
    plain = keras_hub.tokenizers.BytePairTokenizer(*tiny.trained())
    teacher = Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    teacher.encode_special_tokens = True
    (aligned,) = client.align([text])
    assert [aligned.student_ids, aligned.teacher_ids] == [*plain([text]), teacher.encode(text).ids]
    assert len(client.preprocess([text])[0]["token_ids"]) == 5
    assert len(client.serving_default([text])[0].token_ids) == 2
    many = tfexport.Client(replace(client.model, batch_size=99))
    with pytest.raises(tfexport.ServerError, match="too_many_rows: send at most 40"):
        many.tokenize(["a"] * 41)
    assert client.info()["limits"]["max_request_bytes"] == 40_000


@pytest.mark.slow
@pytest.mark.rotating(2)
def test_cache_track_from_a_preset_folder(tmp_path):
    tiny.gpt2().save_to_preset(tmp_path / "preset")
    options = {"cache": "track", "model_version": 7, "max_text_bytes": 200}
    report = tfexport.export(tmp_path / "preset", tmp_path / "out", **options)
    assert report.path.name == "7" and report.manifest.match == "keras-graph"
    assert report.manifest.signatures == ["detokenize", "preprocess", "serving_default", "tokenize"]
    assert "cache grows" in report.warnings[0]
    rows = ["Hi.\n\nBye", "६", "ĴA"]
    wanted = tf.function(tiny.tokenizer())(tf.constant(rows)).to_list()
    assert tfexport.Client(tmp_path / "out").tokenize(rows) == wanted
    (corpus := tmp_path / "corpus.txt").write_text("new words ६")
    assert tfexport.verify(tmp_path / "out", corpus).drift is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": "python"}, "Choose one of 'preset'"),
        ({"cache": "track", "match": "preset"}, "takes no match"),
        ({"cache": "track", "teacher": "gpt2_base_en"}, "takes no teacher"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"model_version": 1}, "never overwritten"),
    ],
)
def test_bad_options(tiny_out, options, message):
    with pytest.raises(tfexport.InputError, match=message):
        tfexport.export("gpt2_base_en", tiny_out, **options)


def test_an_architecture_that_has_no_tuned_graph(tmp_path):
    backbone = keras_hub.models.OPTBackbone(601, 1, 1, 8, 8)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tiny.tokenizer())
    task = keras_hub.models.OPTCausalLM(backbone, preprocessor)
    with pytest.raises(tfexport.InputError, match=r"OPTBackbone.*--graph auto"):
        tfexport.export(task, tmp_path, graph="tuned")
