"""Models that Keras's own `model.export()` takes, beside the same models in Python."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfexport
from tests.support import commands, tiny
from tests.support.in_process import InProcess

WORDS = ["the", "film", "was", "great", "dull", "and", "long"]
TEXTS = ["the film was great", "Dull and long", "great", "long " * 5 + "and dull"]
slow = pytest.mark.slow


def vectorizer(length=8, **options):
    return layers.TextVectorization(vocabulary=WORDS, output_sequence_length=length, **options)


def model_of(*head, mask_zero=False, first=None):
    text = x = keras.Input((), dtype="string")
    for layer in (first or vectorizer(), layers.Embedding(16, 4, mask_zero=mask_zero), *head):
        x = layer(x)
    return tiny.randomized(keras.Model(text, {"out": x}))


def check(model):
    """Returns how the export pads its rows."""
    ours = InProcess(model)
    wanted = np.concatenate([model(tf.constant([text]))["out"] for text in TEXTS])
    got = ours.ask_graph("predict", TEXTS)["out"]
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    else:
        assert got.tolist() == wanted.tolist()
    return ours.manifest.graph.padding


def mean():
    return layers.GlobalAveragePooling1D()


def flag():
    """No sample text comes near this threshold."""
    return layers.Lambda(lambda x: x[:, 0] > 50.0, output_shape=())


@pytest.mark.parametrize(
    ("head", "mask_zero", "padding"),
    [
        (lambda: [mean(), flag()], False, "full"),
        (lambda: [mean(), flag()], True, "longest"),
        pytest.param(lambda: [layers.GlobalMaxPooling1D()], False, "full", marks=slow),
        pytest.param(
            lambda: [layers.Conv1D(2, 3, padding="same"), mean()], False, "full", marks=slow
        ),
        pytest.param(
            lambda: [mean(), layers.Lambda(lambda x: ops.relu(x - 50.0))], False, "full", marks=slow
        ),
    ],
    ids=["threshold", "masked threshold", "maximum", "convolution", "dead unit"],
)
def test_padding_is_cut_only_where_that_is_proved_safe(head, mask_zero, padding):
    assert check(model_of(*head(), mask_zero=mask_zero)) == padding


@slow
def test_rows_that_would_pad_each_other_run_alone():
    assert check(model_of(mean(), flag(), first=vectorizer(None))) == "none"
    with pytest.raises(tfexport.InputError, match="depends on the other rows"):
        check(model_of(mean(), first=vectorizer(None)))


@slow
@pytest.mark.parametrize(
    "rnn",
    [
        lambda: layers.LSTM(4, dropout=0.2),
        lambda: layers.Bidirectional(layers.GRU(4, dropout=0.1, recurrent_dropout=0.3)),
    ],
    ids=["lstm", "gru"],
)
def test_a_recurrent_layer_that_was_built_with_dropout(rnn):
    assert check(model_of(rnn(), mask_zero=True)) in ("longest", "full")


class Mend(layers.Layer):
    @tf.function
    def call(self, x):
        if tf.reduce_any(tf.math.is_nan(x)):
            x = tf.where(tf.math.is_nan(x), 0.0, x)
        return x

    def compute_output_shape(self, shape):
        return shape


class Names(layers.Layer):
    def __init__(self):
        super().__init__()
        pairs = tf.lookup.KeyValueTensorInitializer(tf.range(4, dtype=tf.int64), list("abcd"))
        self.tables = {"en": [tf.lookup.StaticHashTable(pairs, "?")]}

    def call(self, scores):
        return self.tables["en"][0].lookup(tf.argmax(scores, -1))

    def compute_output_spec(self, scores):
        return keras.KerasTensor((None,), "string")


class WordIds(layers.Layer):
    def __init__(self):
        super().__init__()
        pairs = tf.lookup.KeyValueTensorInitializer(WORDS, tf.range(2, 9, dtype=tf.int64))
        self.table = tf.lookup.StaticHashTable(pairs, 1)

    def call(self, text):
        ids = self.table.lookup(tf.strings.split(tf.strings.lower(text)))
        return ids.to_tensor(shape=[None, 8])

    def compute_output_spec(self, text):
        return keras.KerasTensor((None, 8), "int64")


@slow
def test_a_function_with_a_branch():
    assert check(model_of(mean(), Mend())) == "full"


def with_genre():
    text, genre = (keras.Input((), dtype="string", name=name) for name in ("text", "genre"))
    lookup = layers.StringLookup(vocabulary=["drama", "comedy"], num_oov_indices=0)
    words = mean()(layers.Embedding(16, 4)(WordIds()(text)))
    scores = words + layers.Embedding(2, 4)(lookup(genre))
    outputs = {"name": Names()(scores), "exact": ops.cast(scores, "float64") / 3}
    return tiny.randomized(keras.Model({"text": text, "genre": genre}, outputs))


@slow
def test_own_splitting_nested_tables_a_closed_lookup_and_float64(tmp_path):
    model, genres = with_genre(), ["comedy", "drama"] * 2
    wanted = model({"text": tf.constant(TEXTS), "genre": tf.constant(genres)})
    tfexport.export(model, tmp_path)
    with commands.serving(tmp_path, "--engine", "embedded") as server:
        grpc, rest = (tfexport.Client(x, errors="return") for x in (server.grpc, server.rest))
        rows = grpc.predict(TEXTS, genre=genres)
        assert [row["name"].encode() for row in rows] == wanted["name"].numpy().tolist()
        np.testing.assert_allclose([row["exact"] for row in rows], wanted["exact"], atol=1e-6)
        assert rest.predict(TEXTS, genre=genres) == rows
        bad, good = grpc.predict(TEXTS[:2], genre=["western", "drama"])
        assert (bad.code, good["name"]) == ("invalid_option", rows[1]["name"])
