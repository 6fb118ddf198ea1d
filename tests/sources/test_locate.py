"""Which copy a name leads to. The hubs are stand-ins, so nothing here uses the network."""

from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import kagglehub
import keras_hub
import numpy as np
import pytest
from kagglehub.cache import Cache
from kagglehub.exceptions import KaggleApiHTTPError
from kagglehub.handle import parse_model_handle

from tests.support import tiny
from tfexport.errors import InputError
from tfexport.sources.locate import locate
from tfexport.sources.opening import open_source

KERAS, PUBLISHER = "keras/gpt2_base_en", "openai-community/gpt2"
HANDLE = "keras/gpt2/keras/gpt2_base_en/3"


class Hubs:
    def __init__(self, folder):
        self.folder, self.online, self.cached, self.asked = folder, set(), {}, []

    def download(self, name, path=None, **_):
        self.asked.append(name)
        if name not in self.online:
            raise ConnectionError("no route")
        if path and not (self.folder / path).exists():
            raise ValueError(f"{path} is not present in the model files")
        return str(self.folder / (path or ""))

    def from_cache(self, repo, name):
        return str(self.folder / name) if name in self.cached.get(repo, ()) else None


@pytest.fixture
def hubs(monkeypatch, tmp_path):
    fake = Hubs(tmp_path / "files")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "c0ffee/config.json")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", fake.from_cache)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: [])
    monkeypatch.setattr(kagglehub, "model_download", fake.download)
    monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path / "kaggle"))
    return fake


@pytest.mark.parametrize(
    ("hub", "online", "asked"),
    [
        ("auto", {KERAS, PUBLISHER, HANDLE}, [KERAS]),
        ("auto", {PUBLISHER, HANDLE}, [KERAS, PUBLISHER]),
        ("auto", {HANDLE}, [KERAS, PUBLISHER, HANDLE]),
        ("kaggle", {KERAS, HANDLE}, [HANDLE]),
    ],
)
def test_the_order_of_hubs(hubs, hub, online, asked):
    hubs.online = online
    location = locate("gpt2_base_en", hub, with_weights=True)
    assert hubs.asked == asked
    assert location.used.endswith(asked[-1]) and location.name == "gpt2_base_en"


def test_a_copy_on_disk_comes_first_if_it_is_whole(hubs):
    hubs.online = {KERAS}
    hubs.cached = {PUBLISHER: ["config.json", "tokenizer.json", "vocab.json", "merges.txt"]}
    assert locate("gpt2_base_en", "auto", with_weights=False).used == f"hf://{PUBLISHER}"
    assert not hubs.asked
    assert locate("gpt2_base_en", "auto", with_weights=True).used == f"hf://{KERAS}"

    cache, handle = Cache(), parse_model_handle(HANDLE)
    Path(cache.get_path(handle)).mkdir(parents=True)
    cache.mark_as_complete(handle)
    assert locate("gpt2_base_en", "auto", with_weights=True).used == f"kaggle://{HANDLE}"


def test_every_failed_hub_is_reported(hubs):
    hubs.online = {HANDLE}
    with pytest.raises(InputError, match=f"(?s){KERAS}.*no route.*{PUBLISHER}"):
        locate("gpt2_base_en", "hf", with_weights=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gpt2_bse_en", "Did you mean gpt2_base_en"),
        ("gpt2", "Did you mean gpt2_"),
        ("./missing", "no file or folder"),
        ("models/missing.keras", "no file or folder"),
        ("", "no file or folder"),
        ("s3://bucket/model", "s3:// is not a source"),
        ("kaggle://keras/gpt2", "not a Kaggle model"),
    ],
)
def test_a_wrong_name_needs_no_network(hubs, source, message):
    with pytest.raises(InputError, match=message):
        locate(source, "auto", with_weights=True)
    assert not hubs.asked


@pytest.mark.parametrize("with_weights", [False, True])
def test_a_kaggle_preset_loads(hubs, with_weights):
    model = tiny.gpt2()
    model.save_to_preset(hubs.folder)
    hubs.online = {"me/gpt2/keras/tuned"}
    source = open_source("kaggle://me/gpt2/keras/tuned", with_weights=with_weights)
    assert (source.name, source.default_match) == ("tuned", "tf-data")
    assert source.keras_preprocessor.sequence_length == 16
    assert source.tokenizer("preset").pipeline.ids == tiny.trained()[0]
    for got, wanted in zip(source._load(None, "auto").weights, model.backbone.weights, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("status", [404, 503, None])
def test_a_config_that_cannot_be_fetched_is_not_left_unscreened(monkeypatch, tmp_path, status):
    def download(handle, path):
        if path == "preprocessor.json":
            response = SimpleNamespace(status_code=status)
            raise KaggleApiHTTPError("refused", response) if status else ConnectionError("reset")
        return str(tmp_path / path)

    monkeypatch.setattr(kagglehub, "model_download", download)
    if status == 404:
        assert locate(f"kaggle://{HANDLE}", "auto", with_weights=False).path == tmp_path
    else:
        with pytest.raises(InputError, match="Could not download"):
            locate(f"kaggle://{HANDLE}", "auto", with_weights=False)


@pytest.mark.kaggle
def test_the_publishers_checkpoint_equals_the_kaggle_preset():
    load = keras_hub.models.CausalLM.from_preset
    preset, publisher = load("gpt2_base_en"), load(f"hf://{PUBLISHER}")
    for got, wanted in zip(publisher.backbone.weights, preset.backbone.weights, strict=True):
        np.testing.assert_array_equal(got, wanted)
    ours, theirs = open_source(publisher), open_source(preset)
    assert ours.tokenizer().pipeline.config == theirs.tokenizer().pipeline.config
    assert ours.keras_preprocessor.sequence_length == theirs.keras_preprocessor.sequence_length
