"""What a user names by mistake gets a message that says what it is, and what to give instead."""

import json

import keras_hub
import pytest

from tests.support import jobs
from tfexport.cli.app import with_default_command

# Each of these takes the name in the place of NAME.
ON_EXPORTS = [["show", "NAME"], ["verify", "NAME"], ["call", "NAME", "tokenize", "a"]]
ON_SOURCES_TOO = [["diff", "NAME", "NAME", "--text", "a"], ["inspect", "NAME", "cat"]]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def message_of(command, name):
    result = jobs.invoke(*(name if word == "NAME" else word for word in command))
    assert result.exit_code == 2, result.output
    return " ".join(result.output.split())


@pytest.fixture
def saved_model(tmp_path):
    (tmp_path / "out/1/variables").mkdir(parents=True)
    (tmp_path / "out/1/saved_model.pb").write_bytes(b"\x08\x01\xff")


@pytest.mark.parametrize("command", [*ON_EXPORTS, *ON_SOURCES_TOO, ["serve", "NAME"]], ids=str)
@pytest.mark.parametrize("part", ["saved_model.pb", "variables"])
def test_a_part_of_a_saved_model(saved_model, command, part):
    assert message_of(command, f"out/1/{part}").endswith("Give its folder, out/1.")


@pytest.mark.parametrize("name", ["./out", "out/1", "out/1/saved_model.pb"])
def test_a_saved_model_as_a_source(saved_model, name):
    assert "is already a SavedModel" in message_of(["export", "NAME", "again"], name)


@pytest.mark.parametrize("command", [ON_EXPORTS[0], ON_EXPORTS[2], *ON_SOURCES_TOO], ids=str)
def test_an_address_with_no_scheme(command):
    assert "Write grpc://localhost:8500/gpt2 if" in message_of(command, "localhost:8500/gpt2")
    assert "or http://127.0.0.1:8501/NAME if" in message_of(command, "127.0.0.1:8501")


@pytest.mark.parametrize(
    "command", [*ON_EXPORTS, *ON_SOURCES_TOO, ["export", "NAME", "out"]], ids=str
)
def test_a_tilde_that_names_no_user(command):
    message = message_of(command, "~gpt2")
    assert "no file or folder '~gpt2'" in message or "~gpt2 is not a folder" in message


@pytest.mark.parametrize(("model_type", "kind"), [("vit", "images"), ("wav2vec2", "sound")])
def test_a_model_that_reads_no_text(tmp_path, model_type, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    message = message_of(["export", "NAME", "out"], ".")
    assert f"is a {model_type} model, which reads {kind}" in message


def test_an_image_model_of_keras_hub():
    backbone = keras_hub.models.VGGBackbone([1], [4], image_shape=(16, 16, 3))
    model = keras_hub.models.VGGImageClassifier(
        backbone, num_classes=2, pooling="max", pooling_hidden_dim=4
    )
    model.save_to_preset("preset")
    model.save("model.keras")
    for name in "./preset", "model.keras":
        assert "reads images, and has no tokenizer" in message_of(["export", "NAME", "out"], name)


@pytest.mark.parametrize("name", ["distilgpt2", "distilbert", "exaone", "gpt2", "server_2"])
def test_a_models_name_is_not_taken_for_a_slip(name):
    assert with_default_command([name, "out"]) == ["export", name, "out"]


@pytest.mark.parametrize("slip", ["distil", "verfy", "Serve", "versoins"])
def test_a_slip_is_left_for_the_parser_to_correct(slip):
    assert with_default_command([slip, "out"]) == [slip.lower(), "out"]
