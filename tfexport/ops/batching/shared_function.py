"""Lets several signatures call one prepared copy of a function.

A server prepares every function anew for each signature that reaches it, which for a decoder would
be most of a load. But a mapped dataset prepares its function only once. So the first call puts
such a dataset in a variable, and every signature calls the function by asking it for an element.
"""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfexport.ops.batching.mapped_dataset import INDEX_SPEC, element_at, mapped_range, trace_mapper
from tfexport.ops.noinline import CPU, ConcreteFunction

# A call's arguments wait in a staging area, under the random index of the element that it asks for.
_NUM_INDICES = 2**62
# This reads nothing ahead. Unlike a plain map, it is safe if two threads make the first call.
_THREAD_SAFE_MAP = partial(tf.raw_ops.ParallelMapDatasetV2, num_parallel_calls=1)


class SharedFunction(tf.saved_model.experimental.TrackableResource):
    """Holds the dataset for one function. A SavedModel must track it, as it does a table."""

    def __init__(self) -> None:
        super().__init__(CPU)
        # Two exports in one process must share neither the variable nor the staging area.
        self._name = f"tfexport_{uuid.uuid4().hex}"
        self._mapper: ConcreteFunction | None = None
        # Reading the handle creates it now, outside the functions that will use it.
        with tf.init_scope():
            _ = self.resource_handle

    def call(
        self, function: Callable[..., Sequence[tf.Tensor]], *tensors: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns `function(*tensors)`. Only the first call is traced, so all must be alike.

        Call this inside a cancellation guard. The dataset keeps using the function runtime of its
        first caller, and only a guard's is sure to last as long as the model.
        """
        if self._mapper is None:
            self._mapper = self._trace(function, tensors)
        # The raw op, because `tf.random` would bake in the exporting process's global seed.
        index = tf.raw_ops.RandomUniformInt(
            shape=tf.constant([], tf.int32),
            minval=tf.constant(0, tf.int64),
            maxval=tf.constant(_NUM_INDICES, tf.int64),
        )
        staged = tf.raw_ops.MapStage(key=index, values=tensors, **self._staging_area(tensors))
        dataset = self._dataset(self._mapper)
        with tf.control_dependencies([staged]):
            return element_at(dataset, index, self._mapper)

    def _dataset(self, mapper: ConcreteFunction) -> tf.Tensor:
        """Returns the dataset in the variable, after putting one there if there is none.

        The init op cannot be left to do this, since Python destroys the variable of a loaded model
        when it saves that model again.
        """
        handle = self.resource_handle

        def create() -> tf.Tensor:
            dataset = mapped_range(_NUM_INDICES, mapper, map_op=_THREAD_SAFE_MAP)
            tf.raw_ops.AssignVariableOp(resource=handle, value=dataset)
            return dataset

        return tf.cond(
            tf.raw_ops.VarIsInitializedOp(resource=handle),
            lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.variant),
            create,
        )

    def _trace(
        self, function: Callable[..., Sequence[tf.Tensor]], like: Sequence[tf.Tensor]
    ) -> ConcreteFunction:
        """Traces the map function, which takes tensors such as `like` from the staging area."""

        def call_with_staged_arguments(index: tf.Tensor) -> Sequence[tf.Tensor]:
            tensors = tf.raw_ops.MapUnstage(key=index, **self._staging_area(like))
            for tensor, example in zip(tensors, like, strict=True):
                tensor.set_shape(example.shape)
            return function(*tensors)

        return trace_mapper(call_with_staged_arguments, [INDEX_SPEC])

    def _staging_area(self, tensors: Sequence[tf.Tensor]) -> dict[str, Any]:
        """Returns the arguments with which both staging ops name the area and what it holds."""
        return {
            "shared_name": f"{self._name}_arguments",
            "dtypes": [tensor.dtype for tensor in tensors],
            "indices": list(range(len(tensors))),
        }

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=self._name)

    def _destroy_resource(self) -> None:
        # The dataset would keep the weights in memory after Python has dropped a loaded model.
        tf.raw_ops.DestroyResourceOp(resource=self.resource_handle)
