"""Holds what a tokenizer's graph reads: arrays, hash tables and SentencePiece models.

None of them ever changes. A server copies the whole graph several times for each signature that it
prepares. So large arrays are kept out of it, in variables that nothing writes to.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from typing import Any

import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow_text.python.ops.sentencepiece_tokenizer import gen_sentencepiece_tokenizer as ops

from tfexport.ops.noinline import CPU
from tfexport.ops.ragged import Ragged, with_known_rank

_Trackable = tf.__internal__.tracking.Trackable
# The name of every variable that `cpu_variable` makes starts with this, unlike those of weights.
ARRAY_NAME_PREFIX = "tokenizer_array"
_as_constants = ContextVar("as_constants", default=False)


@contextmanager
def as_constants() -> Iterator[None]:
    """Stores the arrays and tables that are made within it as constants, not as variables.

    In users' own graphs, variables would tie a function to the object that holds it.
    """
    token = _as_constants.set(True)
    try:
        yield
    finally:
        _as_constants.reset(token)


def cpu_variable(
    values: tf.Tensor, shape: tf.TensorShape | Sequence[int | None] | None = None
) -> tf.Variable:
    """Returns a variable on the CPU that starts as `values`, and is not taken for a weight."""
    with tf.device(CPU):
        return tf.Variable(values, trainable=False, name=ARRAY_NAME_PREFIX, shape=shape)


class StoredArray:
    """This array reads as a plain tensor, so that the runtime can prune the ops that use it."""

    def __init__(self, values: ArrayLike | tf.Tensor, dtype: tf.DType | str | None = None) -> None:
        constant = tf.constant(values, dtype)
        self._values = constant if _as_constants.get() else cpu_variable(constant)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._values)


class _VariableInitializer(tf.lookup.KeyValueTensorInitializer):
    """Fills a hash table from two variables, `[entries]`, in place of constants."""

    def __init__(self, keys: tf.Tensor, values: tf.Tensor) -> None:
        super().__init__(keys[:0], values[:0])
        # Tracked here, since Keras finds only the variables that an endpoint reads.
        self._stored = [
            self._track_trackable(cpu_variable(part), name)
            for name, part in (("keys", keys), ("values", values))
        ]

    def initialize(self, table: tf.lookup.StaticHashTable) -> tf.Operation:
        keys, values = self._stored
        return tf.raw_ops.LookupTableImportV2(
            table_handle=table.resource_handle, keys=keys, values=values
        )


class Table:
    """Maps strings or integers to integers in the graph. A missing key gives `default`."""

    def __init__(
        self,
        items: Mapping[Any, int],
        default: int,
        key_dtype: tf.DType = tf.string,
        dtype: tf.DType = tf.int32,
    ) -> None:
        # TensorFlow refuses an empty table, which a BPE model with no merges would have.
        if not items:
            unused_key = "" if key_dtype == tf.string else 0
            items = {unused_key: default}
        keys = tf.constant(list(items), key_dtype)
        values = tf.constant(list(items.values()), dtype)
        if _as_constants.get():
            initializer = tf.lookup.KeyValueTensorInitializer(keys, values)
        else:
            initializer = _VariableInitializer(keys, values)
        self._table = tf.lookup.StaticHashTable(initializer, default)

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns the value of each key, in the shape of `keys`."""
        return self._table.lookup(keys)


class SentencePieceKernel(tf.saved_model.experimental.TrackableResource):
    """Runs a serialized SentencePiece model in tensorflow-text's kernel."""

    def __init__(self, proto: bytes) -> None:
        super().__init__()
        self._proto = proto
        # Reading the handle creates the resource now, outside the functions that will use it.
        _ = self.resource_handle

    def _create_resource(self) -> tf.Tensor:
        # Without a name, it would be destroyed by `tf.random.set_seed`, which clears the kernels.
        name = f"tfexport_{hashlib.sha256(self._proto).hexdigest()}"
        return ops.sentencepiece_op(model=self._proto, shared_name=name)

    def tokenize(self, strings: tf.Tensor) -> Ragged:
        """Returns the ids, `[tokens]`, and splits, `[strings + 1]`, of `strings`, `[strings]`."""
        ids, splits = self._run(ops.sentencepiece_tokenize_op, strings)
        return ids, splits

    def with_offsets(self, strings: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns what `tokenize` does, and then each token's start and end, both `[tokens]`.

        These are byte offsets into the token's own string.
        """
        ids, splits, start, end = self._run(ops.sentencepiece_tokenize_with_offsets_op, strings)
        return ids, splits, tf.cast(start, tf.int32), tf.cast(end, tf.int32)

    def _run(
        self, op: Callable[..., Sequence[tf.Tensor]], strings: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        """Runs a tokenizing op with no sampling and no BOS or EOS, and makes its splits int32."""
        ids, splits, *offsets = op(
            self.resource_handle,
            strings,
            nbest_size=0,
            alpha=1.0,
            add_bos=False,
            add_eos=False,
            reverse=False,
        )
        return ids, with_known_rank(tf.cast(splits, tf.int32)), *offsets


def resources_in(part: object) -> Iterator[object]:
    """Yields what a SavedModel must track for a compiled part of a tokenizer, at any depth."""
    for value in vars(part).values():
        if isinstance(value, _Trackable):
            yield value
        elif type(value).__module__.startswith("tfexport.") and not is_dataclass(value):
            yield from resources_in(value)
