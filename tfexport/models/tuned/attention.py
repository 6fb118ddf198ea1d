"""What positions do to attention: RoPE, masks and relative biases.

Each is worked out once a pass for each kind of layer, and picked by the layer's index.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfexport.models.tuned.layers import MASKED, normalize, scaled, softcap
from tfexport.models.tuned.spec import Rope, Spec
from tfexport.models.tuned.weights import Block, Stack

# A pass holds this many scores for each head, as queries times keys, unless it has few queries.
_MOST_SCORES, _FEWEST_QUERIES = 2**21, 32
# The scores, their sum with the bias, its softmax, and the bias itself.
_SCORE_COPIES = 4


def queries_at_once(wanted: tf.Tensor | int, keys: tf.Tensor) -> tf.Tensor:
    """Lowers the queries of one pass where rows are long, which bounds its memory and its time."""
    return tf.minimum(wanted, tf.maximum(_MOST_SCORES // tf.maximum(keys, 1), _FEWEST_QUERIES))


def attention_bytes(spec: Spec, tokens: int) -> int:
    """Returns the most memory that attention takes in a pass over a row of `tokens`."""
    scores = min(tokens**2, max(_MOST_SCORES, _FEWEST_QUERIES * tokens))
    return _SCORE_COPIES * spec.heads * scores * tf.float32.size


def _by_layer(kinds: Sequence[Hashable], make: Callable[[Any], Any]) -> Callable[[tf.Tensor], Any]:
    distinct = list(dict.fromkeys(kinds))
    made = [make(kind) for kind in distinct]
    if len(made) == 1:
        return lambda _: made[0]
    table = tf.nest.map_structure(lambda *parts: tf.stack(parts), *made)
    which = tf.constant([distinct.index(kind) for kind in kinds])
    return lambda layer: tf.nest.map_structure(lambda part: part[which[layer]], table)


class QueryKeyTransform:
    """Normalizes and rotates queries and keys, and scales the queries."""

    def __init__(self, spec: Spec, positions: tf.Tensor, lengths: Callable[[], tf.Tensor]) -> None:
        """`positions` and the sequences' `lengths()` broadcast against `[..., head_dim]`."""
        self._spec, ropes = spec, [layer.rope for layer in spec.layers]
        self._turned = 2 * max((len(rope.frequencies) for rope in ropes if rope), default=0)

        def angles(rope: Rope | None) -> tuple[tf.Tensor, tf.Tensor]:
            # A layer with no RoPE among those that have it turns by nothing.
            rope = rope or Rope((0.0,) * (self._turned // 2))
            frequencies = tf.constant(rope.frequencies, tf.float32)
            if rope.short_length:
                is_long = lengths() > rope.short_length
                frequencies = tf.where(is_long, rope.long_frequencies, frequencies)
            radians = tf.cast(positions, tf.float32) * frequencies
            cos, sin = (scaled(wave(radians), rope.scale) for wave in (tf.cos, tf.sin))
            return tf.concat([cos, cos], -1), tf.concat([-sin, sin], -1)

        if self._turned:
            self._angles = _by_layer(ropes, angles)

    def __call__(
        self, query: tf.Tensor, key: tf.Tensor, block: Block, layer: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        query, key = normalize(query, block.query_norm), normalize(key, block.key_norm)
        if self._turned:
            cos, sin = self._angles(layer)
            query, key = self._rotate(query, cos, sin), self._rotate(key, cos, sin)
        return scaled(query, self._spec.query_scale), key

    def fused(self, both: tf.Tensor, block: Block, layer: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The same in fewer ops, for queries and keys in one `[tokens, heads, head_dim]`."""
        sizes = self._spec.heads, self._spec.key_value_heads
        if block.query_norm or block.key_norm or not self._turned:
            query, key = tf.split(both, sizes, 1)
            return self(query, key, block, layer)
        query, key = tf.split(self._rotate(both, *self._angles(layer)), sizes, 1)
        return scaled(query, self._spec.query_scale), key

    def _rotate(self, x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
        is_whole, axis = self._turned == self._spec.head_dim, x.shape.rank - 1
        part = x if is_whole else x[..., : self._turned]
        # `tf.roll` would wake other threads for the smallest tensor.
        part = part * cos + tf.concat(tf.split(part, 2, axis)[::-1], axis) * sin
        return part if is_whole else tf.concat([part, x[..., self._turned :]], -1)


def attention_bias(
    stack: Stack, ahead: tf.Tensor, visible: tf.Tensor | None = None, group: int = 1
) -> Callable[[tf.Tensor], tf.Tensor]:
    """For a layer's index, what is added to its scores `[B, heads / group, group * Q, K]`.

    `ahead` `[B, Q, K]` is each key's position less the query's, and `visible` is `[B, K]`.
    """
    spec = stack.spec

    def bias(window: int | None) -> tf.Tensor:
        rules = [] if visible is None else [visible[:, None]]
        rules += [ahead <= 0] if spec.causal else []
        rules += [tf.abs(ahead) < window] if window else []
        mask = sum(tf.where(rule, 0.0, MASKED) for rule in rules)
        if window is None and any(layer.sliding_window for layer in spec.layers):
            mask += tf.zeros_like(ahead, tf.float32)
        if stack.relative_bias is None:
            return tf.concat([tf.expand_dims(mask, 1)] * group, 2)
        reach = len(spec.relative_buckets) // 2
        buckets = tf.gather(spec.relative_buckets, tf.clip_by_value(ahead, -reach, reach) + reach)
        learned = tf.transpose(tf.gather(stack.relative_bias, buckets), [0, 3, 1, 2])
        total = learned + tf.expand_dims(mask, 1)
        rows, _, queries, keys = tf.unstack(tf.shape(total))
        return tf.reshape(total, [rows, spec.heads // group, group * queries, keys])

    return _by_layer([layer.sliding_window for layer in spec.layers], bias)


def mix(spec: Spec, scores: tf.Tensor, bias: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.matmul(tf.nn.softmax(softcap(scores, spec.attention_softcap) + bias), values)


def mix_one_token(
    spec: Spec, query: tf.Tensor, keys: tf.Tensor, bias: tf.Tensor, values: tf.Tensor
) -> tf.Tensor:
    """Attention for `query` `[rows, key_value_heads, group, head_dim]`, as products with vectors.

    oneDNN takes over `BatchMatMulV2` and `Softmax`, and needs longer to start than these to finish.
    """

    def by_vectors(vectors: tf.Tensor, matrices: tf.Tensor, transpose: bool) -> tf.Tensor:
        x, y = tf.expand_dims(vectors, 3), tf.expand_dims(matrices, 2)
        return tf.squeeze(tf.raw_ops.BatchMatMulV3(x=x, y=y, adj_y=transpose, Tout=tf.float32), 3)

    scores = softcap(by_vectors(query, keys, True), spec.attention_softcap) + bias
    return by_vectors(tf.exp(tf.nn.log_softmax(scores)), values, False)
