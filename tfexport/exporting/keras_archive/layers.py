"""Defines the Keras layers that stand in for a KerasHub tokenizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import keras
import keras_hub
import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.exporting.keras_archive.tracking import ResourceCarrier
from tfexport.format.options import Match
from tfexport.models.kerashub import tokenizers
from tfexport.ops import utf8
from tfexport.ops.resources import as_constants
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reader import describe


class StandIn(keras_hub.tokenizers.Tokenizer):
    """Runs `encode` and `decode`, and answers all else as `original` does."""

    def __init__(
        self,
        original: Any,
        encode: Callable[[tf.Tensor], Any],
        decode: Callable[[Any], tf.Tensor],
        resources: Iterable[Any],
        match: Match,
    ) -> None:
        super().__init__(dtype=original.dtype_policy)
        self.carrier = ResourceCarrier(resources)
        # This bypasses Keras's attribute tracking, which would export the original's tables too.
        object.__setattr__(self, "_parts", _Parts(original, encode, decode, match))
        self.built = True

    def __getattr__(self, name: str) -> Any:
        """Returns the original's special tokens, their ids, `sequence_length` and the like."""
        parts = vars(self).get("_parts")
        if parts is None or name.startswith("_") or not hasattr(parts.original, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(parts.original, name)

    @tokenizers.preprocessing_function
    def tokenize(self, inputs: Any) -> Any:
        """Turns strings `[rows]` into ids `[rows, tokens]`, or one string into `[tokens]`.

        The rows are ragged, unless the original has a `sequence_length`.
        """
        if tf.is_tensor(inputs) and inputs.dtype != tf.string:
            raise InputError(
                f"A tokenizer takes strings, not {inputs.dtype.name}. To export a keras.Model "
                "subclass, have it call `super().__init__(dtype='string')`."
            )
        return self._parts.encode(tf.convert_to_tensor(inputs, tf.string))

    @tokenizers.preprocessing_function
    def detokenize(self, inputs: Any) -> Any:
        """Turns ids `[rows, tokens]` into strings `[rows]`, or `[tokens]` into one string."""
        return self._parts.decode(inputs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """Does the same as `tokenize`."""
        return self.tokenize(inputs)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        """Returns the original's symbolic output for `inputs`."""
        return self._parts.original.compute_output_spec(inputs)

    @property
    def special_tokens(self) -> list[str]:
        return self._parts.original.special_tokens

    @property
    def special_token_ids(self) -> list[int]:
        return self._parts.original.special_token_ids

    def get_vocabulary(self) -> Any:
        return self._parts.original.get_vocabulary()

    def vocabulary_size(self) -> int:
        return self._parts.original.vocabulary_size()

    def id_to_token(self, id: int) -> str:
        return self._parts.original.id_to_token(id)

    def token_to_id(self, token: str) -> int:
        return self._parts.original.token_to_id(token)

    def get_config(self) -> dict[str, Any]:
        raise InputError(
            "An exportable() layer goes into a SavedModel, not a .keras file or a preset. Save "
            "the original tokenizer or preprocessor, and wrap it again after loading."
        )


@dataclass(eq=False)
class _Parts:
    """Holds what a `StandIn` keeps out of the sight of Keras's attribute tracking."""

    original: Any
    encode: Callable[..., Any]
    decode: Callable[..., Any]
    match: Match


def tracked_stand_in(tokenizer: Any) -> StandIn:
    """Returns a stand-in that runs KerasHub's own graph, on a copy with a cache of its own."""
    copy = tokenizers.tokenizer_copy(tokenizer)
    # These are traced, since a direct call may take KerasHub's Python path.
    encode = tf.function(copy.call, reduce_retracing=True)
    decode = tf.function(copy.detokenize, reduce_retracing=True)
    return StandIn(copy, encode, decode, tokenizers.resources_of(copy), "tf-data")


def rebuilt_stand_in(tokenizer: Any, pipeline: Pipeline, match: Match) -> StandIn:
    """Returns a stand-in that runs our graph of `pipeline`.

    The result is shaped as KerasHub's graph or as its Python path shapes it.
    """
    width = tokenizer.sequence_length
    dtype = tf.as_dtype(tokenizer.compute_dtype)
    if dtype == tf.string and tokenizers.is_tokenizer_kind(tokenizer, "SentencePiece"):
        raise UnsupportedError(
            "A SentencePiece tokenizer with dtype='string' gives unknown text as it stands, which "
            "no id spells.",
            "Use an integer dtype, or cache='track'.",
        )
    with as_constants():
        graph = GraphTokenizer(describe(pipeline))
    pad_id = tokenizers.padding_id(tokenizer, pipeline)

    def encode(text: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
        """Turns `[rows]` into `[rows, tokens]`, or a scalar into `[tokens]`."""
        if text.shape.rank not in (0, 1):
            raise InputError(f"Give one string or a list of strings, not the shape {text.shape}.")
        rows = tf.reshape(text, [-1])
        valid = tf.reduce_all(utf8.is_valid(rows))
        check = tf.raw_ops.Assert(condition=valid, data=["invalid_utf8: a text is not valid UTF-8"])
        with tf.control_dependencies([check]):
            ids, splits = graph.ids(tf.identity(rows))
        is_text = dtype == tf.string
        values = graph.detokenizer.pieces(ids) if is_text else tf.cast(ids, dtype)
        splits = tf.cast(splits, tf.int64)
        result = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        if width:
            result = result.to_tensor(
                "" if is_text else pad_id, shape=[text.shape.num_elements(), width]
            )
        return result if text.shape.rank else result[0]

    def decode(ids: Any) -> tf.Tensor:
        """Turns `[rows, tokens]`, dense or ragged, into `[rows]`, or `[tokens]` into a scalar."""
        ids = tf.cast(ids, tf.int32)
        if isinstance(ids, tf.RaggedTensor):
            text = graph.detokenizer.decode(ids.to_tensor(), tf.cast(ids.row_lengths(), tf.int32))
        else:
            rows = ids if ids.shape.rank == 2 else tf.reshape(ids, [1, -1])
            text = graph.detokenizer.decode(rows, tf.fill(tf.shape(rows)[:1], tf.shape(rows)[1]))
            text = text if ids.shape.rank == 2 else text[0]
        return text if pipeline.has_keras_patterns else utf8.repair(text)

    return StandIn(tokenizers.tokenizer_copy(tokenizer), encode, decode, graph.resources, match)
