"""KerasHub's text tasks on the traced graph. scripts/model_table.py exports every one whole."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

import tfexport
from tests.support import tiny
from tests.support.in_process import InProcess
from tests.support.keras_classes import NEEDS_MEDIA, NOT_EXPORTED, TASKS, task_of
from tests.support.task_checks import SIGNATURES, TEXTS, check_export, greedy_in_python, kind_of
from tfexport.format.payloads import trimmed
from tfexport.models.families.base import for_keras_class
from tfexport.models.kerashub.tasks import require_text_model

slow = pytest.mark.slow


def is_traced(cls):
    try:
        for_keras_class(cls.backbone_cls)
    except tfexport.InputError:
        return True
    # The tuned graph pools only an encoder's states.
    return cls.__name__ in ("Gemma3TextEmbedder", "Qwen3TextEmbedder")


# A class that KerasHub adds joins these by itself.
TRACED = sorted(name for name in TASKS.keys() - NOT_EXPORTED.keys() if is_traced(TASKS[name]))


@slow
@pytest.mark.rotating(len(TRACED))
@pytest.mark.parametrize("name", TRACED)
def test_an_export(name, tmp_path):
    task = task_of(name)
    manifest = check_export(task, tmp_path, signatures=sorted(SIGNATURES[kind_of(type(task))]))
    assert manifest.graph.kind == "traced"


@pytest.mark.parametrize("name", NEEDS_MEDIA)
def test_a_model_that_needs_more_than_text_is_refused(name):
    with pytest.raises(tfexport.InputError, match=f"{NEEDS_MEDIA[name]}.*--tokenizer-only"):
        require_text_model(TASKS[name])


def rows_of(reply):
    ids = trimmed(reply["token_ids"], reply["length"])
    return list(zip(ids, reply["completion"], reply["finish_reason"], strict=True))


@slow
def test_each_row_follows_its_own_options():
    """The tuned graph is held to other references, and the same seed must draw the same."""
    prompts = [TEXTS[0], "The", TEXTS[0] * 9, "a b", "Hello", "Once"]
    tuned = InProcess(model := tiny.gpt2())
    (whole,) = tuned.ask("generate", prompts[4:5], max_new_tokens=9)["completion"]
    options = {
        # The first needs the cache to grow twice.
        "max_new_tokens": [300, 9, 5, 0, 20, 12],
        "temperature": [0.9, 1.0, 0.0, 0.0, 0.0, 0.7],
        "top_k": [0, 5, 0, 0, 0, 0],
        "top_p": [1.0, 1.0, 1.0, 1.0, 1.0, 0.6],
        "repetition_penalty": [1.0, 1.0, 3.0, 1.0, 1.0, 1.2],
        "seed": [1, 2, 0, 0, 0, 3],
        "stop": ["", "", "", "", whole.decode().strip("\ufffd")[-1], ""],
    }
    traced = InProcess(model, graph="traced")
    assert traced.manifest.graph.reason == "that was asked for"
    wanted, got = (rows_of(x.ask_graph("generate", prompts, **options)) for x in (tuned, traced))
    assert (len(wanted[0][0]), wanted[4][2]) == (300, b"stop") and got == wanted
    wanted, got = (x.ask_graph("score", prompts)["logprobs"] for x in (tuned, traced))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_subclass_that_overrides_call_is_traced():
    class Contrary(models.BertTextClassifier):
        def call(self, inputs, training=None):
            return -super().call(inputs, training=training)

    stock = task_of("BertTextClassifier")
    task = tiny.randomized(Contrary(stock.backbone, 3, stock.preprocessor))
    ours = InProcess(task)
    assert ours.manifest.graph.reason == "the model has its own Contrary.call"
    wanted = task(task.preprocessor(TEXTS))
    np.testing.assert_allclose(ours.ask_graph("classify", TEXTS)["logits"], wanted, atol=1e-4)
    with pytest.raises(tfexport.InputError, match=r"Contrary\.call.*--graph auto"):
        InProcess(task, graph="tuned")
    assert InProcess(stock).manifest.graph.kind == "tuned"


@slow
def test_a_classifier_with_its_own_head():
    class Deep(models.TextClassifier):
        def __init__(self, backbone, preprocessor):
            self.backbone, self.preprocessor = backbone, preprocessor
            x = keras.layers.Dense(8, "relu")(backbone(backbone.input)["sequence_output"][:, 0])
            super().__init__(inputs=backbone.input, outputs=keras.layers.Dense(4, "softmax")(x))

    stock = task_of("BertTextClassifier")
    task = tiny.randomized(Deep(stock.backbone, stock.preprocessor))
    ours, wanted = InProcess(task), task(task.preprocessor(TEXTS))
    for signature, output in (("classify", "probabilities"), ("predict", task.output_names[0])):
        np.testing.assert_allclose(ours.ask_graph(signature, TEXTS)[output], wanted, atol=1e-4)


@pytest.mark.rotating(2)
@slow
@pytest.mark.parametrize("form", ["folder", "file"])
def test_a_saved_task_with_lora(form, tmp_path):
    task = task_of("BloomCausalLM")
    task.backbone.enable_lora(2, target_layer_names=["query_dense", "value_dense"])
    assert any("lora" in weight.name for weight in tiny.randomized(task).weights)
    if form == "folder":
        task.save_to_preset(str(source := tmp_path / "preset"))
    else:
        task.save(source := tmp_path / "task.keras")
    reply = InProcess(source).ask_graph("generate", TEXTS[:1], max_new_tokens=6)
    assert reply["token_ids"].tolist() == [greedy_in_python(task, TEXTS[0], 6)]


@pytest.mark.rotating(2)
@slow
@pytest.mark.parametrize("name", ["Gemma4CausalLM", "T5Gemma2Seq2SeqLM"])
def test_a_multimodal_model_serves_its_text_path(name):
    task = task_of(name)
    ours = InProcess(task)
    assert ours.manifest.graph.text_only
    reply = ours.ask_graph("generate", TEXTS[:1], max_new_tokens=6)
    assert reply["token_ids"].tolist() == [greedy_in_python(task, TEXTS[0], 6)]


def test_a_failed_trace_names_the_layer_and_restores_keras():
    class Impatient(keras.layers.LayerNormalization):
        def call(self, states):
            return super().call(states) * (1.0 if tf.executing_eagerly() else int(states.shape[1]))

    task, update = task_of("OPTCausalLM"), keras.src.backend.core.slice_update
    task.backbone.layer_norm.__class__ = Impatient
    with pytest.raises(tfexport.InputError, match=r"traced in Impatient\.call\(\).*keras\.ops"):
        InProcess(task)
    assert keras.src.backend.core.slice_update is update and "call" not in vars(task.backbone)
