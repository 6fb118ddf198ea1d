"""Runs a function where its caller's deadline cannot cancel it.

`BatchFunction` runs a batch on behalf of the request that joined last, and fails the whole batch
once that request's deadline has passed. Random access to a mapped dataset is the one stock op that
calls a function with a cancellation of its own, and it waits on a thread outside the shared pool.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.dataset_options_pb2 import Options as DatasetOptions

from tfexport.ops.noinline import UNOPTIMIZED, ConcreteFunction

INDEX_SPEC = tf.TensorSpec([], tf.int64)


def call_with_cancellation_guard(
    function: Callable[..., Sequence[tf.Tensor]], tensors: Sequence[tf.Tensor], optimize: bool
) -> list[tf.Tensor]:
    """Returns `function(*tensors)`, which runs to its end even if the request is cancelled.

    The tensors may have any shapes. Unless `optimize` is set, the graph optimizer skips `function`.
    """
    specs = [INDEX_SPEC, *(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)]
    mapper = trace_mapper(lambda index, *arguments: function(*arguments), specs, optimize)
    return element_at(mapped_range(1, mapper, tensors), 0, mapper)


def trace_mapper(
    function: Callable[..., Sequence[tf.Tensor]], specs: Sequence[tf.TensorSpec], optimize: bool
) -> ConcreteFunction:
    """Traces a dataset's map function, whose first argument is an element's index."""
    attributes = None if optimize else {UNOPTIMIZED: True}
    mapper = tf.function(function, autograph=False, experimental_attributes=attributes)
    return mapper.get_concrete_function(*specs)


def mapped_range(
    size: int,
    mapper: ConcreteFunction,
    tensors: Sequence[tf.Tensor] = (),
    map_op: Callable[..., tf.Tensor] = tf.raw_ops.MapDataset,
) -> tf.Tensor:
    """Returns a dataset of `size` elements, each of which is `mapper(index, *tensors)`."""
    indices = tf.raw_ops.RangeDataset(
        start=0, stop=size, step=1, **_element_attributes([INDEX_SPEC])
    )
    element = _element_attributes(mapper.outputs)
    dataset = map_op(
        input_dataset=indices,
        other_arguments=[*tensors, *mapper.captured_inputs],
        f=mapper,
        preserve_cardinality=True,
        **element,
    )
    return tf.raw_ops.OptionsDataset(
        input_dataset=dataset, serialized_options=_no_rewrites(), **element
    )


def element_at(
    dataset: tf.Tensor, index: tf.Tensor | int, mapper: ConcreteFunction
) -> list[tf.Tensor]:
    """Computes one element of a dataset that `mapped_range` made with `mapper`."""
    element = _element_attributes(mapper.outputs)
    return tf.raw_ops.GetElementAtIndex(dataset=dataset, index=index, **element)


def _element_attributes(tensors: Sequence[tf.Tensor | tf.TensorSpec]) -> dict[str, Any]:
    """Returns the attributes that describe a dataset whose elements are like `tensors`."""
    return {"output_types": [x.dtype for x in tensors], "output_shapes": [x.shape for x in tensors]}


def _no_rewrites() -> bytes:
    """Returns options that stop tf.data optimizing the dataset, which takes 40 ms a call."""
    options = DatasetOptions(
        autotune_options={"enabled": False},
        optimization_options={"apply_default_optimizations": False},
    )
    return options.SerializeToString()
