"""The stand-ins for Keras's ops, beside NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfexport.models.traced.stock_ops import stock_ops

RANDOM = np.random.default_rng(0)


def traced(function, *arrays):
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arrays]
    with stock_ops():
        return tf.function(function, autograph=False).get_concrete_function(*specs)


@pytest.mark.parametrize("shape", [(2, 4), (2, 3, 4), (0, 3, 4)])
def test_a_tied_output_layer_does_not_transpose_its_embeddings(shape):
    layer = keras.layers.ReversibleEmbedding(7, 4)
    layer.build()
    states = RANDOM.normal(size=shape).astype(np.float32)
    function = traced(lambda states: layer(states, reverse=True), states)
    np.testing.assert_allclose(function(states), states @ layer.embeddings.numpy().T, atol=1e-6)
    assert function.outputs[0].shape.as_list() == [None, *shape[1:-1], 7]
    copies = [x for op in function.graph.get_operations() for x in op.outputs if x.shape == (4, 7)]
    assert copies and not any(copy.consumers() for copy in copies)


@pytest.mark.parametrize(
    ("left", "right", "axes"),
    [
        (np.float32, (4, 4), (0, 1)),
        (np.float32, (2, 5, 4), (0, 2, 1)),
        (np.int32, (5, 4), (1, 0)),
    ],
)
def test_other_products_with_a_transpose_are_left_to_keras(left, right, axes):
    left = RANDOM.integers(9, size=(2, 3, 4)).astype(left)
    right = RANDOM.normal(size=right).astype(np.float32)
    function = traced(lambda a, b: keras.ops.matmul(a, keras.ops.transpose(b, axes)), left, right)
    np.testing.assert_allclose(function(left, right), left @ right.transpose(axes), atol=1e-5)
