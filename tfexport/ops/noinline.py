"""Makes functions that the runtime calls as they are, without inlining or optimizing them.

The graph optimizer makes a tokenizer no faster, and would go over it again for every signature at
every load. A noinline function is also the same ops on every server as in the tests.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import tensorflow as tf

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction

# String ops and lookup tables run only on the CPU.
CPU = "/device:CPU:0"
# This attribute marks tf.data's functions. The graph optimizer skips them and all that they call.
UNOPTIMIZED = "_tf_data_function"
_ATTRIBUTES = {"_noinline": True, UNOPTIMIZED: True}


def noinline_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function`, which takes tensors and writes to no resource, as a noinline function.

    Arguments of the same ranks and dtypes share one trace, whatever their sizes. All outputs are
    computed, whether or not they are used.
    """
    noinline = tf.function(function, autograph=False, experimental_attributes=_ATTRIBUTES)
    trace = cache(noinline.get_concrete_function)

    @cache
    def trace_caller(*specs: tf.TensorSpec) -> ConcreteFunction:
        # The op that calls a noinline function needs a graph, so eager code goes through one.
        return tf.function(call, autograph=False).get_concrete_function(*specs)

    def call(*args: tf.Tensor, **kwargs: tf.Tensor) -> Any:
        tensors = inspect.signature(function).bind(*args, **kwargs).args
        specs = [tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in tensors]
        if tf.executing_eagerly():
            return trace_caller(*specs)(*tensors)
        return _call(trace(*specs), tensors)

    return call


def _call(function: ConcreteFunction, tensors: tuple[tf.Tensor, ...]) -> Any:
    """Calls `function` through an op of the function's own name, and returns its outputs.

    The call op that Python usually adds would start an optimizer of its own.
    """
    graph = tf.compat.v1.get_default_graph()
    function.add_to_graph(graph)
    # This is how Keras finds the variables to save.
    for variable in function.variables:
        graph.watch_variable(variable)
    inputs = [*tensors, *function.captured_inputs]
    # Otherwise TensorFlow would take each call for a write to the tables, and run one at a time.
    read_only = [index for index, tensor in enumerate(inputs) if tensor.dtype == tf.resource]
    attributes = {
        "_read_only_resource_inputs": tf.compat.v1.AttrValue(list={"i": read_only}),
        # `tf.saved_model.load` would look inside, and fail on the noinline calls there.
        "_disable_call_shape_inference": tf.compat.v1.AttrValue(b=True),
    }
    dtypes = [output.dtype for output in function.outputs]
    with tf.device(CPU):
        op = graph.create_op(function.name.decode(), inputs, dtypes, None, "noinline", attributes)
    for result, output in zip(op.outputs, function.outputs, strict=True):
        result.set_shape(output.shape)
    return tf.nest.pack_sequence_as(function.structured_outputs, op.outputs)
