"""Weights that the user may have trained get the ids that KerasHub's `fit()` feeds them."""

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf
from tokenizers.pre_tokenizers import ByteLevel

import tfexport
from tests.support import tiny
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tfexport.models.kerashub.training import training_match
from tfexport.sources.opening import open_source

hub = keras_hub.models
# KerasHub merges `'d` when it is called from Python, and `('` under tf.data.
TEXTS = ["open('data')", "the end"]


@pytest.fixture(scope="module")
def task():
    pieces = ["<s>", "<pad>", "</s>", "<mask>", *sorted(ByteLevel.alphabet()), "'d", "('", "th"]
    tokenizer = hub.RobertaTokenizer({x: i for i, x in enumerate(pieces)}, ["' d", "( '", "t h"])
    preprocessor = hub.RobertaTextClassifierPreprocessor(tokenizer, sequence_length=24)
    backbone = hub.RobertaBackbone(len(pieces), 1, 2, 16, 32, max_sequence_length=24)
    return tiny.randomized(hub.RobertaTextClassifier(backbone, 2, preprocessor))


@pytest.fixture(scope="module")
def predicted(task):
    found = task.predict(TEXTS, verbose=0)
    assert np.abs(found - task(task.preprocessor(TEXTS)))[0].max() > 1e-3
    return found


@pytest.mark.parametrize("form", ["live", "file", "folder"])
def test_a_task_answers_as_its_predict_does(task, predicted, form, tmp_path):
    source = {"live": task, "file": tmp_path / "task.keras", "folder": tmp_path}[form]
    if form != "live":
        (task.save if form == "file" else task.save_to_preset)(source)
    assert_close(InProcess(source).ask("classify", TEXTS)["logits"], predicted)


def test_a_bare_tokenizer_or_preprocessor_keeps_the_ids_of_python(task):
    layers = task.preprocessor, task.preprocessor.tokenizer
    assert [open_source(layer).default_match for layer in layers] == ["preset", "preset"]


def test_exportable_gives_a_tasks_preprocessor_with_the_ids_of_training(task, predicted):
    assert_close(task(tfexport.exportable(task)(TEXTS)), predicted)
    wanted = task.preprocessor(TEXTS)["token_ids"]
    assert np.array_equal(tfexport.exportable(task, match="preset")(TEXTS)["token_ids"], wanted)
    with pytest.raises(tfexport.InputError, match="has no preprocessor"):
        tfexport.exportable(hub.RobertaTextClassifier(task.backbone, 2, None))


def test_a_model_that_takes_ids_is_told_what_was_assumed(task):
    body = task.backbone
    model = keras.Model(body.input, body(body.input)[:, 0])
    source = open_source(model, preprocessor=task.preprocessor)
    assert source.default_match == "tf-data" and "--match preset" in source.match_warning


def test_keras_hub_is_asked_how_it_preprocesses(task, monkeypatch):
    assert training_match(task) == "tf-data"

    def in_python(self, x, **_):
        return self(self.preprocess_samples(tf.constant(x)))

    monkeypatch.setattr(keras_hub.src.utils.pipeline_model.PipelineModel, "predict", in_python)
    assert training_match(task) == open_source(task).default_match == "preset"


def test_attaching_a_model_leaves_the_source_as_it_was(task):
    source = open_source(task.preprocessor, chat_template="{{ messages }}")
    attached = source.with_attached(task, None, "trained")
    assert (attached.default_match, attached.chat_template) == ("tf-data", "{{ messages }}")
    assert (source.default_match, source.has_model, source.attached) == ("preset", False, None)
