"""Where an adapter and its base may lie, and the kinds that cannot be merged."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import checkpoints
from tests.support.in_process import InProcess
from tfexport.errors import InputError
from tfexport.format.export_options import ExportOptions
from tfexport.sources.opening import open_source


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write_folder(tmp_path, "lora_gpt2")


def configure(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def read_model(folder):
    source = open_source(folder)
    return source.model(source.tokenizer(), ExportOptions())


@pytest.mark.parametrize("place", ["beside", "relative"])
def test_the_base_is_found(folder, place):
    configure(folder, base_model_name_or_path="base" if place == "relative" else "/gone")
    if place == "beside":
        shutil.copytree(folder / "base", folder, dirs_exist_ok=True)
    wanted = checkpoints.recorded()["lora_gpt2"]["embeddings"][0]
    got = InProcess(folder).ask("embed", checkpoints.TEXTS[:1])["embedding"]
    np.testing.assert_allclose(got[0, :8], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"a_variant_of_next_year": True}, "a_variant_of_next_year"),
        ({"base_model_name_or_path": "/gone"}, "names '/gone' as its base model"),
    ],
)
def test_an_adapter_that_cannot_be_merged(folder, changes, message):
    configure(folder, **changes)
    with pytest.raises(InputError, match=message):
        read_model(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("h.7.attn.c_attn", "h.7.attn.c_attn.weight, which is not in"),
        ("h.0.mlp.c_fc", "do not fit"),
    ],
)
def test_no_tensor_of_an_adapter_is_passed_over(folder, name, message):
    weights = load_file(file := folder / "adapter_model.safetensors")
    extra = {
        f"base_model.model.transformer.{name}.lora_{x}.weight": np.ones((2, 2), "f") for x in "AB"
    }
    save_file(weights | extra, file)
    with pytest.raises(InputError, match=message):
        read_model(folder)


def test_a_pickled_adapter_is_refused(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match=r"pickled weights \(adapter_model.bin"):
        read_model(folder)
