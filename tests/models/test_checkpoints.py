"""Whole exports of random checkpoints that are laid out as their publishers' are."""

import json

import keras_hub
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import tfexport
from tests.support import tiny

pytestmark = pytest.mark.slow

SHAPES = {
    "input_layernorm": [16],
    "post_attention_layernorm": [16],
    "self_attn.q_proj": [32, 16],
    "self_attn.k_proj": [16, 16],
    "self_attn.v_proj": [16, 16],
    "self_attn.o_proj": [16, 32],
    "self_attn.q_norm": [8],
    "self_attn.k_norm": [8],
    "mlp.gate_proj": [24, 16],
    "mlp.up_proj": [24, 16],
    "mlp.down_proj": [16, 24],
}
CONFIG = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 640,
    "hidden_size": 16,
    "intermediate_size": 24,
    "head_dim": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
    "max_position_embeddings": 200,
}


@pytest.mark.slow
def test_a_qwen3_folder_with_a_chat_template(tmp_path):
    vocabulary, merges = tiny.trained()
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.NFC(),
        pre_tokenizers.ByteLevel(False),
    )
    tokenizer.add_special_tokens([tiny.END, "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "<|im_start|>{{ messages[0].content }}<|im_end|><think>"
    settings = {"eos_token": "<|im_end|>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    shapes = {f"layers.0.{name}": shape for name, shape in SHAPES.items()}
    shapes |= {"embed_tokens": [640, 16], "norm": [16]}
    random = np.random.default_rng(0)
    weights = {f"model.{k}.weight": random.normal(size=v).astype("f") for k, v in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")

    options = {"match": "preset", "signatures": ["generate_ids", "align"]}
    manifest = tfexport.export(tmp_path, tmp_path / "out", **options).manifest
    assert (manifest.model.context_window, manifest.model.end_ids) == (200, [602])
    assert manifest.teacher.match == "original"
    python = keras_hub.tokenizers.Tokenizer.from_preset(str(tmp_path))
    wanted = python(["<|im_start|>Hello there<|im_end|><think>"])
    assert tfexport.Client(tmp_path / "out").chat_prompts(["Hello there"]) == wanted


@pytest.mark.large
def test_weights_past_2_gb(tmp_path):
    """Needs about 16 GB of memory. One stacked tensor passes 2 GiB on its own."""
    backbone = keras_hub.models.GPT2Backbone(601, 2, 4, 1024, 270_000, 0.0, 64)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tiny.tokenizer())
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
    report = tfexport.export(model, tmp_path, max_new_tokens=2)
    assert report.manifest.verification.prompts == 4
    assert sum(path.stat().st_size for path in report.path.glob("variables/*")) > 4e9
