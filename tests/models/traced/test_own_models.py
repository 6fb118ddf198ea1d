"""`predict` beside a user's own model, called in Python."""

import json
import shlex
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfexport
from tests.support import bad_requests, commands, own_models, tiny
from tests.support.in_process import InProcess
from tests.support.own_models import LENGTH, TEXTS, hub, on_states, preprocessor, vectorizer

PRICES = [[0.5, 1.0], [2.0, -1.0], [0.0, 0.0], [3.0, 4.0]]
slow = pytest.mark.slow


def check(model, wanted, padding, given=None, **inputs):
    """`wanted` holds the outputs for `TEXTS`."""
    ours = InProcess(model, preprocessor=given)
    reply = ours.ask_graph("predict", TEXTS, **inputs)
    assert reply.keys() == {*wanted, "error", "truncated"} and not any(reply["error"])
    for name, values in wanted.items():
        np.testing.assert_allclose(reply[name], values, atol=1e-5)
    assert ours.manifest.graph.padding == padding
    return reply


def test_heads_and_a_numeric_feature():
    model, layer = own_models.with_heads(), preprocessor()
    wanted = model(layer(TEXTS) | {"Price": tf.constant(PRICES)})
    before = [dict(vars(one)) for one in layer._flatten_layers()]
    reply = check(model, wanted, "longest", layer, Price=PRICES)
    assert reply["truncated"].tolist() == [False, False, False, True]
    for one, was in zip(layer._flatten_layers(), before, strict=True):
        assert vars(one).keys() == was.keys()


@slow
@pytest.mark.rotating(3)
def test_the_founding_subclass():
    model = own_models.Founding()
    check(model, {"output": model.predict(tf.constant(TEXTS), verbose=0)}, "longest")


@slow
def test_a_task_of_ones_own_gives_a_value_for_each_token():
    task = tiny.randomized(own_models.Tagger(own_models.backbone(), preprocessor()))
    check(task, {"tags": task(task.preprocessor(TEXTS))}, "full")


@slow
def test_a_head_that_sees_the_padding_keeps_it():
    model = on_states(layers.Lambda(lambda x: ops.mean(x, 1), output_shape=(16,)))
    model.preprocessor = layer = preprocessor()
    check(model, model(layer(TEXTS)), "full")


@slow
@pytest.mark.rotating(3)
def test_a_second_text():
    layer, body = preprocessor(), own_models.backbone()
    sides = {
        side: {k: keras.Input((None,), dtype="int32", name=f"{side}_{k}") for k in body.input}
        for side in ("query", "document")
    }
    score = layers.Dot(1, name="score")([body(x)["pooled_output"] for x in sides.values()])
    inputs = {x.name: x for side in sides.values() for x in side.values()}
    model, documents = tiny.randomized(keras.Model(inputs, score)), TEXTS[::-1]
    texts = {"query": TEXTS, "document": documents}
    given = {f"{side}_{k}": x for side in texts for k, x in layer(texts[side]).items()}
    ours = InProcess(model, preprocessor=layer).manifest.predictor.inputs
    assert list(ours) == ["text", "document"]
    wanted = {"score": model(given)}
    check(model, wanted, "longest", layer, document=documents)


@slow
def test_a_tokenizer_inside_a_model_that_takes_strings():
    tokenizer = hub.BertTokenizer(tiny.word_pieces(), sequence_length=12)

    class Reviews(keras.Model):
        def __init__(self):
            super().__init__()
            self.tokenizer = tokenizer
            self.table = layers.Embedding(tokenizer.vocabulary_size(), 4)

        def call(self, text):
            vectors = self.table(self.tokenizer(text))
            return {"last": vectors[:, -1], "sum": ops.sum(vectors, 1)}

    model = Reviews()
    check(model, model(tf.constant(TEXTS)), "full")


@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({"output_sequence_length": 6}, "longest"),
        pytest.param({"ngrams": 2}, "longest", marks=slow),
        pytest.param({"output_mode": "tf_idf"}, "longest", marks=slow),
        pytest.param({"output_mode": "multi_hot", "split": "character"}, "longest", marks=slow),
    ],
)
def test_a_text_vectorization_inside(options, padding):
    middle = [] if "output_mode" in options else own_models.bag_of_embeddings()
    stack = [vectorizer(**options), *middle, layers.Dense(2, name="mood")]
    model = tiny.randomized(keras.Sequential([keras.Input((1,), dtype="string"), *stack]))
    wanted = np.concatenate([model(tf.constant([[text]])) for text in TEXTS])
    check(model, {"mood": wanted}, padding)


@slow
def test_a_text_vectorization_that_is_given():
    layer, stack = vectorizer(output_sequence_length=6), own_models.bag_of_embeddings(False)
    model = keras.Sequential([keras.Input((6,), dtype="int64"), *stack])
    check(model, {stack[-1].name: model(layer(TEXTS))}, "full", layer)


@slow
def test_outputs_that_are_not_floats():
    class Verdict(layers.Layer):
        def call(self, states):
            best = ops.argmax(states[:, 0, :3], 1)
            return {"id": best, "label": tf.gather(["no", "ja", "是"], best), "is_no": best == 0}

    model, layer = on_states(Verdict()), preprocessor()
    reply = InProcess(model, preprocessor=layer).ask_graph("predict", TEXTS)
    for name, values in model(layer(TEXTS))["out"].items():
        assert reply[f"out_{name}"].tolist() == values.numpy().tolist()


def first_token(work, shape=(16,)):
    return layers.Lambda(lambda x: work(x[:, 0]), output_shape=shape, name="mine")


class Noisy(layers.Dropout):
    def call(self, states, training=False):
        return super().call(states[:, 0], training=True)

    def compute_output_shape(self, shape):
        return shape[0], shape[2]


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (
            first_token(lambda x: tf.ensure_shape(tf.py_function(abs, [x], x.dtype), x.shape)),
            r"layer 'mine' \(Lambda\) calls back into Python.*keras.ops",
        ),
        (first_token(ops.mean, ()), "output 'out' has no batch axis.*first axis"),
        (first_token(lambda x: x - ops.mean(x, 0)), "value of the output 'out' depends on the"),
        (first_token(lambda x: ops.convert_to_tensor(np.abs(x))), r"traced in Lambda.call\(\)"),
        (Noisy(0.5, name="noise"), "layer 'noise'.*inference"),
    ],
    ids=["python", "no batch axis", "neighbours", "numpy", "random"],
)
def test_what_cannot_be_served_is_refused_by_name(head, message):
    layer, update = preprocessor(), keras.src.backend.core.slice_update
    with pytest.raises(tfexport.InputError, match=message):
        InProcess(on_states(head), preprocessor=layer)
    assert keras.src.backend.core.slice_update is update and not tf.config.functions_run_eagerly()
    assert not any({"call", "tokenize"} & vars(one).keys() for one in layer._flatten_layers())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocessor": None}, "holds no KerasHub tokenizer.*preprocessor="),
        ({"graph": "tuned"}, "your own.*--graph auto"),
        ({"sequence_length": 8}, "sets its length"),
    ],
)
def test_a_wrong_option_names_the_right_one(options, message):
    with pytest.raises(tfexport.InputError, match=message):
        InProcess(own_models.with_heads(), **{"preprocessor": preprocessor()} | options)


@slow
@pytest.mark.rotating(3)
def test_a_keras_file_from_export_to_every_caller(tmp_path):
    model, layer = own_models.with_heads(), preprocessor()
    model.save(tmp_path / "tickets.keras")
    layer.save_to_preset(str(tmp_path / "preprocessor"))
    out = tmp_path / "out"
    flags = "--preprocessor", "preprocessor", "--max-text-bytes", 2000
    commands.succeed("tickets.keras", "out", *flags, cwd=tmp_path)
    said = commands.succeed("show", out).stdout
    assert "traced" in said and "topic float32[B, 3]" in said and "batch's longest" in said
    assert "Price float32[B, 2]" in said

    wanted = model(layer(TEXTS) | {"Price": tf.constant(PRICES)})
    with commands.serving(out, "--engine", "embedded") as server:
        tfexport.verify(out, server=server.grpc)
        for target in (server.grpc, server.rest):
            rows = tfexport.Client(target).predict(TEXTS, Price=PRICES)
            for name, values in wanted.items():
                np.testing.assert_allclose([row[name] for row in rows], values, atol=1e-5)
        client = tfexport.Client(server.grpc)
        assert (
            client.preprocess(TEXTS[:1])[0]["token_ids"]
            == layer(TEXTS)["token_ids"][0].numpy().tolist()
        )
        assert client.info()["limits"]["sequence_length"] == LENGTH
        with pytest.raises(tfexport.RowError) as caught:
            client.predict(["a", "a" * 2001], Price=PRICES[:2])
        assert (caught.value.row, caught.value.code) == (1, "text_too_long")
        with pytest.raises(tfexport.InputError, match=r"takes Price\. It was given price"):
            client.predict(TEXTS, price=PRICES)
        narrow = {"text": np.array([b"a"], object), "Price": np.ones((1, 1), np.float32)}
        with pytest.raises(tfexport.ServerError, match=r"invalid_shape.*Price \[B, 2\]"):
            client.model.transport.call("predict", narrow)

        given = TEXTS[0], "--input", f"Price={PRICES[:1]}", "--json"
        (row,) = json.loads(commands.succeed("call", server.grpc, "predict", *given).stdout)
        np.testing.assert_allclose(row["topic"], wanted["topic"][0], atol=1e-5)
        (row,) = json.loads(subprocess.check_output(shlex.split(server.curl)))["predictions"]
        assert len(row["topic"]) == 3 and not row["error"]


@slow
def test_a_whole_export_with_a_text_vectorization(tmp_path):
    stack = [vectorizer(), *own_models.bag_of_embeddings(), layers.Dense(2, name="mood")]
    model = keras.Sequential([keras.Input((), dtype="string"), *stack])
    tiny.randomized(model).save(file := tmp_path / "moods.keras")
    client = tfexport.Client(tfexport.export(file, tmp_path / "out").path)
    got = [row["mood"] for row in client.serving_default(TEXTS)]
    np.testing.assert_allclose(got, model(tf.constant(TEXTS)), atol=1e-5)
    assert client.tokenize(TEXTS[:1]) == stack[0](TEXTS[:1]).numpy().tolist()
    with commands.serving(tmp_path / "out", "--engine", "embedded") as server:
        for target in (server.grpc, server.rest):
            bad_requests.check(tfexport.Client(target, retries=0), "predict")
