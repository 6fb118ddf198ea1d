"""Runs a function where its caller's deadline cannot cancel it.

`BatchFunction` runs a batch on behalf of the request that joined last, and fails the whole batch
once that request's deadline has passed. Random access to a mapped dataset is the one stock op that
calls a function with a cancellation of its own, and it waits on a thread outside the shared pool.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.dataset_options_pb2 import Options as DatasetOptions

from tfexport.ops.noinline import UNOPTIMIZED


def call_with_cancellation_guard(
    function: Callable[..., Sequence[tf.Tensor]], tensors: Sequence[tf.Tensor], optimize: bool
) -> list[tf.Tensor]:
    """Returns `function(*tensors)`, which runs to its end even if the request is cancelled.

    The tensors may have any shapes. `function` must capture nothing. Unless `optimize` is set, the
    graph optimizer skips it.
    """
    index_spec = tf.TensorSpec([], tf.int64)
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    mapper = tf.function(
        lambda index, *arguments: function(*arguments),
        autograph=False,
        experimental_attributes=None if optimize else {UNOPTIMIZED: True},
    ).get_concrete_function(index_spec, *specs)
    element = _element_attributes(mapper.outputs)
    single_index = tf.raw_ops.RangeDataset(
        start=0, stop=1, step=1, **_element_attributes([index_spec])
    )
    dataset = tf.raw_ops.MapDataset(
        input_dataset=single_index,
        other_arguments=tensors,
        f=mapper,
        preserve_cardinality=True,
        **element,
    )
    dataset = tf.raw_ops.OptionsDataset(
        input_dataset=dataset, serialized_options=_no_rewrites(), **element
    )
    return tf.raw_ops.GetElementAtIndex(dataset=dataset, index=0, **element)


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
