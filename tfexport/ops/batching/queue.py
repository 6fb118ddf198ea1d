"""A bounded queue in front of a function, which gets the rows of all waiting requests at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfexport.ops.batching.cancellation_guard import shielded
from tfexport.ops.batching.columns import descending, place_rows, slice_rows, take_rows
from tfexport.ops.batching.devices import on_one_device
from tfexport.ops.batching.thread import BatchThread
from tfexport.ops.ragged import positions

# A request goes through a model in slices, so that others get their turns in between.
SLICE_TOKENS = 2048
# A row cannot be cut into slices, so one that takes more than a quarter of a slice counts as long.
_LONG_SHARE = 4
# For a text that has not been tokenized yet.
TOKEN_BYTES = 4


class BatchQueue:
    """`function` takes columns, and gives columns with the same rows. No row may make it fail."""

    def __init__(self, thread: BatchThread, name: str, function: Callable[[Any], Any]) -> None:
        self._thread, self._name, self._function = thread, name, function

    def __call__(
        self,
        columns: Any,
        is_first: tf.Tensor,
        weight: tf.Tensor | int = 1,
        under_way: tf.Tensor | int = 0,
        is_long: tf.Tensor | None = None,
    ) -> Any:
        """Runs one slice, which counts as `weight` requests. Outside a graph there is no queue.

        A slice that `is_long` runs on a thread of its own, beside the others and not before them.
        """
        if tf.executing_eagerly():
            return self._function(columns)
        flat, thread = tf.nest.flatten(columns), self._thread
        rows = tf.shape(flat[0])[0]
        with tf.control_dependencies([thread.admit(is_first, under_way)]):
            weight = tf.clip_by_value(weight, 1, thread.batch_requests)
        size = weight * thread.slice_rows
        inputs = [tf.range(size) < rows]
        inputs += [tf.pad(x, [[0, size - rows]] + [[0, 0]] * (x.shape.rank - 1)) for x in flat]
        batch = self._trace(columns)
        function, captured = on_one_device(batch)

        def join(
            waiting: tf.Tensor, weight: tf.Tensor, takes_long: tf.Tensor, *tensors: tf.Tensor
        ) -> Sequence[tf.Tensor]:
            own = self._name, function, tensors[: len(inputs)], tensors[len(inputs) :]
            on_long, on_short = (partial(thread.join, *own, flag) for flag in (True, False))
            # Behind the shield, a request that is counted always reaches its batch.
            counted = tf.raw_ops.AssignAddVariableOp(resource=waiting, value=weight)
            with tf.control_dependencies([counted]):
                if is_long is None:
                    return on_short()
                return tf.nest.flatten(tf.cond(takes_long, on_long, on_short))

        # This is how Keras finds the variables to save.
        for variable in batch.variables:
            tf.compat.v1.get_default_graph().watch_variable(variable)
        takes_long = tf.constant(False) if is_long is None else is_long
        given = [thread.waiting.handle, weight, takes_long, *inputs, *captured]
        outputs = shielded(join, given, thread.optimize)
        for output, like in zip(outputs, batch.outputs, strict=True):
            output.set_shape([None, *like.shape[1:]])
        return slice_rows(tf.nest.pack_sequence_as(batch.structured_outputs, outputs), 0, rows)

    def _trace(self, like: Any) -> Any:
        def batch(is_row: tf.Tensor, *flat: tf.Tensor) -> Any:
            taken = tf.size(is_row) // self._thread.slice_rows
            with tf.control_dependencies(
                [self._thread.waiting.assign_sub(taken, read_value=False)]
            ):
                places = positions(is_row)
            found = self._function(take_rows(tf.nest.pack_sequence_as(like, flat), places))
            return place_rows(found, places, tf.size(is_row))

        specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in tf.nest.flatten(like)]
        is_row = tf.TensorSpec([None], tf.bool)
        return tf.function(batch, autograph=False).get_concrete_function(is_row, *specs)

    def in_slices(
        self, columns: Any, sizes: tf.Tensor, most: int = SLICE_TOKENS
    ) -> tuple[tf.Tensor, Any]:
        """The indices of the rows whose size is not 0, largest first, and their outputs.

        A slice has one row, or rows whose sizes come to at most `most`.
        """
        order = descending(sizes)[: tf.reduce_sum(tf.cast(sizes > 0, tf.int32))]
        columns, sizes = take_rows((columns, sizes), order)

        if tf.executing_eagerly():
            return order, self._function(columns)

        def from_row(start: tf.Tensor) -> tuple[tf.Tensor, Any]:
            totals = tf.cumsum(sizes[start : start + self._thread.slice_rows])
            end = start + tf.maximum(tf.reduce_sum(tf.cast(totals <= most, tf.int32)), 1)
            longest = tf.reduce_sum(totals[:1])
            weight, is_long = (longest + most - 1) // most, longest > most // _LONG_SHARE
            rows = slice_rows(columns, start, end)
            return end, self(rows, tf.equal(start, 0), weight, is_long=is_long)

        # Traced here, since the loop must know its outputs beforehand.
        run = tf.function(from_row, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32)
        )
        like = run.structured_outputs[1]

        def next_slice(start: tf.Tensor, turn: tf.Tensor, lists: Any) -> tuple[Any, ...]:
            end, found = run(start)
            return end, turn + 1, tf.nest.map_structure(lambda a, x: a.write(turn, x), lists, found)

        _, _, lists = tf.while_loop(
            lambda start, *_: start < tf.maximum(tf.size(order), 1),
            next_slice,
            (0, 0, tf.nest.map_structure(_list_for, like)),
            parallel_iterations=1,
        )
        return order, tf.nest.map_structure(_joined, lists, like)


def _list_for(like: tf.Tensor) -> tf.TensorArray:
    shape = [None, *like.shape[1:]]
    return tf.TensorArray(like.dtype, 1, True, infer_shape=False, element_shape=shape)


def _joined(parts: tf.TensorArray, like: tf.Tensor) -> tf.Tensor:
    whole = parts.concat()
    whole.set_shape([None, *like.shape[1:]])
    return whole
