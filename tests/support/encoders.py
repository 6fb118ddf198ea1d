"""Small KerasHub encoders."""

import string

import keras_hub
import numpy as np

from tests.support import tiny

SIZES = {"num_layers": 2, "num_heads": 4, "hidden_dim": 32, "intermediate_dim": 48}
WORDS = ["good", "bad", "film", "very", "the", "one", "two", ",", ".", "[", "]"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.ascii_lowercase]
VOCABULARY += [f"##{letter}" for letter in string.ascii_lowercase]


def classifier(family="Bert", num_classes=3, parse_special=True, dtype=None, **kwargs):
    """Its head is as KerasHub leaves it."""
    tokenizer, preprocessor, backbone, task = (
        getattr(keras_hub.models, family + part)
        for part in ("Tokenizer", "TextClassifierPreprocessor", "Backbone", "TextClassifier")
    )
    words = tokenizer(VOCABULARY, lowercase=True, special_tokens_in_strings=parse_special)
    body = backbone(len(VOCABULARY), **SIZES, max_sequence_length=32, dtype=dtype)
    return task(tiny.randomized(body), num_classes, preprocessor(words, 16), **kwargs)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)
