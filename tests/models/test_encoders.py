"""Tiny random KerasHub models of each architecture, through our encoder."""

import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

from tests.support import encoders, tiny
from tests.support.encoders import SIZES, assert_close
from tfexport.models import hidden_states as states_module
from tfexport.models.families.base import for_keras_class
from tfexport.models.hidden_states import hidden_states, row_encoder
from tfexport.models.kerashub.heads import read_classifier
from tfexport.models.kerashub.precision import task_in_float32
from tfexport.models.tuned import encoder, neighbours
from tfexport.models.tuned.heads import apply_dense
from tfexport.models.tuned.weights import load
from tfexport.tokenizer.framing import TokenRows

LENGTHS = [3, 20, 0, 1, 9, 20, 8]
PADDING = 7


def clip(activation):
    return models.CLIPTextEncoder(50, 32, **SIZES, intermediate_activation=activation)


BACKBONES = {
    "bert": lambda: models.BertBackbone(50, **SIZES),
    "distilbert": lambda: models.DistilBertBackbone(50, **SIZES),
    "roberta": lambda: models.RobertaBackbone(50, **SIZES),
    "xlm_roberta": lambda: models.XLMRobertaBackbone(50, **SIZES),
    "clip_quick_gelu": lambda: clip("quick_gelu"),
    "clip_gelu": lambda: clip("gelu"),
    "mistral": lambda: models.MistralBackbone(50, 2, 4, 32, 48, 2, sliding_window=5),
}


def states_and_inputs(backbone, masked_id=-1):
    """Ours for rows of `LENGTHS`, and the same rows padded for KerasHub."""
    random, inside = np.random.default_rng(0), np.arange(20) < np.int32(LENGTHS)[:, None]
    ids, segments = (random.integers(0, n, inside.shape, np.int32) for n in (50, 2))
    ids[1, 4] = PADDING
    model = load(for_keras_class(type(backbone)).from_keras(backbone))
    splits = np.cumsum([0, *LENGTHS], dtype=np.int32)
    rows = TokenRows(*map(tf.constant, (ids[inside], segments[inside], splits)))
    mask = (inside & (ids != masked_id)).astype("int32")
    inputs = {"token_ids": ids, "segment_ids": segments, "padding_mask": mask}
    return hidden_states(row_encoder(model), rows, True, ["mean", "cls"], masked_id), inputs


def call(model, inputs):
    result = model({name: inputs[name] for name in model.input})
    return np.asarray(result["sequence_output"] if isinstance(result, dict) else result)


@pytest.mark.parametrize("name", BACKBONES)
def test_hidden_states(name, monkeypatch):
    # Small enough for several groups, and for a decoder several chunks.
    monkeypatch.setattr(encoder.Encoder, "group_tokens", 60)
    monkeypatch.setattr(states_module, "_DECODER_CHUNK", 32)
    backbone = tiny.randomized(BACKBONES[name]())
    states, inputs = states_and_inputs(backbone, PADDING if "bert" in name else -1)
    wanted, order = call(backbone, inputs), states.order.numpy()
    assert order.tolist() == [1, 5, 4, 6, 0, 3]
    assert_close(states.tokens, np.concatenate([wanted[row, : LENGTHS[row]] for row in order]))
    means = [wanted[row][inputs["padding_mask"][row] > 0].mean(0) for row in order]
    assert_close(states.pools["mean"], means)


def test_dense_layers_see_no_padding_and_attention_only_the_longest_row(monkeypatch):
    shapes, matmul = set(), tf.matmul

    def watched(*arguments, **options):
        shapes.add(tuple((result := matmul(*arguments, **options)).shape))
        return result

    backbone = BACKBONES["distilbert"]()
    monkeypatch.setattr(tf, "matmul", watched)
    states_and_inputs(backbone)
    # 61 tokens, rounded up to the kernel's 8 lanes.
    assert {shape[-1] for shape in shapes if len(shape) < 4} == {64}
    assert {shape for shape in shapes if len(shape) == 4} == {(6, 4, 20, 20), (6, 4, 20, 8)}


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "XLMRoberta"])
def test_heads(family):
    backbone = getattr(models, f"{family}Backbone")(50, **SIZES)
    task = tiny.randomized(getattr(models, f"{family}TextClassifier")(backbone, 3))
    states, inputs = states_and_inputs(backbone)
    logits = apply_dense(load(read_classifier(task)).layers, states.pools["cls"])
    assert_close(logits, call(task, inputs)[states.order])


def test_a_mixed_precision_classifier_with_lora_is_widened():
    narrow, wide = (encoders.classifier("DistilBert", dtype=d) for d in ("mixed_bfloat16", None))
    for task in (narrow, wide):
        task.backbone.enable_lora(rank=2)
        tiny.randomized(task, seed=1)
    task = task_in_float32(narrow)
    states, inputs = states_and_inputs(task.backbone)
    logits = apply_dense(load(read_classifier(task)).layers, states.pools["cls"])
    assert_close(logits, call(wide, inputs)[states.order])


def test_neighbours():
    table = np.random.default_rng(0).normal(size=(300, 6)).astype("float32")
    table[5] = 0
    ids = np.int32([*range(6, 290), 7, 7])
    found, cosines = neighbours.nearest(
        table, neighbours.inverse_norms(table), tf.range(300) < 290, ids
    )
    for id_, got, values in zip(ids, found, cosines, strict=True):
        size = np.linalg.norm
        others = [other for other in range(290) if other not in (id_, 5)]
        scores = table[others] @ table[id_] / size(table[others], axis=1) / size(table[id_])
        best = np.argsort(-scores)[:5]
        assert got.numpy().tolist() == [others[i] for i in best]
        assert_close(values, scores[best])
