"""Calls a function by asking a mapped dataset for one of its elements."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.dataset_options_pb2 import Options as DatasetOptions

from tfexport.ops.noinline import UNOPTIMIZED, ConcreteFunction

INDEX_SPEC = tf.TensorSpec([], tf.int64)


def trace_mapper(
    function: Callable[..., Sequence[tf.Tensor]], specs: Sequence[tf.TensorSpec]
) -> ConcreteFunction:
    """Traces a dataset's map function, whose first argument is an element's index."""
    mapper = tf.function(function, autograph=False, experimental_attributes={UNOPTIMIZED: True})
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
