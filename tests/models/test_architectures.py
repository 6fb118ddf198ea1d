"""Tiny random KerasHub models of each architecture, through our decoder."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

from tests.support import tiny
from tests.support.models import assert_greedy, log_probabilities
from tfexport.errors import InputError
from tfexport.models import batching
from tfexport.models.decoder import Decoder
from tfexport.models.generation import Generator
from tfexport.models.sampling import Sampling
from tfexport.models.scoring import log_probabilities as score
from tfexport.sources.kerashub import decoders

SIZES = {"vocabulary_size": 50, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 48}
HEADS = SIZES | {"num_query_heads": 4, "num_key_value_heads": 2}
BACKBONES = {
    "llama3": lambda **k: models.Llama3Backbone(
        **HEADS,
        rope_frequency_adjustment_factor=8.0,
        rope_low_freq_factor=1.0,
        rope_high_freq_factor=4.0,
        rope_pretraining_sequence_length=64,
        **k,
    ),
    "mistral": lambda: models.MistralBackbone(**HEADS, sliding_window=5, rope_scaling_factor=2.0),
    "qwen2": lambda: models.QwenBackbone(**HEADS, sliding_window_size=3),
    "qwen3": lambda: models.Qwen3Backbone(
        **HEADS, head_dim=16, tie_word_embeddings=False, sliding_window_size=7
    ),
    "smollm3": lambda: models.SmolLM3Backbone(
        **SIZES,
        num_attention_heads=4,
        num_key_value_heads=1,
        attention_bias=True,
        attention_dropout=0.0,
        rope_layer_enabled_list=[True, False],
        layer_types=["full_attention"] * 2,
        mlp_bias=True,
        layer_norm_epsilon=1e-3,
        max_position_embeddings=128,
        rope_theta=1000.0,
        partial_rotary_factor=1.0,
    ),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_greedy_ids_and_scores(name, monkeypatch):
    # Small enough that the rows run in several groups.
    monkeypatch.setattr(batching, "_GROUP_CACHE_BYTES", 50_000)
    backbone = tiny.randomized(BACKBONES[name]())
    model = decoders.reader_for(type(backbone))(backbone)
    ids, length = (
        np.random.default_rng(0).integers(0, 50, (4, 20), np.int32),
        np.int32([3, 20, 1, 9]),
    )
    prompts = [row[:size].tolist() for row, size in zip(ids, length, strict=True)]

    @tf.function(autograph=False)
    def run(ids, length):
        greedy = Sampling(*(tf.fill([4], value) for value in (0.0, 0, 1.0, 1.0, 0)))
        generate = Generator(Decoder(*model), SimpleNamespace(bytes=tf.as_string), ())
        rows = generate(ids, length, length + 55, tf.fill([4], ""), greedy)
        return rows.ids, score(Decoder(*model), ids, length)

    made, scores = (tensor.numpy() for tensor in run(ids, length))
    generations = [
        SimpleNamespace(token_ids=row[size : size + 55].tolist(), finish_reason="length")
        for row, size in zip(made, length, strict=True)
    ]
    assert_greedy(backbone, prompts, generations, [])
    for prompt, got, table in zip(
        prompts, scores, log_probabilities(backbone, prompts), strict=True
    ):
        wanted = table[np.arange(len(prompt) - 1), prompt[1:]]
        np.testing.assert_allclose(got[1 : len(prompt)], wanted, atol=1e-3)


def test_mixed_precision_with_lora_is_widened():
    narrow, wide = (
        BACKBONES["llama3"](dtype=dtype, tie_word_embeddings=True)
        for dtype in ("mixed_bfloat16", "float32")
    )
    for backbone in (narrow, wide):
        tiny.randomized(backbone).enable_lora(rank=2)
        tiny.randomized(backbone, seed=1)
    (got,), (wanted,) = (
        log_probabilities(b, [[1, 2, 3]]) for b in (decoders.in_float32(narrow), wide)
    )
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_quantized_model_is_refused():
    backbone = BACKBONES["qwen2"]()
    backbone.quantize("int8")
    with pytest.raises(InputError, match="quantized"):
        decoders.in_float32(backbone)


class Watched(Decoder):
    """Records the work that it is given. It runs eagerly, so the shapes are real."""

    def __init__(self):
        backbone = tiny.randomized(BACKBONES["qwen2"]())
        super().__init__(*decoders.reader_for(type(backbone))(backbone))
        self.logit_rows = []

    def logits(self, hidden):
        self.logit_rows.append(len(hidden))
        return super().logits(hidden)


def test_finished_rows_leave_the_batch():
    decoder, length = Watched(), tf.ones(3, tf.int32)
    greedy = Sampling(*(tf.fill([3], value) for value in (0.0, 0, 1.0, 1.0, 0)))
    generate = Generator(decoder, SimpleNamespace(bytes=tf.as_string), ())
    generate(length[:, None], length, length + tf.constant([1, 5, 3]), tf.fill([3], ""), greedy)
    assert decoder.logit_rows == [3, 2, 2, 1, 1]


def test_scoring_holds_logits_for_few_positions():
    score(decoder := Watched(), tf.ones([8, 200], tf.int32), tf.fill([8], 200))
    assert sum(decoder.logit_rows) == 8 * 199 and max(decoder.logit_rows) <= 256
