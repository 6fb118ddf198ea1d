"""Keras layers that stand in for a KerasHub tokenizer."""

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
        # Past Keras's attribute tracking, or the original's tables would be exported too.
        object.__setattr__(self, "_parts", _Parts(original, encode, decode, match))
        self.built = True

    def __getattr__(self, name: str) -> Any:
        """Special tokens, their ids, `sequence_length` and the like."""
        parts = vars(self).get("_parts")
        if parts is None or name.startswith("_") or not hasattr(parts.original, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(parts.original, name)

    @tokenizers.preprocessing_function
    def tokenize(self, inputs: Any) -> Any:
        if tf.is_tensor(inputs) and inputs.dtype != tf.string:
            raise InputError(
                f"A tokenizer takes strings, not {inputs.dtype.name}. To export a keras.Model "
                "subclass, have it call `super().__init__(dtype='string')`."
            )
        return self._parts.encode(tf.convert_to_tensor(inputs, tf.string))

    @tokenizers.preprocessing_function
    def detokenize(self, inputs: Any) -> Any:
        return self._parts.decode(inputs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.tokenize(inputs)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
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
    original: Any
    encode: Callable[..., Any]
    decode: Callable[..., Any]
    match: Match


def tracked(tokenizer: Any) -> StandIn:
    """KerasHub's own graph, on a copy with a cache of its own."""
    twin = tokenizers.twin(tokenizer)
    # In a function, since a direct call may take KerasHub's Python path.
    encode, decode = (tf.function(f, reduce_retracing=True) for f in (twin.call, twin.detokenize))
    return StandIn(twin, encode, decode, tokenizers.resources_of(twin), "tf-data")


def rebuilt(tokenizer: Any, pipeline: Pipeline, match: Match) -> StandIn:
    """Our graph, shaped as KerasHub's graph or as its Python path shapes the result."""
    width, dtype = tokenizer.sequence_length, tf.as_dtype(tokenizer.compute_dtype)
    if dtype == tf.string and tokenizers.is_a(tokenizer, "SentencePiece"):
        raise UnsupportedError(
            "A SentencePiece tokenizer with dtype='string' gives unknown text as it stands, which "
            "no id spells. Use an integer dtype, or cache='track'."
        )
    with as_constants():
        graph = GraphTokenizer(describe(pipeline))
    pad_id = tokenizers.padding_id(tokenizer, pipeline)

    def encode(text: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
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
        ids = tf.cast(ids, tf.int32)
        if isinstance(ids, tf.RaggedTensor):
            data = graph.detokenizer.decode(ids.to_tensor(), tf.cast(ids.row_lengths(), tf.int32))
        else:
            rows = ids if ids.shape.rank == 2 else tf.reshape(ids, [1, -1])
            data = graph.detokenizer.decode(rows, tf.fill(tf.shape(rows)[:1], tf.shape(rows)[1]))
            data = data if ids.shape.rank == 2 else data[0]
        return data if pipeline.has_keras_patterns else utf8.repair(data)

    return StandIn(tokenizers.twin(tokenizer), encode, decode, graph.resources, match)
