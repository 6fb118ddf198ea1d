"""Runs the forward pass of every stack, over tokens that lie end to end as `[tokens, width]`.

The caller brings the attention, since only that knows which tokens form a row.
"""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfexport.models.tuned.layers import (
    ACTIVATIONS,
    kernel_matmul,
    linear,
    loop,
    normalize,
    pad_rows_to_multiple,
    scaled,
    slicer,
    transposed,
)
from tfexport.models.tuned.spec import Spec
from tfexport.models.tuned.weights import Block, Norm, Stack

State = TypeVar("State")


def embed(
    stack: Stack, ids: tf.Tensor, positions: tf.Tensor, segments: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns the first layer's input `[tokens, width]`. The tensors given are `[tokens]`."""
    hidden = scaled(tf.cast(tf.gather(stack.tokens, ids), tf.float32), stack.spec.embedding_scale)
    if stack.segments is not None:
        hidden += tf.gather(stack.segments, tf.minimum(segments, stack.segments.shape[0] - 1))
    if stack.positions is not None:
        hidden += tf.gather(stack.positions, positions)
    return normalize(hidden, stack.embedding_norm)


def run_layers(
    stack: Stack,
    hidden: tf.Tensor,
    attend: Callable[[tf.Tensor, Block, tf.Tensor, State], tuple[tf.Tensor, State]],
    state: State,
    cross_attend: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None,
    unroll: int = 1,
) -> tuple[tf.Tensor, State]:
    """Takes `hidden` `[tokens, width]` through all layers, up to but without `final_norm`.

    `attend(qkv, block, layer, state)` gets `[padded, (heads + 2 * kv_heads) * head_dim]`, where
    `padded` is the tokens after `pad_rows_to_multiple`. It returns `[padded, heads * head_dim]` and
    the next `state`, such as a KV cache. `cross_attend(query, layer)` gets and returns
    `[padded, heads * head_dim]`. One iteration of the loop runs up to `unroll` layers.
    """
    spec = stack.spec
    num_layers = len(spec.layers)
    layers_per_iteration = max(n for n in range(1, unroll + 1) if num_layers % n == 0)

    def pre_norm(hidden: tf.Tensor, norm: Norm) -> tf.Tensor:
        return normalize(hidden, norm) if spec.pre_norm else hidden

    def post_norm(hidden: tf.Tensor, norm: Norm) -> tf.Tensor:
        return hidden if spec.pre_norm else normalize(hidden, norm)

    def run_layer(layer: tf.Tensor, hidden: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        block = _block_at(stack.blocks, layer)

        inputs = pre_norm(hidden, block.attention_norm)
        if spec.skips_first_norm:
            inputs = tf.where(layer > 0, inputs, hidden)
        attended, state = attend(linear(inputs, block.qkv), block, layer, state)
        update = normalize(linear(attended, block.output), block.attention_output_norm)
        hidden = post_norm(hidden + update, block.attention_norm)

        cross = block.cross
        if cross and cross_attend:
            attended = cross_attend(linear(pre_norm(hidden, cross.norm), cross.query), layer)
            hidden = post_norm(hidden + linear(attended, cross.output), cross.norm)

        update = _mlp(pre_norm(hidden, block.mlp_norm), block, spec)
        update = normalize(update, block.mlp_output_norm)
        return post_norm(hidden + update, block.mlp_norm), state

    def iteration(
        layer: tf.Tensor, hidden: tf.Tensor, state: State
    ) -> tuple[tf.Tensor, tf.Tensor, State]:
        for _ in range(layers_per_iteration):
            hidden, state = run_layer(layer, hidden, state)
            layer += 1
        return layer, hidden, state

    tokens = tf.shape(hidden)[0]
    hidden = pad_rows_to_multiple(hidden, tokens)
    _, hidden, state = loop(lambda layer, *_: layer < num_layers, iteration, 0, hidden, state)
    return hidden[:tokens], state


def _block_at(blocks: Block, layer: tf.Tensor) -> Block:
    """Returns one layer's weights, from those of all layers `[layers, ...]`."""
    of_layer = slicer(layer)
    return tf.nest.map_structure(lambda x: of_layer(x) if tf.is_tensor(x) else x, blocks)


def _mlp(hidden: tf.Tensor, block: Block, spec: Spec) -> tf.Tensor:
    """Returns the MLP's output for `hidden`. Both are `[tokens, width]`."""
    # This stays transposed, `[features, tokens]`, as the first matmul gives it.
    intermediate = kernel_matmul(block.up.kernel, hidden)
    if block.up.bias is not None:
        intermediate += tf.expand_dims(block.up.bias, 1)
    if spec.gated:
        gate, value = tf.split(intermediate, 2)
        intermediate = ACTIVATIONS[spec.activation](gate) * value
    else:
        intermediate = ACTIVATIONS[spec.activation](intermediate)
    output = transposed(kernel_matmul(block.down.kernel, intermediate, transpose=False))
    return output if block.down.bias is None else output + block.down.bias
