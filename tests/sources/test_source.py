import json
import re
import shutil
import socket

import keras
import pytest

from tests.support import tiny
from tfexport.checks.references import pipeline_reference
from tfexport.errors import InputError
from tfexport.sources.language import read_prompting
from tfexport.sources.opening import open_source


@pytest.fixture
def folder(gpt2_folder, tmp_path, monkeypatch):
    """A Transformers folder, with the network off."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    for name in ("config.json", "tokenizer.json", "vocab.json", "merges.txt"):
        shutil.copy(gpt2_folder / name, tmp_path)
    return tmp_path


def encode(source, text):
    return pipeline_reference(source.pipeline(source.default_match))([text])[0]


@pytest.mark.parametrize("missing", ["tokenizer.json", "vocab.json", "config.json"])
def test_a_hugging_face_folder_gives_the_original(folder, missing):
    (folder / missing).unlink()
    assert encode(open_source(folder), "Hi.\n\nBye") == [17250, 13, 198, 198, 3886, 68]


def test_settings_beside_the_tokenizer_are_applied(folder):
    added = {"50257": {"content": "<pad>", "special": True, "normalized": False}}
    config = {"add_prefix_space": True, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert encode(open_source(folder), "world<pad>") == [995, 50257]


def test_a_config_that_the_decoder_would_ignore_is_refused(folder):
    config = json.loads((folder / "config.json").read_text()) | {"activation_function": "relu"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"activation_function='relu'.*--tokenizer-only"):
        open_source(folder).backbone()


def test_pickled_weights_are_refused(folder):
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="pickled"):
        open_source(folder).backbone()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("tokenizer.json", '{"model": 1}', "not a tokenizer"),
        ("merges.txt", "\n", "merges.txt is empty"),
        ("notes.txt", "", "neither config.json nor a tokenizer"),
        ("model.keras", "not a zip", "Keras cannot load"),
    ],
)
def test_broken_files_are_explained(tmp_path, name, content, message):
    (file := tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        open_source(file if name.endswith(".keras") else tmp_path)


@pytest.mark.parametrize("rule", ["th", "t h e", "t\th"])
def test_a_merge_with_a_missing_part_is_refused(tmp_path, rule):
    vocabulary, merges = tiny.clip_vocabulary()
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer"}')
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", "", rule, *merges]), "utf-8")
    with pytest.raises(InputError, match=re.escape(f"Line 3 of the merges, {rule!r}")):
        open_source(tmp_path)


def test_an_object_with_no_tokenizer():
    with pytest.raises(InputError, match="Dense holds no KerasHub tokenizer"):
        open_source(keras.layers.Dense(1))


def test_a_folder_saved_by_transformers_5_has_its_preprocessor(folder):
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()
    features = open_source(folder).preprocessor(["Hello"], sequence_length=4)[0]
    assert features["token_ids"].numpy().tolist() == [[50256, 15496, 50256, 0]]


def test_a_classifier_is_not_served_as_a_language_model(folder):
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["GPT2ForSequenceClassification"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="GPT2ForSequenceClassification"):
        open_source(folder).backbone()


def test_a_start_token_that_only_the_settings_ask_for(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    source = open_source(folder)
    assert read_prompting(source, None, "original", source.pipeline("original")).prefix == (50256,)


def test_a_broken_preprocessor_is_not_passed_over(tmp_path):
    tiny.gpt2().save_to_preset(tmp_path)
    (tmp_path / "preprocessor.json").write_text('{"registered_name": "mine>Custom"}')
    with pytest.raises(InputError, match="cannot load the preprocessor"):
        _ = open_source(tmp_path).preprocessor
