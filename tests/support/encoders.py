"""Small encoders, and a way to call a source's signatures without exporting it."""

import string
from functools import cache
from types import SimpleNamespace

import keras_hub
import numpy as np

from tests.support import tiny
from tfexport.archive import contract
from tfexport.checks import encoder_recording
from tfexport.checks.encoder_checks import EncoderChecks
from tfexport.checks.recording import reference_of
from tfexport.inspection.compiled import in_this_process
from tfexport.inspection.inspector import LOCAL_BATCH_ROWS, Inspector
from tfexport.limits import Limits
from tfexport.sources.encoding import read_encoding
from tfexport.sources.opening import open_source
from tfexport.sources.side import Side
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe

LIMITS = Limits.for_text(10_000)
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


@cache
def _compiled(description):
    return GraphTokenizer(description)


class InProcess:
    """A source's signatures, with no export written."""

    def __init__(self, source, length=None, limits=LIMITS):
        opened = open_source(source, with_weights=True)
        self._side = Side.of(opened, None, parse_special=True)
        self.encoding = read_encoding(opened, self._side.match, length)
        self.call = in_this_process(_compiled(describe(self._side.pipeline)), self.encoding, limits)

    def ask(self, signature, rows, **inputs):
        return self.call(signature, contract.request(signature, rows, **inputs))

    def inspector(self):
        return Inspector("it", self.encoding.encoder_facts(), self.call, LOCAL_BATCH_ROWS)

    def verify(self):
        """The checks that an export gets."""
        reference = reference_of(self._side, parse_special=True)
        answers = encoder_recording.record(self.encoding, self._side.pipeline, reference, 10_000)
        manifest = SimpleNamespace(classifier=self.encoding.classifier_facts())
        checks = EncoderChecks(self, manifest, SimpleNamespace(encoder=answers))
        names = ["inspect", "neighbours"] + ["classify", "classify_pair"] * bool(
            manifest.classifier
        )
        for name in names:
            getattr(checks, name)()


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)
