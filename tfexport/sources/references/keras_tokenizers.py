"""Runs KerasHub's own tokenizers as references."""

from typing import Any

import tensorflow as tf

from tfexport.models.kerashub import tokenizers
from tfexport.sources.references.pipelines import Encode, pipeline_reference
from tfexport.tokenizer.pipeline import KERAS_WORD_PIECE, Pipeline

# From the eleventh special token on, the markers of KerasHub's graph collide with each other.
_SAFE_SPECIAL_TOKENS = 10


def graph_reference(tokenizer: Any) -> Encode:
    """Returns a function that runs KerasHub's graph, faults included."""
    traced = tf.function(tokenizer.call, input_signature=[tf.TensorSpec([None], tf.string)])
    if not hasattr(tokenizer, "merges"):
        return lambda texts: traced(tf.constant(list(texts), tf.string)).to_list()
    # One at a time: each merge step pads every new word of a batch to the longest.
    return lambda texts: [traced(tf.constant([text])).to_list()[0] for text in texts]


def word_piece_graph_reference(tokenizer: Any) -> Encode:
    """Returns a function that runs KerasHub's WordPiece graph, with each NUL replaced.

    The graph loses the text after a NUL, which by its own rules is a control like any other.
    """
    graph = graph_reference(tokenizer)
    return lambda texts: graph([text.replace("\x00", "\x01") for text in texts])


def python_reference(tokenizer: Any) -> Encode:
    """Returns a function that calls the tokenizer eagerly."""
    return lambda texts: [list(map(int, row)) for row in tokenizer.call(list(texts))]


def live_reference(tokenizer: Any, pipeline: Pipeline, parse_special: bool) -> Encode:
    """Returns a function that gives Python's ids for a pipeline that was read from `tokenizer`."""
    plain = tokenizers.unpadded_copy(tokenizer, parse_special)
    if pipeline.is_keras_graph and pipeline.pre_tokenizer_type == KERAS_WORD_PIECE:
        return word_piece_graph_reference(plain)
    if not pipeline.has_keras_patterns:
        return graph_reference(plain) if pipeline.is_keras_graph else python_reference(plain)

    # The graph loses or forges text at its markers, so such texts follow its rules in Python.
    markers = ["६", "Ĵ", "\x00", *tokenizers.special_tokens(plain)[_SAFE_SPECIAL_TOKENS:]]
    in_graph = graph_reference(plain)
    in_python = pipeline_reference(pipeline)

    def encode(text: str) -> list[int]:
        reference = in_python if any(marker in text for marker in markers) else in_graph
        return reference([text])[0]

    return lambda texts: [encode(text) for text in texts]


def detokenized(tokenizer: Any, ids: list[int]) -> str:
    """Returns the text that a KerasHub tokenizer makes of `ids`."""
    if not ids:
        return ""
    (text,) = tokenizer.detokenize([ids])
    return text if isinstance(text, str) else tf.constant(text).numpy().decode(errors="replace")
