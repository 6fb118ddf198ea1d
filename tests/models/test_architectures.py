"""Runs tiny random KerasHub models of each architecture through our decoder."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

from tests.support import tiny
from tests.support.in_process import shared_batch_threads
from tests.support.models import assert_greedy, log_probabilities
from tfexport.errors import InputError
from tfexport.format import payloads
from tfexport.models.decoding import prompt_lookup, rules, scoring, tuned_stepper
from tfexport.models.decoding.output_processor import OutputProcessor
from tfexport.models.decoding.sampling import SamplingParams
from tfexport.models.decoding.scheduler import Scheduler
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.models.families.base import for_keras_class
from tfexport.models.kerashub.precision import in_float32
from tfexport.models.tuned.decoder import Decoder
from tfexport.models.tuned.weights import load
from tfexport.ops.ragged import to_dense
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.input_template import InputTemplate

SIZES = {"vocabulary_size": 50, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 48}
HEADS = SIZES | {"num_query_heads": 4, "num_key_value_heads": 2}
GEMMA2 = HEADS | {"head_dim": 16, "use_post_ffw_norm": True, "use_post_attention_norm": True}
GEMMA2 |= {"attention_logit_soft_cap": 2.0, "final_logit_soft_cap": 5.0}
GEMMA2 |= {"use_sliding_window_attention": True, "sliding_window_size": 5}
GEMMA2 |= {"query_head_dim_normalize": False}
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
    "gemma": lambda: models.GemmaBackbone(**HEADS, head_dim=16),
    "gemma2": lambda: models.GemmaBackbone(**GEMMA2),
    "gemma3": lambda: models.Gemma3Backbone(
        **GEMMA2 | {"num_layers": 6}, image_size=8, global_rope_scaling_factor=8.0
    ),
    "phi3": lambda: models.Phi3Backbone(**HEADS),
    # Every row is past the original length, since the reference runs each in one piece.
    "phi3_longrope": lambda: models.Phi3Backbone(
        **HEADS,
        max_sequence_length=128,
        pretraining_sequence_length=2,
        rope_scaling_type="su",
        rope_scaling_short_factor=[1.0, 2.0, 3.0, 4.0],
        rope_scaling_long_factor=[2.0, 3.0, 5.0, 9.0],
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


def model_of(backbone):
    return load(for_keras_class(type(backbone)).from_keras(backbone))


def score(decoder, ids, length):
    rows = TokenRows.from_padded(ids, length)
    return to_dense(
        scoring.log_probabilities(decoder, scoring.ScoreTable(rows, 0))[:, 0], rows.splits
    )


def generator_of(model, speculates=True, batch_tokens=200, request_tokens=None):
    """Returns a function that generates greedily, with no end token."""
    settings = GenerationSettings(InputTemplate(), None, ())
    detokenizer = SimpleNamespace(bytes=tf.as_string, parts=lambda ids, _: tf.as_string(ids))
    output_processor = OutputProcessor(settings, detokenizer, is_seq2seq=False)
    stepper = tuned_stepper.TunedStepper(model, output_processor, speculates)
    # By default the cache is so small that rows must wait for it.
    stepper.max_batch_tokens = batch_tokens
    stepper.max_request_tokens = request_tokens or 2 * batch_tokens
    scheduler = Scheduler(stepper)

    def generate(ids, length, new_tokens):
        rows = tf.shape(length)
        greedy = SamplingParams(
            *(tf.fill(rows, value) for value in (0.0, 0, 1.0, 0.0, 0)), rules.pack(rows[0], {}, {})
        )
        state = output_processor.start(ids, length, new_tokens, tf.fill(rows, ""), greedy)
        return output_processor.completions(scheduler.generate(*state), length).ids

    return generate


@pytest.mark.rotating(3)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "llama3" else pytest.mark.slow) for n in BACKBONES]
)
def test_greedy_ids_and_scores(name, monkeypatch):
    # Small enough that the rows run in several groups.
    monkeypatch.setattr(scoring, "_GROUP_CACHE_BYTES", 50_000)
    backbone = tiny.randomized(BACKBONES[name]())
    model = model_of(backbone)
    generate = generator_of(model)
    ids = np.random.default_rng(0).integers(0, 50, (4, 20), np.int32)
    length = np.int32([3, 20, 4 if "longrope" in name else 1, 9])
    prompts = [row[:size].tolist() for row, size in zip(ids, length, strict=True)]

    @tf.function(autograph=False)
    @shared_batch_threads()
    def run(ids, length):
        return generate(ids, length, tf.fill([4], 55)), score(Decoder(model), ids, length)

    new_ids, scores = (tensor.numpy() for tensor in run(ids, length))
    generations = [
        SimpleNamespace(token_ids=row.tolist(), finish_reason="length") for row in new_ids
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
    (got,), (wanted,) = (log_probabilities(b, [[1, 2, 3]]) for b in (in_float32(narrow), wide))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.slow
def test_a_quantized_model_is_refused():
    backbone = BACKBONES["qwen2"]()
    backbone.quantize("int8")
    with pytest.raises(InputError, match="quantized"):
        in_float32(backbone)


class Watched(Decoder):
    """Records the work that it is given. It runs eagerly, so the shapes are real."""

    def __init__(self, name="qwen2"):
        self.backbone = tiny.randomized(BACKBONES[name]())
        self.model = model_of(self.backbone)
        super().__init__(self.model)
        self.logit_rows, self.passes, self.cache_tokens = [], [], []

    def forward(self, ids, positions, lengths, cache, **others):
        self.passes.append(tuple(ids.shape))
        self.cache_tokens.append(len(cache.keys) * int(cache.block_size) // len(self.spec.layers))
        return super().forward(ids, positions, lengths, cache, **others)

    def logits(self, hidden):
        self.logit_rows.append(len(hidden))
        return super().logits(hidden)


@pytest.fixture
def watched(monkeypatch, request):
    decoder = Watched(getattr(request, "param", "qwen2"))
    monkeypatch.setattr(tuned_stepper, "Decoder", lambda _: decoder)
    return decoder


def test_finished_rows_leave_the_batch(watched):
    length = tf.ones(3, tf.int32)
    generator_of(watched.model, speculates=False)(length[:, None], length, tf.constant([1, 5, 3]))
    assert watched.logit_rows == [3, 2, 2, 1, 1]


def generated(generate, prompts, count):
    ids, length = payloads.padded(prompts)
    return (
        generate(tf.constant(ids), tf.constant(length), tf.fill([len(prompts)], count))
        .numpy()
        .tolist()
    )


def test_drafts_save_passes_and_change_no_id(watched):
    plain = generated(generator_of(watched.model, speculates=False), [[3, 4]], 48)
    assert len(watched.passes) == 48
    watched.passes.clear()
    assert generated(generator_of(watched.model), [[3, 4]], 48) == plain
    assert len(watched.passes) < 36 and max(columns for _, columns in watched.passes) == 16


def test_drafts_follow_the_longest_and_then_the_latest_match():
    ids = tf.constant(
        [[1, 2, 3, 4, 9, 3, 5, 2, 3, 0], [7, 8, 7, 6, 7, 0, 0, 0, 0, 0], [5] + [0] * 9]
    )
    drafts, match_length = prompt_lookup.propose(ids, tf.constant([9, 5, 1]))
    assert drafts.numpy()[:2, :4].tolist() == [[4, 9, 3, 5], [6, 7, 6, 7]]
    assert match_length.numpy().tolist() == [2, 1, 0]


def test_drafting_backs_off_where_it_fails():
    min_ngram_match = prompt_lookup.next_min_match(
        min_ngram_match=tf.constant([3, 3, 3, 8]),
        match_length=tf.constant([3, 5, 2, 8]),
        num_accepted=tf.constant([0, 9, 0, 0]),
    )
    assert min_ngram_match.numpy().tolist() == [5, 2, 3, 8]


def test_a_shared_prefix_is_run_once_for_a_batch_and_for_the_next_request(watched):
    system = np.random.default_rng(0).integers(0, 50, 40).tolist()
    prompts = [[*system, row, 7] for row in range(4)]
    alone = [generated(generator_of(watched.model, False), [row], 6)[0] for row in prompts]
    watched.passes.clear()
    generate = generator_of(watched.model, False, batch_tokens=1000)
    assert generated(generate, prompts, 3) == [row[:3] for row in alone]
    assert watched.passes[:2] == [(1, 42), (3, 2)]
    watched.passes.clear()
    # Two streams alternate, and each sends all its ids again.
    for done in 3, 4, 5:
        for row in 0, 1:
            assert generated(generate, [prompts[row] + alone[row][:done]], 1) == [
                [alone[row][done]]
            ]
    assert watched.passes == [(1, 1)] * 6


def test_rows_that_have_ended_do_not_swell_a_request_s_share_of_the_cache(watched):
    prompts = np.random.default_rng(0).integers(0, 50, (8, 100)).tolist()
    # The share has room for two of these rows, and the cache for all.
    generate = generator_of(watched.model, False, batch_tokens=2000, request_tokens=400)
    for earlier in [1], [2]:
        generated(generate, [earlier], 1)
    generated(generate, prompts, 2)
    # Beside two of its rows lie the two earlier ones, which take one block each.
    assert max(watched.cache_tokens) == 2 * 192 + 2 * 64


def assert_continues(watched, prompts, completions):
    rows = [SimpleNamespace(token_ids=row, finish_reason="length") for row in completions]
    assert_greedy(watched.backbone, prompts, rows, [])


def test_short_rows_do_not_hold_as_much_cache_as_a_long_neighbour(watched):
    draw = np.random.default_rng(0).integers
    prompts = [draw(0, 50, length).tolist() for length in (900, 3, 5, 4, 7)]
    # Padded to the longest, these rows would take three times this budget.
    completions = generated(generator_of(watched.model, False, batch_tokens=1500), prompts, 4)
    assert_continues(watched, prompts, completions)
    assert (5, 1) in watched.passes and max(watched.cache_tokens) == 960 + 4 * 64


@pytest.mark.parametrize(
    ("watched", "most"),
    # Every layer of Mistral has a window, and every other one of Gemma 2.
    [("mistral", 128), ("gemma2", (128 + 1280) // 2)],
    indirect=["watched"],
)
def test_a_sliding_window_layer_keeps_only_its_window(watched, most):
    prompt = np.random.default_rng(0).integers(0, 50, 1200).tolist()
    generate = generator_of(watched.model, False, batch_tokens=5000)
    (first,) = generated(generate, [prompt], 12)
    assert watched.passes[-1] == (1, 1) and watched.cache_tokens[-1] <= most
    # One row goes on from the cache. The other shares a start that the window has left behind.
    watched.passes.clear()
    prompts = [prompt + first, [*prompt[:300], 7]]
    later = generated(generate, prompts, 2)
    assert_continues(watched, [prompt, *prompts], [first, *later])
    assert sum(rows * columns for rows, columns in watched.passes) < 320

    watched.cache_tokens.clear()
    got = score(watched, tf.constant([prompt]), tf.constant([1200]))[0, 1:]
    (table,) = log_probabilities(watched.backbone, [prompt])
    np.testing.assert_allclose(got, table[np.arange(1199), prompt[1:]], atol=1e-3)
    assert max(watched.cache_tokens) <= most + scoring.SCORED_CHUNK


def test_scoring_holds_logits_for_few_positions():
    decoder = Watched()
    score(decoder, tf.ones([8, 200], tf.int32), tf.fill([8], 200))
    assert sum(decoder.logit_rows) == 8 * 199 and max(decoder.logit_rows) <= 256
