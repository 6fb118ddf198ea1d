"""Models as users write them, on small vocabularies."""

import keras
import keras_hub
import tensorflow as tf
from keras import layers

from tests.support import tiny

hub = keras_hub.models
LENGTH = 24
TEXTS = ["The list is long, and the string is short.", "", "a", "Hello, naïve 世界! " * 9]


def preprocessor(length=LENGTH):
    return hub.BertTextClassifierPreprocessor(hub.BertTokenizer(tiny.word_pieces()), length)


def backbone():
    return hub.BertBackbone(len(tiny.word_pieces()), 1, 2, 16, 32, max_sequence_length=64)


def with_heads():
    """The first job that users have: a backbone, two heads and a numeric feature."""
    body, price = backbone(), keras.Input((2,), name="Price")
    pooled = layers.Dropout(0.5)(body(body.input)["pooled_output"])
    pooled = layers.Concatenate()([pooled, price])
    outputs = {"topic": layers.Dense(3, "softmax")(pooled), "urgency": layers.Dense(1)(pooled)}
    return tiny.randomized(keras.Model(body.input | {"Price": price}, outputs, name="tickets"))


def on_states(*head, name="out"):
    """A backbone's hidden states, through some layers."""
    body = backbone()
    x = body(body.input)["sequence_output"]
    for layer in head:
        x = layer(x)
    return tiny.randomized(keras.Model(body.input, {name: x}))


def vectorizer(**options):
    layer = layers.TextVectorization(max_tokens=80, **options)
    layer.adapt(list(tiny.corpus()[:200]))
    return layer


def bag_of_embeddings(mask_zero=True):
    return [layers.Embedding(80, 8, mask_zero=mask_zero), layers.GlobalAveragePooling1D()]


class Founding(keras.Model):
    """A subclass that holds a language model's preprocessor."""

    def __init__(self):
        super().__init__()
        model = tiny.gpt2(window=64)
        self.text_preprocessor, self.body = model.preprocessor, model.backbone

    def call(self, text):
        features = self.text_preprocessor(text)[0]
        mask = tf.cast(features["padding_mask"], tf.float32)[..., None]
        return tf.reduce_sum(self.body(features) * mask, 1)


class Tagger(hub.Task):
    def __init__(self, backbone, preprocessor):
        self.backbone, self.preprocessor = backbone, preprocessor
        tags = layers.Dense(4, name="tags")(backbone(backbone.input)["sequence_output"])
        super().__init__(inputs=backbone.input, outputs=tags)
