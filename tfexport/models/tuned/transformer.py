"""Runs the forward pass of every stack, over tokens that lie end to end as `[tokens, width]`.

The caller brings the attention, since only that knows which tokens form a row.
"""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfexport.models.tuned.layers import (
    ACTIVATIONS,
    in_parts,
    kernel_matmul,
    loop,
    normalize,
    pad_rows_to_multiple,
    scaled,
    slicer,
    transposed,
)
from tfexport.models.tuned.weights import Block, Linear, Norm, Stack, Weight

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
    tokens = tf.shape(hidden)[0]
    hidden = pad_rows_to_multiple(hidden, tokens)
    padded = tf.shape(hidden)[0]
    # Inside the loop, states are columns, `[features, padded]`, which is how matmul gives them.
    columns_shape = tf.stack([-1, padded])
    blocks = _for_columns(stack.blocks, padded)

    def project(inputs: tf.Tensor, layer: Linear, from_rows: bool = False) -> tf.Tensor:
        outputs = tf.reshape(kernel_matmul(layer.kernel, inputs, from_rows), columns_shape)
        return outputs if layer.bias is None else outputs + layer.bias

    def pre_norm(hidden: tf.Tensor, norm: Norm) -> tf.Tensor:
        return normalize(hidden, norm, 0) if spec.pre_norm else hidden

    def post_norm(hidden: tf.Tensor, norm: Norm) -> tf.Tensor:
        return hidden if spec.pre_norm else normalize(hidden, norm, 0)

    def mlp(hidden: tf.Tensor, block: Block) -> tf.Tensor:
        intermediate = project(hidden, block.up)
        if spec.gated:
            gate, value = tf.split(intermediate, 2)
            return project(ACTIVATIONS[spec.activation](gate) * value, block.down)
        return project(ACTIVATIONS[spec.activation](intermediate), block.down)

    def run_layer(layer: tf.Tensor, hidden: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        block = _block_at(blocks, layer)

        inputs = pre_norm(hidden, block.attention_norm)
        if spec.skips_first_norm:
            inputs = tf.where(layer > 0, inputs, hidden)
        attended, state = attend(transposed(project(inputs, block.qkv)), block, layer, state)
        update = project(attended, block.output, from_rows=True)
        update = normalize(update, block.attention_output_norm, 0)
        hidden = post_norm(hidden + update, block.attention_norm)

        cross = block.cross
        if cross and cross_attend:
            query = transposed(project(pre_norm(hidden, cross.norm), cross.query))
            update = project(cross_attend(query, layer), cross.output, from_rows=True)
            hidden = post_norm(hidden + update, cross.norm)

        update = normalize(mlp(pre_norm(hidden, block.mlp_norm), block), block.mlp_output_norm, 0)
        return post_norm(hidden + update, block.mlp_norm), state

    def iteration(
        layer: tf.Tensor, hidden: tf.Tensor, state: State
    ) -> tuple[tf.Tensor, tf.Tensor, State]:
        for _ in range(layers_per_iteration):
            hidden, state = run_layer(layer, hidden, state)
            layer += 1
        return layer, hidden, state

    start = 0, transposed(hidden), state
    _, hidden, state = loop(lambda layer, *_: layer < num_layers, iteration, *start)
    return tf.ensure_shape(transposed(hidden)[:tokens], [None, stack.width]), state


def _for_columns(blocks: Block, padded: tf.Tensor) -> Block:
    """Returns the weights of all layers, reshaped for states `[features, padded]`.

    A kernel comes `in_parts`, and a vector becomes `[layers, features, 1]`. The norms of queries
    and keys stay as they are, since attention has its tokens as rows.
    """

    def reshaped(weight: Weight) -> Weight:
        if not tf.is_tensor(weight):
            return weight
        return in_parts(weight, padded) if weight.shape.rank == 3 else tf.expand_dims(weight, 2)

    of_attention = {"query_norm": blocks.query_norm, "key_norm": blocks.key_norm}
    return tf.nest.map_structure(reshaped, blocks)._replace(**of_attention)


def _block_at(blocks: Block, layer: tf.Tensor) -> Block:
    """Returns one layer's weights, from those of all layers `[layers, ...]`."""
    of_layer = slicer(layer)
    return tf.nest.map_structure(lambda x: of_layer(x) if tf.is_tensor(x) else x, blocks)
