"""Lets one op call a function that uses both the model's weights and the CPU's tables.

No op may take resources of two devices, and the weights may be on a GPU.
"""

import tensorflow as tf

from tfexport.ops.noinline import CPU, ConcreteFunction
from tfexport.ops.resources import ARRAY_NAME_PREFIX

# With these attributes, a call is replaced by the function's body before any op is placed.
_INLINED = "_lower_as_multi_device_function", "_disable_call_shape_inference"


def on_one_device(function: ConcreteFunction) -> tuple[ConcreteFunction, list[tf.Tensor]]:
    """Returns an equivalent of `function`, and the tensors to pass after its arguments.

    Among those tensors, all resources but the weights are wrapped in one scalar variant.
    """
    captured = function.captured_inputs
    weight_ids = {
        id(x.handle) for x in function.variables if not x.name.startswith(ARRAY_NAME_PREFIX)
    }
    on_cpu = [x for x in captured if x.dtype == tf.resource and id(x) not in weight_ids]
    if not on_cpu:
        return function, captured

    def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(CPU):
            handles = tf.raw_ops.OptionalGetValue(
                optional=inputs[-1],
                output_types=[tf.resource] * len(on_cpu),
                output_shapes=[[]] * len(on_cpu),
            )
        unwrapped = dict(zip(map(id, on_cpu), handles, strict=True))
        graph = tf.compat.v1.get_default_graph()
        function.add_to_graph(graph)
        return graph.create_op(
            function.name.decode(),
            [*inputs[:-1], *(unwrapped.get(id(x), x) for x in captured)],
            [output.dtype for output in function.outputs],
            name="inlined",
            attrs={name: tf.compat.v1.AttrValue(b=True) for name in _INLINED},
        ).outputs

    wrapped = tf.raw_ops.OptionalFromValue(components=on_cpu)
    outer_inputs = [*function.inputs[: -len(captured)], wrapped]
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in outer_inputs]
    outer = tf.function(call, autograph=False).get_concrete_function(*specs)
    return outer, [wrapped, *outer.captured_inputs]
