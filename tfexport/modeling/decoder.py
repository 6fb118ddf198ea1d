"""A stack run over a KV cache, any number of tokens at a time."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.modeling.attention import QueryKeyTransform, attention_bias, mix
from tfexport.modeling.layers import (
    MASKED,
    linear,
    normalize,
    pad_rows_to_multiple,
    scaled,
    softcap,
)
from tfexport.modeling.spec import Spec
from tfexport.modeling.transformer import embed, run_layers
from tfexport.modeling.weights import Block, Linear, Model, Stack, read
from tfexport.tokenizer.flat import lengths_of


class Cache(NamedTuple):
    """Each tensor has the rows on its second axis."""

    # [layers, rows, key_value_heads, capacity, head_dim]
    keys: tf.Tensor
    values: tf.Tensor
    # For cross-attention: the keys and values of the encoder's states, and their padding mask.
    memory: tuple[tf.Tensor, ...]


def cache_bytes_per_token(spec: Spec) -> int:
    return len(spec.layers) * spec.key_value_heads * spec.head_dim * 8


def memory_mask(lengths: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.sequence_mask(lengths), 0.0, MASKED)[None, :, None, None]


class Decoder:
    """Make one inside each traced function: it reads the variables once, outside any loop."""

    def __init__(self, model: Model) -> None:
        assert model.decoder
        self._stack, self._head = read((model.decoder, model.lm_head))
        self.spec, self.width = self._stack.spec, model.decoder.width

    def empty_cache(
        self, rows: tf.Tensor, capacity: tf.Tensor, memory: tuple[tf.Tensor, ...]
    ) -> Cache:
        spec = self.spec
        shape = [len(spec.layers), rows, spec.key_value_heads, capacity, spec.head_dim]
        # Not `tf.zeros`: the optimizer would merge the two, and both are written in place.
        keys, values = (tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True) for _ in "kv")
        return Cache(keys, values, memory)

    def memory(self, states: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """A cache's `memory`, from the encoder's `states` `[tokens, width]`."""
        spec, lengths = self.spec, lengths_of(splits)
        assert self._stack.blocks.cross
        kernel, bias = self._stack.blocks.cross.key_value
        every_layer = Linear(
            tf.reshape(kernel, [-1, kernel.shape[2]]),
            None if bias is None else tf.reshape(bias, [-1]),
        )
        shape = [-1, len(spec.layers), 2, spec.heads, spec.head_dim]
        inside = tf.sequence_mask(lengths)
        at = tf.where(inside, splits[:-1, None] + tf.range(tf.shape(inside)[1]), 0)
        padded = tf.gather(tf.reshape(linear(states, every_layer), shape), at)
        keys, values = tf.unstack(tf.transpose(padded, [3, 2, 0, 4, 1, 5]))
        return keys, values, memory_mask(lengths)

    def forward(
        self,
        ids: tf.Tensor,
        positions: tf.Tensor,
        lengths: tf.Tensor,
        cache: Cache,
        visible: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, Cache]:
        """Hidden states `[rows * tokens, width]` for `ids` and `positions` of `[rows, tokens]`.

        `lengths` `[rows]` are those of the whole sequences, by which LongRoPE chooses. With
        `visible`, the rows are the cache's first ones and only that many of its columns are read.
        That copies them, which pays for a prompt but not for a single token.
        """
        attention = _CachedAttention(self._stack, positions, lengths, cache, visible)
        x = embed(self._stack, tf.reshape(ids, [-1]), tf.reshape(positions, [-1]))
        x, written = run_layers(self._stack, x, attention, cache[:2], attention.to_encoder)
        return x, Cache(written[0], written[1], cache.memory)

    def final(self, hidden: tf.Tensor) -> tf.Tensor:
        """The last hidden state, as the model hands it to a head."""
        return normalize(hidden, self._stack.final_norm)

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        assert self._head
        rows = tf.shape(hidden)[0]
        hidden = pad_rows_to_multiple(scaled(self.final(hidden), self.spec.logit_scale), rows)
        return softcap(linear(hidden, self._head)[:rows], self.spec.logit_softcap)


class _CachedAttention:
    """Holds what all layers share in one pass: the mask, the rotation and where to write."""

    def __init__(
        self,
        stack: Stack,
        positions: tf.Tensor,
        lengths: tf.Tensor,
        cache: Cache,
        visible: tf.Tensor | None,
    ) -> None:
        self._spec = spec = stack.spec
        self._visible, self._memory, self._shape = visible, cache.memory, tf.shape(cache.keys)
        self._rows, self._tokens = tf.shape(positions)[0], tf.size(positions)
        shared, capacity = spec.key_value_heads, self._shape[3]

        ahead = tf.range(capacity if visible is None else visible) - positions[:, :, None]
        self._bias = attention_bias(stack, ahead, group=spec.heads // shared)
        self._transform = QueryKeyTransform(
            spec,
            tf.reshape(positions, [-1, 1, 1]),
            lambda: tf.reshape(lengths[:, None] + tf.zeros_like(positions), [-1, 1, 1]),
        )
        # Where each row, token and head goes among the first layer's vectors.
        lanes = tf.range(self._rows)[:, None, None] * shared + tf.range(shared)
        self._slots = tf.reshape(lanes * capacity + positions[:, :, None], [-1])
        self._layer_slots = self._shape[1] * shared * capacity

    def __call__(
        self, qkv: tf.Tensor, block: Block, layer: tf.Tensor, cache: tuple[tf.Tensor, ...]
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        heads, shared = self._spec.heads, self._spec.key_value_heads
        qkv = tf.reshape(qkv[: self._tokens], [-1, heads + 2 * shared, self._spec.head_dim])
        query, key, value = tf.split(qkv, [heads, shared, shared], axis=1)
        query, key = self._transform(query, key, block, layer)

        slots = self._slots + layer * self._layer_slots
        cache = self._write(cache[0], slots, key), self._write(cache[1], slots, value)
        keys, values = cache[0][layer], cache[1][layer]
        if self._visible is not None:
            keys, values = (x[: self._rows, :, : self._visible] for x in (keys, values))
        return self._attend(query, keys, values, self._bias(layer), shared), cache

    def to_encoder(self, query: tf.Tensor, layer: tf.Tensor) -> tf.Tensor:
        keys, values, mask = self._memory[0][layer], self._memory[1][layer], self._memory[2][0]
        query = scaled(query[: self._tokens], self._spec.query_scale)
        keys, values, mask = (x[: self._rows] for x in (keys, values, mask))
        return self._attend(query, keys, values, mask, self._spec.heads)

    def _write(self, cache: tf.Tensor, slots: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        """In place: a scatter op would copy the whole cache whenever a loop still holds it."""
        cache, new = (tf.reshape(x, [-1, self._spec.head_dim]) for x in (cache, new))
        return tf.reshape(tf.raw_ops.InplaceUpdate(x=cache, i=slots, v=new), self._shape)

    def _attend(
        self, query: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, bias: tf.Tensor, shared: int
    ) -> tf.Tensor:
        """In GQA, the heads that share a key are rows of one product."""
        heads, size, is_step = self._spec.heads, self._spec.head_dim, self._visible is None
        if not is_step:
            query = tf.transpose(tf.reshape(query, [self._rows, -1, heads, size]), [0, 2, 1, 3])
        query = tf.reshape(query, [self._rows, shared, -1, size])
        if is_step and shared < heads:
            # For a few queries, the kernel is twice as fast with the keys on the left.
            scores = tf.linalg.matrix_transpose(tf.matmul(keys, query, transpose_b=True))
        else:
            scores = tf.matmul(query, keys, transpose_b=True)
        mixed = mix(self._spec, scores, bias, values)
        if not is_step:
            mixed = tf.transpose(tf.reshape(mixed, [self._rows, heads, -1, size]), [0, 2, 1, 3])
        return pad_rows_to_multiple(tf.reshape(mixed, [-1, heads * size]), self._tokens)
