"""The forward pass of every stack, over tokens that lie end to end as `[tokens, width]`.

The caller brings the attention, since only that knows which tokens form a row.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tfexport.models.tuned.layers import (
    ACTIVATIONS,
    linear,
    loop,
    normalize,
    pad_rows_to_multiple,
    product,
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
    x = scaled(tf.cast(tf.gather(stack.tokens, ids), tf.float32), stack.spec.embedding_scale)
    if stack.segments is not None:
        x += tf.gather(stack.segments, tf.minimum(segments, stack.segments.shape[0] - 1))
    if stack.positions is not None:
        x += tf.gather(stack.positions, positions)
    return normalize(x, stack.embedding_norm)


def run_layers(
    stack: Stack,
    x: tf.Tensor,
    attend: Callable[[tf.Tensor, Block, tf.Tensor, State], tuple[tf.Tensor, State]],
    state: State,
    attend_to_encoder: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None,
    unroll: int = 1,
) -> tuple[tf.Tensor, State]:
    """The hidden states before `final_norm`. `state`, such as a KV cache, passes through `attend`.

    `attend(qkv, block, layer, state)` and `attend_to_encoder(query, layer)` give the mixed values.
    Both get and give the rows of `pad_rows_to_multiple`. A turn runs up to `unroll` layers.
    """
    spec, tokens = stack.spec, tf.shape(x)[0]

    def before(x: tf.Tensor, norm: Norm) -> tf.Tensor:
        return normalize(x, norm) if spec.pre_norm else x

    def after(x: tf.Tensor, norm: Norm) -> tf.Tensor:
        return x if spec.pre_norm else normalize(x, norm)

    def layer(index: tf.Tensor, x: tf.Tensor, state: State) -> tuple[Any, ...]:
        own = slicer(index)
        block = tf.nest.map_structure(lambda w: own(w) if tf.is_tensor(w) else w, stack.blocks)
        y = before(x, block.attention_norm)
        y = tf.where(index > 0, y, x) if spec.skips_first_norm else y
        y, state = attend(linear(y, block.qkv), block, index, state)
        y = normalize(linear(y, block.output), block.attention_output_norm)
        x = after(x + y, block.attention_norm)
        if (cross := block.cross) and attend_to_encoder:
            y = attend_to_encoder(linear(before(x, cross.norm), cross.query), index)
            x = after(x + linear(y, cross.output), cross.norm)
        y = normalize(_mlp(before(x, block.mlp_norm), block, spec), block.mlp_output_norm)
        return index + 1, after(x + y, block.mlp_norm), state

    def turn(*carried: Any) -> tuple[Any, ...]:
        for _ in range(max(n for n in range(1, unroll + 1) if len(spec.layers) % n == 0)):
            carried = layer(*carried)
        return carried

    x = pad_rows_to_multiple(x, tokens)
    _, x, state = loop(lambda index, *_: index < len(spec.layers), turn, 0, x, state)
    return x[:tokens], state


def _mlp(x: tf.Tensor, block: Block, spec: Spec) -> tf.Tensor:
    # The wide middle stays transposed, as the first matmul gives it.
    wide = product(block.up.kernel, x)
    if block.up.bias is not None:
        wide += tf.expand_dims(block.up.bias, 1)
    if spec.gated:
        gate, value = tf.split(wide, 2)
        wide = ACTIVATIONS[spec.activation](gate) * value
    else:
        wide = ACTIVATIONS[spec.activation](wide)
    y = transposed(product(block.down.kernel, wide, transpose=False))
    return y if block.down.bias is None else y + block.down.bias
