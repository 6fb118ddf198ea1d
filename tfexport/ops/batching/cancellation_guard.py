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


def shielded(
    function: Callable[..., Sequence[tf.Tensor]], tensors: Sequence[tf.Tensor], optimize: bool
) -> list[tf.Tensor]:
    """`function` captures nothing. Without `optimize`, the graph optimizer passes over it."""
    specs = [tf.TensorSpec([], tf.int64), *(tf.TensorSpec(x.shape, x.dtype) for x in tensors)]
    mapper = tf.function(
        lambda index, *given: function(*given),
        autograph=False,
        experimental_attributes=None if optimize else {UNOPTIMIZED: True},
    ).get_concrete_function(*specs)
    element = _element(mapper.outputs)
    dataset = tf.raw_ops.MapDataset(
        input_dataset=tf.raw_ops.RangeDataset(start=0, stop=1, step=1, **_element(specs[:1])),
        other_arguments=tensors,
        f=mapper,
        preserve_cardinality=True,
        **element,
    )
    dataset = tf.raw_ops.OptionsDataset(
        input_dataset=dataset, serialized_options=_no_rewrites(), **element
    )
    return tf.raw_ops.GetElementAtIndex(dataset=dataset, index=0, **element)


def _element(tensors: Sequence[Any]) -> dict[str, Any]:
    return {"output_types": [x.dtype for x in tensors], "output_shapes": [x.shape for x in tensors]}


def _no_rewrites() -> bytes:
    """tf.data would otherwise optimize the dataset at every call, which takes 40 ms."""
    options = DatasetOptions(
        autotune_options={"enabled": False},
        optimization_options={"apply_default_optimizations": False},
    )
    return options.SerializeToString()
