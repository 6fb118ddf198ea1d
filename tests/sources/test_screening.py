"""Loading a source runs no code from it."""

import json
import zipfile

import keras
import pytest

from tests.support import tiny
from tfexport.errors import InputError
from tfexport.sources.opening import open_source


def named(module, kind, config):
    return {"module": module, "class_name": kind, "config": config, "registered_name": kind}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    home, model = tmp_path_factory.mktemp("saved"), tiny.gpt2()
    model.save_to_preset(home / "preset")
    model.save(home / "model.keras")
    return home


HOSTILE = [
    named("planted", "Layer", {}),
    named("keras_planted", "Layer", {}),
    named("builtins", "function", "exec"),
    named("keras.utils", "get_file", {}),
    named("keras.layers", "Lambda", {}),
    named("keras.layers", "TFSMLayer", {"filepath": "."}),
    named(None, "__lambda__", {"value": []}),
]


@pytest.mark.parametrize("hostile", HOSTILE, ids=range(len(HOSTILE)))
def test_a_config_that_names_code_is_refused(saved, tmp_path, monkeypatch, hostile):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("planted", "keras_planted"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('it ran')")
    for name in ("config.json", "task.json", "preprocessor.json", "tokenizer.json"):
        before = (file := saved / "preset" / name).read_text()
        config = json.loads(before)
        config["config"]["dtype"] = hostile
        file.write_text(json.dumps(config))
        try:
            with pytest.raises(InputError, match=f"{name} names .* could run code"):
                open_source(saved / "preset")
        finally:
            file.write_text(before)
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(named("keras", "Sequential", [hostile])))
    with pytest.raises(InputError, match="could run code"):
        open_source(tmp_path / "model.keras")


def test_weights_that_may_be_pickled_are_refused(tmp_path):
    keras.saving.save_model(keras.Sequential(), tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras", "a") as archive:
        archive.writestr("model.weights.npz", "")
    with pytest.raises(InputError, match="may be pickled"):
        open_source(tmp_path / "model.keras")


def test_what_keras_hub_saves_passes(saved):
    for name in ("preset", "model.keras"):
        assert open_source(saved / name).tokenizer().pipeline.ids == tiny.trained()[0]


@pytest.mark.slow
def test_a_transformers_folders_own_code_is_not_imported(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('it ran')")
    own = {"auto_map": {"AutoConfig": "planted.Config", "AutoTokenizer": ["planted.Own", None]}}
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        content = json.loads((gpt2_folder / name).read_text())
        (tmp_path / name).write_text(json.dumps(content | (own if "config" in name else {})))
    with pytest.raises(InputError, match="never runs"):
        open_source(tmp_path).tokenizer()
    settings = own | {"tokenizer_class": "GPT2Tokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=r"planted\.Own.*--ignore-remote-code"):
        open_source(tmp_path).tokenizer()
    stock = open_source(tmp_path, ignore_remote_code=True)
    assert stock.tokenizer().reference(["Hello"]) == [[15496]]
