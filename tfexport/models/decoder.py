"""The transformer's forward pass over a key/value cache, in stock ops."""

from typing import Any

import tensorflow as tf

from tfexport.models.layers import ACTIVATIONS, HIDDEN, fill_lanes, linear, loop, normalize
from tfexport.models.weights import Blocks, DecoderConfig, DecoderWeights, Linear, read

# Keys and values, each of shape [layers, rows, key_value_heads, capacity, head_dim].
Cache = tuple[tf.Tensor, tf.Tensor]


class Decoder:
    """Make one inside each traced function: it reads the variables once, outside any loop."""

    def __init__(self, config: DecoderConfig, weights: DecoderWeights) -> None:
        self.config = config
        self._weights = read(weights)
        self._layers = weights.blocks.qkv.kernel.shape[0]
        self.width = weights.tokens.shape[1]
        self.cache_bytes_per_token = self._layers * config.key_value_heads * config.head_dim * 8

    def empty_cache(self, rows: tf.Tensor, capacity: tf.Tensor) -> Cache:
        shape = [self._layers, rows, self.config.key_value_heads, capacity, self.config.head_dim]
        # Not `tf.zeros`: the optimizer would merge the two, and both are written in place.
        keys, values = (tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True) for _ in "kv")
        return keys, values

    def forward(
        self, ids: tf.Tensor, positions: tf.Tensor, cache: Cache, visible: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Cache]:
        """Hidden states `[rows * tokens, width]` for `ids` and `positions` of `[rows, tokens]`.

        With `visible`, the rows are the cache's first ones and only that many of its columns are
        read. That copies them, which pays for a prompt but not for a single token.
        """
        attention = _Attention(self.config, positions, tf.shape(cache[0]), visible)
        x = tf.gather(self._weights.tokens, tf.reshape(ids, [-1]))
        if self._weights.positions is not None:
            x += tf.gather(self._weights.positions, tf.reshape(positions, [-1]))
        rows = tf.size(ids)

        def layer(index: tf.Tensor, x: tf.Tensor, cache: Cache) -> tuple[Any, ...]:
            block = self._weights.blocks.layer(index)
            qkv = linear(normalize(x, block.attention_norm), block.qkv)
            mixed, cache = attention(qkv[:rows], block, index, cache)
            x += linear(fill_lanes(mixed, rows), block.output)
            x += linear(self._activate(linear(normalize(x, block.mlp_norm), block.up)), block.down)
            return index + 1, x, cache

        _, x, cache = loop(
            lambda index, *_: index < self._layers, layer, 0, fill_lanes(x, rows), cache
        )
        return x[:rows], cache

    def final(self, hidden: tf.Tensor) -> tf.Tensor:
        """The last hidden state, as the model hands it to a head."""
        return normalize(hidden, self._weights.final_norm)

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        table = self._weights.tokens if self._weights.head is None else self._weights.head
        rows = tf.shape(hidden)[0]
        hidden = fill_lanes(self.final(hidden), rows)
        return linear(hidden, Linear(table, None))[:rows]

    def _activate(self, x: tf.Tensor) -> tf.Tensor:
        if self.config.mlp == "gated-silu":
            gate, value = tf.split(x, 2, axis=1)
            return gate * tf.sigmoid(gate) * value
        return ACTIVATIONS["gelu-tanh"](x)


class _Attention:
    """Holds what all layers share in one pass: the mask, the rotation and where to write."""

    def __init__(
        self,
        config: DecoderConfig,
        positions: tf.Tensor,
        cache_shape: tf.Tensor,
        visible: tf.Tensor | None,
    ) -> None:
        self._config, self._visible = config, visible
        self._group = config.heads // config.key_value_heads
        self._rows, self._cache_shape = tf.shape(positions)[0], cache_shape
        capacity = cache_shape[3]

        behind = positions[:, :, None] - tf.range(capacity if visible is None else visible)
        seen = behind >= 0
        if config.sliding_window:
            seen &= behind < config.sliding_window
        self._mask = tf.tile(tf.where(seen, 0.0, HIDDEN)[:, None], [1, 1, self._group, 1])

        # Where each row, token and head goes among the first layer's vectors.
        shared = config.key_value_heads
        lanes = tf.range(self._rows)[:, None, None] * shared + tf.range(shared)
        self._slots = tf.reshape(lanes * capacity + positions[:, :, None], [-1])
        self._layer_slots = cache_shape[1] * shared * capacity

        if config.rotary_frequencies:
            angles = tf.cast(tf.reshape(positions, [-1, 1, 1]), tf.float32)
            angles *= tf.constant(config.rotary_frequencies, tf.float32)
            self._cos = tf.concat([tf.cos(angles)] * 2, -1)
            self._sin = tf.concat([-tf.sin(angles), tf.sin(angles)], -1)

    def _rotate(self, x: tf.Tensor, layer: tf.Tensor) -> tf.Tensor:
        if not self._config.rotary_frequencies:
            return x
        rotated = x * self._cos + tf.roll(x, self._config.head_dim // 2, 2) * self._sin
        if skipped := self._config.unrotated_layers:
            return tf.where(tf.reduce_any(tf.equal(layer, skipped)), x, rotated)
        return rotated

    def __call__(
        self, qkv: tf.Tensor, block: Blocks, layer: tf.Tensor, cache: Cache
    ) -> tuple[tf.Tensor, Cache]:
        heads, shared, size = (
            self._config.heads,
            self._config.key_value_heads,
            self._config.head_dim,
        )
        qkv = tf.reshape(qkv, [-1, heads + 2 * shared, size])
        query, key, value = tf.split(qkv, [heads, shared, shared], axis=1)
        if block.query_norm and block.key_norm:
            query, key = normalize(query, block.query_norm), normalize(key, block.key_norm)
        query, key = self._rotate(query, layer), self._rotate(key, layer)

        slots = self._slots + layer * self._layer_slots
        cache = self._write(cache[0], slots, key), self._write(cache[1], slots, value)
        keys, values = cache[0][layer], cache[1][layer]
        query *= size**-0.5
        if self._visible is None:
            query = tf.reshape(query, [-1, shared, self._group, size])
            return tf.reshape(self._mix(query, keys, values), [-1, heads * size]), cache

        keys, values = (x[: self._rows, :, : self._visible] for x in (keys, values))
        query = tf.transpose(tf.reshape(query, [self._rows, -1, heads, size]), [0, 2, 1, 3])
        mixed = self._mix(tf.reshape(query, [self._rows, shared, -1, size]), keys, values)
        mixed = tf.transpose(tf.reshape(mixed, [self._rows, heads, -1, size]), [0, 2, 1, 3])
        return tf.reshape(mixed, [-1, heads * size]), cache

    def _write(self, cache: tf.Tensor, slots: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        """In place: a scatter op would copy the whole cache whenever a loop still holds it."""
        cache, new = (tf.reshape(x, [-1, self._config.head_dim]) for x in (cache, new))
        return tf.reshape(tf.raw_ops.InplaceUpdate(x=cache, i=slots, v=new), self._cache_shape)

    def _mix(self, query: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        if self._visible is None and self._group > 1:
            # For a few queries, the kernel is twice as fast with the keys on the left.
            scores = tf.linalg.matrix_transpose(tf.matmul(keys, query, transpose_b=True))
        else:
            scores = tf.matmul(query, keys, transpose_b=True)
        return tf.matmul(tf.nn.softmax(scores + self._mask), values)
