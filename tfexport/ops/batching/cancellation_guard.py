"""Runs a function where its caller's deadline cannot cancel it.

`BatchFunction` runs a batch on behalf of the request that joined last, and fails the whole batch
once that request's deadline has passed. Random access to a mapped dataset is the one stock op that
calls a function with a cancellation of its own, and it waits on a thread outside the shared pool.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfexport.ops.batching.mapped_dataset import INDEX_SPEC, element_at, mapped_range, trace_mapper


def call_with_cancellation_guard(
    function: Callable[..., Sequence[tf.Tensor]], tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Returns `function(*tensors)`, which runs to its end even if the request is cancelled.

    The tensors may have any shapes.
    """
    specs = [INDEX_SPEC, *(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)]
    mapper = trace_mapper(lambda index, *arguments: function(*arguments), specs)
    return element_at(mapped_range(1, mapper, tensors), 0, mapper)
