"""Implements attention, and what positions do to it: RoPE, masks and relative biases.

Each of those is worked out once a pass for each kind of layer, and picked by the layer's index.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import TypeVar

import tensorflow as tf

from tfexport.models.tuned.layers import MASKED, normalize, scaled, softcap
from tfexport.models.tuned.spec import Rope, Spec
from tfexport.models.tuned.weights import Block, Stack

Kind = TypeVar("Kind", bound=Hashable)
Tensors = TypeVar("Tensors")

# A pass holds at most this many attention scores for each head, as queries times keys.
_MAX_SCORES = 2**21
# However many keys there are, a pass may have this many queries.
_MIN_QUERIES = 32
# Held at once are the scores, their sum with the bias, its softmax, and the bias itself.
_SCORE_COPIES = 4


def queries_at_once(wanted: tf.Tensor | int, keys: tf.Tensor) -> tf.Tensor:
    """Returns how many queries, up to `wanted`, one pass may have against a number of `keys`.

    Fewer queries where rows are long bound the memory and the time of a pass. All are scalars.
    """
    return tf.minimum(wanted, tf.maximum(_MAX_SCORES // tf.maximum(keys, 1), _MIN_QUERIES))


def attention_bytes(spec: Spec, tokens: int) -> int:
    """Returns the most memory that attention takes in a pass over a row of `tokens`."""
    scores = min(tokens**2, max(_MAX_SCORES, _MIN_QUERIES * tokens))
    return _SCORE_COPIES * spec.heads * scores * tf.float32.size


def by_layer(
    kinds: Sequence[Kind], make: Callable[[Kind], Tensors]
) -> Callable[[tf.Tensor], Tensors]:
    """Returns a function from a layer's index to `make(kinds[index])`. Each kind is made once.

    The tensors of two kinds must have the same ranks, and may differ in size.
    """
    distinct = list(dict.fromkeys(kinds))
    values = [make(kind) for kind in distinct]
    if len(values) == 1:
        return lambda _: values[0]

    def as_array(*tensors: tf.Tensor) -> tf.TensorArray:
        array = tf.TensorArray(
            tensors[0].dtype,
            size=len(tensors),
            clear_after_read=False,
            infer_shape=False,
            element_shape=[None] * tensors[0].shape.rank,
        )
        for index, tensor in enumerate(tensors):
            array = array.write(index, tensor)
        return array

    arrays = tf.nest.map_structure(as_array, *values)
    kind_of_layer = tf.constant([distinct.index(kind) for kind in kinds])

    def of_layer(layer: tf.Tensor) -> Tensors:
        kind = tf.gather(kind_of_layer, layer)
        return tf.nest.map_structure(lambda array: array.read(kind), arrays)

    return of_layer


class QueryKeyTransform:
    """Normalizes and rotates queries and keys, and scales the queries."""

    def __init__(self, spec: Spec, positions: tf.Tensor, lengths: Callable[[], tf.Tensor]) -> None:
        """Takes `positions` and the sequences' `lengths()`, to broadcast to `[..., head_dim]`.

        `lengths` is a function since only LongRoPE needs them.
        """
        self._spec = spec
        ropes = [layer.rope for layer in spec.layers]
        num_pairs = max((len(rope.frequencies) for rope in ropes if rope), default=0)
        self._rotary_dim = 2 * num_pairs

        def cos_sin(rope: Rope | None) -> tuple[tf.Tensor, tf.Tensor]:
            if rope is None:
                # A layer with no RoPE among those that have it rotates by nothing.
                rope = Rope((0.0,) * num_pairs)
            frequencies = tf.constant(rope.frequencies, tf.float32)
            if rope.short_length:
                is_long = lengths() > rope.short_length
                frequencies = tf.where(is_long, rope.long_frequencies, frequencies)
            radians = tf.cast(positions, tf.float32) * frequencies
            cos = scaled(tf.cos(radians), rope.scale)
            sin = scaled(tf.sin(radians), rope.scale)
            # The sign of Transformers' `rotate_half` is put here, which saves an op in each layer.
            return tf.concat([cos, cos], -1), tf.concat([-sin, sin], -1)

        if self._rotary_dim:
            self._cos_sin = by_layer(ropes, cos_sin)

    def __call__(
        self, query: tf.Tensor, key: tf.Tensor, block: Block, layer: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `query` and `key`, each `[..., head_dim]`, transformed for the index `layer`."""
        query = normalize(query, block.query_norm)
        key = normalize(key, block.key_norm)
        if self._rotary_dim:
            cos, sin = self._cos_sin(layer)
            query = self._rotate(query, cos, sin)
            key = self._rotate(key, cos, sin)
        return scaled(query, self._spec.query_scale), key

    def fused(
        self, query_key: tf.Tensor, block: Block, layer: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Does the same in fewer ops, for `query_key` `[tokens, heads + kv_heads, head_dim]`.

        Returns the queries `[tokens, heads, head_dim]` and keys `[tokens, kv_heads, head_dim]`.
        """
        sizes = self._spec.heads, self._spec.key_value_heads
        if block.query_norm or block.key_norm or not self._rotary_dim:
            query, key = tf.split(query_key, sizes, 1)
            return self(query, key, block, layer)
        query, key = tf.split(self._rotate(query_key, *self._cos_sin(layer)), sizes, 1)
        return scaled(query, self._spec.query_scale), key

    def _rotate(self, vectors: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
        """Applies RoPE to the first `_rotary_dim` features of `vectors` `[..., head_dim]`."""
        is_partial = self._rotary_dim != self._spec.head_dim
        axis = vectors.shape.rank - 1
        rotary = vectors[..., : self._rotary_dim] if is_partial else vectors
        # `tf.roll` would wake other threads for the smallest tensor.
        first_half, second_half = tf.split(rotary, 2, axis)
        rotated = rotary * cos + tf.concat([second_half, first_half], axis) * sin
        if is_partial:
            return tf.concat([rotated, vectors[..., self._rotary_dim :]], -1)
        return rotated


def attention_bias(
    stack: Stack,
    relative_position: tf.Tensor,
    window: int | None,
    visible: tf.Tensor | None = None,
    group_size: int = 1,
) -> tf.Tensor:
    """Returns what is added to the attention scores of a layer with this sliding `window`.

    `relative_position` `[rows, queries, keys]` is each key's position less the query's. `visible`
    `[rows, keys]` is the attention mask. With `group_size` query heads to a key, the bias
    broadcasts to `[rows, heads / group_size, group_size * queries, keys]`.
    """
    spec = stack.spec
    conditions = []
    if visible is not None:
        conditions.append(visible[:, None])
    if spec.causal:
        conditions.append(relative_position <= 0)
    if window:
        conditions.append(tf.abs(relative_position) < window)
    mask = tf.expand_dims(tf.where(reduce(tf.logical_and, conditions), 0.0, MASKED), 1)
    if stack.relative_bias is None:
        return tf.concat([mask] * group_size, 2)

    max_distance = len(spec.relative_buckets) // 2
    clipped = tf.clip_by_value(relative_position, -max_distance, max_distance)
    buckets = tf.gather(spec.relative_buckets, clipped + max_distance)
    total = tf.transpose(tf.gather(stack.relative_bias, buckets), [0, 3, 1, 2]) + mask
    rows, _, queries, keys = tf.unstack(tf.shape(total))
    return tf.reshape(total, [rows, spec.heads // group_size, group_size * queries, keys])


def dot_product_attention(
    spec: Spec, query: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, bias: tf.Tensor
) -> tf.Tensor:
    """Returns attention's output for the scaled `query`, both `[rows, heads, queries, head_dim]`.

    `keys` and `values` are `[rows, heads, keys, head_dim]`, and `bias` broadcasts to
    `[rows, heads, queries, keys]`.
    """
    scores = softcap(tf.matmul(query, keys, transpose_b=True), spec.attention_softcap)
    return tf.matmul(tf.nn.softmax(scores + bias), values)


def vector_matmul(vectors: tf.Tensor, matrices: tf.Tensor, transpose: bool = False) -> tf.Tensor:
    """Multiplies `vectors` `[..., 1, n]` by `matrices` `[..., n, m]`, or by their transposes.

    This avoids `BatchMatMulV2`, since oneDNN takes that over, and needs longer to start than
    products with vectors need to finish.
    """
    return tf.raw_ops.BatchMatMulV3(x=vectors, y=matrices, adj_y=transpose, Tout=tf.float32)


def vector_attention(
    spec: Spec, query: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, bias: tf.Tensor
) -> tf.Tensor:
    """Does as `dot_product_attention`, with the same shapes, and is faster for a few queries."""
    keys, values = tf.expand_dims(keys, 2), tf.expand_dims(values, 2)
    scores = vector_matmul(tf.expand_dims(query, 3), keys, transpose=True)
    scores = softcap(scores, spec.attention_softcap) + tf.expand_dims(bias, 3)
    # oneDNN would take `Softmax` over too.
    return tf.squeeze(vector_matmul(tf.exp(tf.nn.log_softmax(scores)), values), 3)
