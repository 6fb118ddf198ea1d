"""Puts a bounded queue before a function, which gets the rows of all waiting requests at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfexport.ops.batching.cancellation_guard import call_with_cancellation_guard
from tfexport.ops.batching.columns import (
    argsort_descending,
    pad_rows,
    place_rows,
    slice_rows,
    take_rows,
)
from tfexport.ops.batching.devices import on_one_device
from tfexport.ops.batching.shared_function import SharedFunction
from tfexport.ops.batching.thread import BatchThread
from tfexport.ops.noinline import ConcreteFunction
from tfexport.ops.ragged import positions

# A request goes through a model in slices of this many tokens, so that others can run in between.
SLICE_TOKENS = 2048
# A row cannot be cut into slices, so one that takes more than a quarter of a slice counts as long.
_LONG_ROW_DIVISOR = 4
# A token is taken to have this many bytes, to size a text that has not been tokenized yet.
TOKEN_BYTES = 4


class BatchQueue:
    """Batches concurrent calls of `function`, which no row may make fail.

    `function` takes a nest of columns, each `[rows, ...]`, and returns one with the same rows.
    If several signatures use the queue, `shared` lets a server prepare `function` only once. It
    adds a little to each call.
    """

    def __init__(
        self,
        thread: BatchThread,
        name: str,
        function: Callable[[Any], Any],
        shared: SharedFunction | None = None,
    ) -> None:
        self._thread = thread
        self._name = name
        self._function = function
        self._shared = shared

    def __call__(
        self,
        columns: Any,
        is_first: tf.Tensor,
        weight: tf.Tensor | int = 1,
        in_flight: tf.Tensor | int = 0,
        is_long: tf.Tensor | None = None,
    ) -> Any:
        """Runs one slice of a request, and returns its outputs. Each column is `[rows, ...]`.

        The other arguments are scalars. The slice counts as `weight` requests. `is_first` marks a
        request's first slice, which `BatchThread.admit` may refuse in view of those `in_flight`. A
        slice that `is_long` runs on a second thread, so that it does not hold up the others.
        Outside a graph there is no queue.
        """
        if tf.executing_eagerly():
            return self._function(columns)
        thread = self._thread
        flat = tf.nest.flatten(columns)
        rows = tf.shape(flat[0])[0]
        with tf.control_dependencies([thread.admit(is_first, in_flight)]):
            weight = tf.clip_by_value(weight, 1, thread.batch_requests)
        size = weight * thread.slice_rows
        is_row = tf.range(size) < rows
        inputs = [is_row, *(pad_rows(column, 0, size - rows) for column in flat)]
        batch = self._trace(columns)
        join: Callable[..., Sequence[tf.Tensor]] = partial(self._join, batch, is_long is not None)
        if self._shared:
            join = partial(self._shared.call, join)
        # This is how Keras finds the variables to save.
        for variable in batch.variables:
            tf.compat.v1.get_default_graph().watch_variable(variable)
        takes_long = tf.constant(False) if is_long is None else is_long
        join_inputs = [weight, takes_long, *inputs]
        outputs = call_with_cancellation_guard(join, join_inputs)
        for output, traced in zip(outputs, batch.outputs, strict=True):
            output.set_shape([None, *traced.shape[1:]])
        return slice_rows(tf.nest.pack_sequence_as(batch.structured_outputs, outputs), 0, rows)

    def _join(
        self,
        batch: ConcreteFunction,
        has_long_rows: bool,
        weight: tf.Tensor,
        is_long: tf.Tensor,
        *inputs: tf.Tensor,
    ) -> Sequence[tf.Tensor]:
        """Counts a slice as waiting, and returns its outputs once its batch has run.

        `weight` and `is_long` are scalars. Each input and output is `[padded_rows, ...]`.
        """
        function, captured = on_one_device(batch)
        join = partial(self._thread.join, self._name, function, inputs, captured)
        # Inside the cancellation guard, a request that is counted always reaches its batch.
        with tf.control_dependencies([self._thread.waiting.assign_add(weight, read_value=False)]):
            if not has_long_rows:
                return join(False)
            return tf.nest.flatten(tf.cond(is_long, partial(join, True), partial(join, False)))

    def _trace(self, like: Any) -> ConcreteFunction:
        """Traces the function that runs a batch of padded slices, with columns such as `like`.

        It takes `is_row`, `[padded_rows]`, which is false for padding, and the flattened columns.
        """

        def batch(is_row: tf.Tensor, *flat: tf.Tensor) -> Any:
            requests = tf.size(is_row) // self._thread.slice_rows
            with tf.control_dependencies(
                [self._thread.waiting.assign_sub(requests, read_value=False)]
            ):
                indices = positions(is_row)
            outputs = self._function(take_rows(tf.nest.pack_sequence_as(like, flat), indices))
            return place_rows(outputs, indices, tf.size(is_row))

        specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in tf.nest.flatten(like)]
        is_row = tf.TensorSpec([None], tf.bool)
        return tf.function(batch, autograph=False).get_concrete_function(is_row, *specs)

    def in_slices(
        self, columns: Any, sizes: tf.Tensor, max_size: int = SLICE_TOKENS
    ) -> tuple[tf.Tensor, Any]:
        """Runs the rows whose size is not 0, largest first, and returns their indices and outputs.

        Each column is `[rows, ...]` and `sizes` is `[rows]`. The indices are `[kept]` and each
        output is `[kept, ...]`. A slice has one row, or rows whose sizes sum to at most `max_size`.
        """
        order = argsort_descending(sizes)[: tf.reduce_sum(tf.cast(sizes > 0, tf.int32))]
        columns, sizes = take_rows((columns, sizes), order)

        if tf.executing_eagerly():
            return order, self._function(columns)

        def slice_from(start: tf.Tensor) -> tuple[tf.Tensor, Any]:
            totals = tf.cumsum(sizes[start : start + self._thread.slice_rows])
            end = start + tf.maximum(tf.reduce_sum(tf.cast(totals <= max_size, tf.int32)), 1)
            # The first row is the longest. The sum gives 0 where there is no row.
            longest = tf.reduce_sum(totals[:1])
            weight = (longest + max_size - 1) // max_size
            is_long = longest > max_size // _LONG_ROW_DIVISOR
            rows = slice_rows(columns, start, end)
            return end, self(rows, tf.equal(start, 0), weight, is_long=is_long)

        # Traced here, since the loop must know its outputs beforehand.
        run = tf.function(slice_from, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32)
        )
        like = run.structured_outputs[1]

        def next_slice(start: tf.Tensor, index: tf.Tensor, arrays: Any) -> tuple[Any, ...]:
            end, outputs = run(start)
            arrays = tf.nest.map_structure(
                lambda array, column: array.write(index, column), arrays, outputs
            )
            return end, index + 1, arrays

        # One slice runs even if there is no row, so that the arrays are not left unwritten.
        _, _, arrays = tf.while_loop(
            lambda start, *_: start < tf.maximum(tf.size(order), 1),
            next_slice,
            (0, 0, tf.nest.map_structure(_array_for, like)),
            parallel_iterations=1,
        )
        return order, tf.nest.map_structure(_concatenated, arrays, like)


def _array_for(like: tf.Tensor) -> tf.TensorArray:
    """Returns an array that collects tensors such as `like`, `[rows, ...]`, with any rows."""
    shape = [None, *like.shape[1:]]
    return tf.TensorArray(
        like.dtype, size=1, dynamic_size=True, infer_shape=False, element_shape=shape
    )


def _concatenated(parts: tf.TensorArray, like: tf.Tensor) -> tf.Tensor:
    """Returns the tensors that `_array_for(like)` has collected as one, `[rows, ...]`."""
    whole = parts.concat()
    whole.set_shape([None, *like.shape[1:]])
    return whole
