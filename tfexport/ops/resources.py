"""What a tokenizer's graph reads: arrays, hash tables and SentencePiece models. None ever changes.

A server copies the whole graph several times for each signature that it prepares. So large
arrays are kept out of it, in variables that nothing writes to.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from typing import Any

import tensorflow as tf
from tensorflow_text.python.ops.sentencepiece_tokenizer import gen_sentencepiece_tokenizer as ops

from tfexport.ops.noinline import CPU
from tfexport.ops.ragged import declared

_Trackable = tf.__internal__.tracking.Trackable
# What the name of each variable here starts with.
ARRAY = "tokenizer_array"
_as_constants = ContextVar("as_constants", default=False)


@contextmanager
def as_constants() -> Iterator[None]:
    """Make no variables: in users' own graphs, they tie a function to the object that holds it."""
    token = _as_constants.set(True)
    try:
        yield
    finally:
        _as_constants.reset(token)


def cpu_variable(values: tf.Tensor, shape: Any = None) -> tf.Variable:
    with tf.device(CPU):
        return tf.Variable(values, trainable=False, name=ARRAY, shape=shape)


class Stored:
    """An array that reads as a plain tensor, so that the runtime can prune what uses it."""

    def __init__(self, values: Any, dtype: Any = None) -> None:
        values = tf.constant(values, dtype)
        self._values = values if _as_constants.get() else cpu_variable(values)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._values)


class _Entries(tf.lookup.KeyValueTensorInitializer):
    def __init__(self, keys: tf.Tensor, values: tf.Tensor) -> None:
        super().__init__(keys[:0], values[:0])
        # Tracked here, since Keras finds only the variables that an endpoint reads.
        self._stored = [
            self._track_trackable(cpu_variable(part), name)
            for name, part in (("keys", keys), ("values", values))
        ]

    def initialize(self, table: Any) -> Any:
        keys, values = self._stored
        return tf.raw_ops.LookupTableImportV2(
            table_handle=table.resource_handle, keys=keys, values=values
        )


class Table:
    def __init__(
        self,
        items: Mapping[Any, int],
        default: int,
        key_dtype: Any = tf.string,
        dtype: Any = tf.int32,
    ) -> None:
        # TensorFlow refuses an empty table, which a BPE model with no merges would have.
        items = items or {"" if key_dtype == tf.string else 0: default}
        keys = tf.constant(list(items), key_dtype)
        initializer = tf.lookup.KeyValueTensorInitializer if _as_constants.get() else _Entries
        entries = initializer(keys, tf.constant(list(items.values()), dtype))
        self._table = tf.lookup.StaticHashTable(entries, default)

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        return self._table.lookup(keys)


class Kernel(tf.saved_model.experimental.TrackableResource):
    """A SentencePiece model in tensorflow-text's kernel."""

    def __init__(self, proto: bytes) -> None:
        super().__init__()
        self._proto = proto
        _ = self.resource_handle

    def _create_resource(self) -> tf.Tensor:
        # Without a name, it would be destroyed by `tf.random.set_seed`, which clears the kernels.
        name = f"tfexport_{hashlib.sha256(self._proto).hexdigest()}"
        return ops.sentencepiece_op(model=self._proto, shared_name=name)

    def tokenize(self, strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids, and where each string's start."""
        return self._run(ops.sentencepiece_tokenize_op, strings)

    def with_offsets(self, strings: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The same, then the bytes of its string where each token starts and ends."""
        ids, splits, start, end = self._run(ops.sentencepiece_tokenize_with_offsets_op, strings)
        return ids, splits, tf.cast(start, tf.int32), tf.cast(end, tf.int32)

    def _run(self, op: Any, strings: tf.Tensor) -> Any:
        no_sampling, no_framing = (0, 1.0), (False, False, False)
        ids, splits, *offsets = op(self.resource_handle, strings, *no_sampling, *no_framing)
        return ids, declared(tf.cast(splits, tf.int32)), *offsets


def resources_in(part: object) -> Iterator[Any]:
    """What a SavedModel must track for a compiled part of a tokenizer."""
    for value in vars(part).values():
        if isinstance(value, _Trackable):
            yield value
        elif type(value).__module__.startswith("tfexport.") and not is_dataclass(value):
            yield from resources_in(value)
