"""Sources that are broken, incomplete or laid out in an unusual way."""

import json
import re
import shutil
import socket
from fnmatch import fnmatch

import huggingface_hub
import keras
import keras_hub
import pytest

from tests.support import checkpoints, seeded, tiny
from tests.support.in_process import InProcess
from tfexport.errors import InputError
from tfexport.format.export_options import ExportOptions
from tfexport.models.kerashub import versions
from tfexport.sources.opening import open_source

hub = keras_hub.models


@pytest.fixture
def folder(gpt2_folder, tmp_path, monkeypatch):
    """A Transformers folder with no weights, and with the network off."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    for name in ("config.json", "tokenizer.json", "vocab.json", "merges.txt"):
        shutil.copy(gpt2_folder / name, tmp_path)
    return tmp_path


def encode(source, text):
    return open_source(source).tokenizer().reference([text])[0]


def read_model(source, match=None, graph="tuned"):
    opened = open_source(source)
    return opened.model(opened.tokenizer(match), ExportOptions(graph=graph))


@pytest.mark.parametrize("missing", ["tokenizer.json", "vocab.json", "config.json"])
def test_a_hugging_face_folder_gives_the_original(folder, missing):
    (folder / missing).unlink()
    assert encode(folder, "Hi.\n\nBye") == [17250, 13, 198, 198, 3886, 68]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_beside_the_tokenizer_are_applied(folder, encoding):
    added = {"50257": {"content": "<pad>", "special": True, "normalized": False}}
    config = {"add_prefix_space": True, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding=encoding)
    assert encode(folder, "world<pad>") == [995, 50257]


def test_pickled_weights_are_refused(folder):
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="pickled"):
        read_model(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"model_type": "bert"}', "vocab.txt is empty or missing"),
        ("tokenizer.json", '{"model": 1}', "not a tokenizer"),
        ("notes.txt", "", "neither config.json nor a tokenizer"),
        ("model.keras", "not a zip", "Keras cannot load"),
    ],
)
def test_broken_files_are_explained(tmp_path, name, content, message):
    (file := tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        encode(file if name.endswith(".keras") else tmp_path, "a")


@pytest.mark.parametrize("rule", ["th", "t h e", "t\th", None])
def test_a_broken_or_empty_merges_file_is_refused(tmp_path, rule):
    vocabulary, merges = tiny.clip_vocabulary()
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer"}')
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    lines = ["#version: 0.2", "", rule, *merges] if rule else ["", ""]
    (tmp_path / "merges.txt").write_text("\n".join(lines), "utf-8")
    message = f"Line 3 of the merges, {rule!r}" if rule else "merges.txt is empty"
    with pytest.raises(InputError, match=re.escape(message)):
        encode(tmp_path, "a")


def test_an_object_with_no_tokenizer():
    with pytest.raises(InputError, match="Dense holds no KerasHub tokenizer"):
        open_source(keras.layers.Dense(1))


def test_a_folder_saved_by_transformers_5_has_its_preprocessor(folder):
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()
    features = open_source(folder).keras_preprocessor(["Hello"], sequence_length=4)[0]
    assert features["token_ids"].numpy().tolist() == [[50256, 15496, 50256, 0]]


def test_a_broken_preprocessor_is_not_passed_over(tmp_path):
    tiny.gpt2().save_to_preset(tmp_path)
    (tmp_path / "preprocessor.json").write_text('{"registered_name": "mine>Custom"}')
    with pytest.raises(InputError, match="cannot load the preprocessor"):
        _ = open_source(tmp_path).keras_preprocessor


class Hub:
    """Serves a folder as org/model, through the download filter."""

    def __init__(self, home, monkeypatch):
        self.files, self.snapshot, self.revisions = home / "files", home / "c0ffee", []
        self.files.mkdir()
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self.download)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self.resolve)
        monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: [])

    def resolve(self, _, name, revision):
        self.revisions.append(revision)
        return str(self.snapshot / name)

    def download(self, _, revision, allow_patterns):
        assert revision == self.snapshot.name
        for file in filter(lambda path: path.is_file(), self.files.rglob("*")):
            name = file.relative_to(self.files).as_posix()
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, self.snapshot / name)
        return str(self.snapshot)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    return Hub(tmp_path, monkeypatch)


@pytest.mark.parametrize("source", ["org/model", "hf://org/model"])
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClass"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, "rope_type='proportional'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"model_type": "mamba"}, "model_type 'mamba'"),
    ],
)
def test_a_config_is_refused_before_its_weights_are_fetched(remote, source, name, changes, message):
    checkpoints.write_folder(remote.files, name, **changes)
    with pytest.raises(InputError, match=f"{message}.*--tokenizer-only"):
        read_model(source, "original", graph="auto")
    assert not list(remote.snapshot.glob("*.safetensors"))


def test_the_weights_come_from_the_revision_that_was_read(remote):
    checkpoints.write_folder(remote.files, "gpt2")
    source = open_source("org/model", revision="v2")
    source.model(source.tokenizer(), ExportOptions())
    assert remote.revisions == ["v2", "c0ffee"] and source.origin.revision == "c0ffee"
    with pytest.raises(InputError, match="--revision is for org/model"):
        open_source(remote.files, revision="v2")


def test_a_modules_folder_is_fetched_under_any_name(remote):
    made = seeded.recorded()["sentence"]
    (seeded.write_folder(remote.files, made) / "2_Dense").rename(remote.files / "2_Dense_1024")
    file = remote.files / "modules.json"
    file.write_text(file.read_text().replace("2_Dense", "2_Dense_1024"))
    assert read_model("org/model").network.sentence.dense_widths


def test_a_keras_hub_name_says_what_keras_hub_ignores(remote):
    checkpoints.write_folder(remote.files, "gpt2", layer_norm_epsilon=0.1, resid_pdrop=0.0)
    vocabulary, merges = tiny.trained()
    (remote.files / "vocab.json").write_text(json.dumps(vocabulary))
    (remote.files / "merges.txt").write_text("\n".join(merges), "utf-8")
    (caution,) = InProcess("hf://org/model").user_warnings
    assert "departs from config.json in its epsilon" in caution
    assert read_model("hf://org/model", "original").network.weights.body.final_norm.epsilon == 0.1


def clip_preset(folder):
    text = hub.CLIPTextEncoder(1000, 8, 8, 1, 2, 8)
    vision = hub.CLIPVisionEncoder(4, 8, 1, 2, 8, image_shape=(8, 8, 3))
    tokenizer = hub.CLIPTokenizer(*tiny.clip_vocabulary())
    converter = keras_hub.layers.CLIPImageConverter(image_size=(8, 8))
    for part in (hub.CLIPBackbone(vision, text, 8), tokenizer, converter):
        part.save_to_preset(folder)
    return hub.CLIPPreprocessor(tokenizer)({"prompts": ["A cat"], "images": None})


def gemma3_preset(folder):
    symbols = ("<bos>", "<eos>", "<pad>", "<start_of_image>", "<end_of_image>", "<img>")
    tokenizer = hub.Gemma3Tokenizer(tiny.proto(user_defined_symbols=symbols))
    for part in (hub.Gemma3Backbone(600, 8, 1, 2, 1, 8, 8, 4), tokenizer):
        part.save_to_preset(folder)
    return hub.Gemma3CausalLMPreprocessor(tokenizer)({"prompts": ["A cat"], "responses": [""]})[0]


@pytest.mark.parametrize("save", [clip_preset, gemma3_preset])
@pytest.mark.slow
def test_a_preset_as_a_conversion_script_saves_it(remote, save):
    """Each part by itself, with no preprocessor.json."""
    wanted = save(remote.files)
    ours = InProcess("hf://org/model", tokenizer_only=True)
    assert (ours.ask("preprocess", ["A cat"])["token_ids"] == wanted["token_ids"]).numpy().all()
    small = {path.name for path in remote.files.rglob("*.*") if path.suffix != ".h5"}
    assert {path.name for path in remote.snapshot.rglob("*.*")} == small
    assert InProcess("hf://org/model").verify("embed") == "keras-hub"


def test_an_older_keras_hub_is_told_which_version_it_needs(tmp_path, monkeypatch):
    tiny.tokenizer().save_to_preset(tmp_path)
    (tmp_path / "config.json").write_text('{"registered_name": "keras_hub>NextBackbone"}')
    (tmp_path / "metadata.json").write_text('{"keras_hub_version": "0.31.0"}')
    monkeypatch.setattr(versions, "version", lambda _: "0.29.1")
    with pytest.raises(InputError, match=r"needs? keras-hub 0.31.0, and 0.29.1 is installed"):
        encode(tmp_path, "a")
    with pytest.raises(InputError, match=r"pip install 'keras-hub>=0.32'"):
        open_source("a_preset_of_next_year")


def test_pip_installs_the_newest_keras_hub_that_is_supported():
    assert keras_hub.__version__.startswith(f"{versions.NEWEST_KERAS_HUB}.")
