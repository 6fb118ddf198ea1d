"""Stores float32 weights in 16 bits where that loses nothing, and widens them as a server loads.

A weight that came from a bfloat16 or float16 checkpoint is such a weight, unless something such as
a merged adapter has changed it. So the values decide, and not the checkpoint's header.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from tfexport.ops.resources import cpu_variable

_NARROW_DTYPES = (tf.bfloat16, tf.float16)
# This many values are compared at once, so that a float32 weight is ruled out by its first few.
_CHUNK_VALUES = 2**20
_WIDE_PREFIX = "wide_weight_"


def _narrow_dtype(weight: tf.Variable) -> tf.DType | None:
    """Returns the 16-bit type that holds every value of a matrix or tensor bit for bit, if any."""
    if weight.dtype != tf.float32 or weight.shape.rank < 2:
        return None
    values = tf.reshape(weight.read_value(), [-1])

    def survives(chunk: tf.Tensor, dtype: tf.DType) -> bool:
        widened = tf.cast(tf.cast(chunk, dtype), tf.float32)
        return bool(tf.reduce_all(tf.bitcast(widened, tf.int32) == tf.bitcast(chunk, tf.int32)))

    starts = range(0, len(values), _CHUNK_VALUES)
    for dtype in _NARROW_DTYPES:
        if starts and all(survives(values[at : at + _CHUNK_VALUES], dtype) for at in starts):
            return dtype
    return None


def _move(source: tf.Variable, target: tf.Variable, zero: tf.Tensor | int) -> tf.Operation | None:
    """Casts the value of `source` into `target`, and empties `source`. Returns the last op."""
    value = tf.cast(source.read_value(), target.dtype)
    with tf.control_dependencies(
        [tf.raw_ops.AssignVariableOp(resource=target.handle, value=value)]
    ):
        empty = tf.zeros([zero] * source.shape.rank, source.dtype)
        return tf.raw_ops.AssignVariableOp(resource=source.handle, value=empty)


class NarrowWeights(tf.saved_model.experimental.TrackableResource):
    """Gives each weight that fits 16 bits a narrow variable, which holds it in the saved files.

    The graph reads only the float32 variables, which are saved empty. Every loader of SavedModels
    runs `_initialize` once it has restored the variables.
    """

    def __init__(self, weights: Iterable[tf.Variable]) -> None:
        super().__init__()
        largest_first = sorted(weights, key=lambda weight: -weight.shape.num_elements())
        # This is 1 while the narrow variables hold the weights, and else 0.
        self._is_narrow = self._track_trackable(cpu_variable(tf.constant(0)), "is_narrow")
        # Each pair is a weight and its narrow variable.
        self._pairs: list[tuple[tf.Variable, tf.Variable]] = []
        for index, weight in enumerate(largest_first):
            if dtype := _narrow_dtype(weight):
                rank = weight.shape.rank
                narrow = cpu_variable(tf.zeros([0] * rank, dtype), [None] * rank)
                self._track_trackable(weight, f"{_WIDE_PREFIX}{index}")
                self._track_trackable(narrow, f"narrow_weight_{index}")
                self._pairs.append((weight, narrow))

    @property
    def saved_bytes(self) -> int:
        """This is how much less the weights take in the files than in memory."""
        return sum(weight.shape.num_elements() for weight, _ in self._pairs) * tf.bfloat16.size

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        """Keeps the weights in their narrow variables within it, to be saved."""
        # The smallest go first, and so make room for the largest.
        for wide, narrow in reversed(self._pairs):
            _move(wide, narrow, 0)
        self._is_narrow.assign(1)
        try:
            yield
        finally:
            self._widen()

    def _create_resource(self) -> tf.Tensor:
        return tf.constant(0)

    def _initialize(self) -> None:
        # A model that Python has loaded and saved again is wide already.
        tf.cond(self._is_narrow > 0, self._widen, lambda: None)

    def _widen(self) -> None:
        """Moves one weight at a time, so that only one is ever held in both types."""
        # From a constant 0, the graph optimizer would conclude that the variables are always empty.
        zero = tf.convert_to_tensor(self._is_narrow.assign(0))
        previous: list[Any] = []
        for wide, narrow in self._pairs:
            with tf.control_dependencies(previous):
                previous = [_move(narrow, wide, zero)]


def allow_empty_variables(meta_graph: Any) -> None:
    """Lets `tf.saved_model.load` restore the empty weights, whose shapes it would check."""
    nodes = meta_graph.object_graph_def.nodes
    for child in (child for node in nodes for child in node.children):
        if child.local_name.startswith(_WIDE_PREFIX):
            for axis in nodes[child.node_id].variable.shape.dim:
                axis.size = -1
