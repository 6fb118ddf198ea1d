"""References that run KerasHub's own tokenizers."""

from typing import Any

import tensorflow as tf

from tfexport.models.kerashub import tokenizers
from tfexport.sources.references.pipelines import Encode, pipeline_reference
from tfexport.tokenizer.pipeline import KERAS_WORD_PIECE, Pipeline


def graph_reference(tokenizer: Any) -> Encode:
    """KerasHub's graph, faults included."""
    traced = tf.function(tokenizer.call, input_signature=[tf.TensorSpec([None], tf.string)])
    if not hasattr(tokenizer, "merges"):
        return lambda texts: traced(tf.constant(list(texts), tf.string)).to_list()
    # One at a time: each merge step pads every new word of a batch to the longest.
    return lambda texts: [traced(tf.constant([text])).to_list()[0] for text in texts]


def word_piece_graph_reference(tokenizer: Any) -> Encode:
    """The graph loses the text after a NUL, which by its own rules is a control like any other."""
    graph = graph_reference(tokenizer)
    return lambda texts: graph([text.replace("\x00", "\x01") for text in texts])


def python_reference(tokenizer: Any) -> Encode:
    return lambda texts: [list(map(int, row)) for row in tokenizer.call(list(texts))]


def live_reference(tokenizer: Any, pipeline: Pipeline, parse_special: bool) -> Encode:
    """What Python gives for a pipeline that was read from `tokenizer`."""
    plain = tokenizers.plain_twin(tokenizer, parse_special)
    if pipeline.is_keras_graph and pipeline.pre_tokenizer_type == KERAS_WORD_PIECE:
        return word_piece_graph_reference(plain)
    if not pipeline.has_keras_patterns:
        return graph_reference(plain) if pipeline.is_keras_graph else python_reference(plain)

    # The graph loses or forges text at its markers. From the eleventh special token on, its
    # markers collide with each other too.
    markers = ["६", "Ĵ", "\x00", *tokenizers.special_tokens(plain)[10:]]
    graph, naive = graph_reference(plain), pipeline_reference(pipeline)

    return lambda texts: [
        (naive if any(marker in text for marker in markers) else graph)([text])[0] for text in texts
    ]


def detokenized(tokenizer: Any, ids: list[int]) -> str:
    if not ids:
        return ""
    (text,) = tokenizer.detokenize([ids])
    return text if isinstance(text, str) else tf.constant(text).numpy().decode(errors="replace")
