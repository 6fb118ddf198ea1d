"""A stack run over a KV cache, any number of tokens at a time."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.tuned.attention import QueryKeyTransform, attention_bias, mix, mix_one_token
from tfexport.models.tuned.layers import (
    MASKED,
    linear,
    normalize,
    pad_rows_to_multiple,
    row_padding,
    scaled,
    slicer,
    softcap,
    transposed,
)
from tfexport.models.tuned.spec import Spec
from tfexport.models.tuned.transformer import embed, run_layers
from tfexport.models.tuned.weights import Block, Linear, Model, Stack, read
from tfexport.ops.ragged import lengths_of

_REFINED_LOGITS = 64
# Reading this many masked columns costs less than copying all the others.
_SPARE_COLUMNS = 64
# A turn of the loop over layers adds more ops than a layer has, which shows in a step of one token.
_STEP_UNROLL = 6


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

        The rows are the cache's first ones. `lengths` `[rows]` are those of the whole sequences, by
        which LongRoPE chooses. Several tokens a row need `visible`: how many columns they can see.
        """
        attention = _CachedAttention(self._stack, positions, lengths, cache, visible)
        x = embed(self._stack, tf.reshape(ids, [-1]), tf.reshape(positions, [-1]))
        flat = tuple(tf.reshape(part, [-1, self.spec.head_dim]) for part in cache[:2])
        unroll = _STEP_UNROLL if visible is None else 1
        x, flat = run_layers(self._stack, x, attention, flat, attention.to_encoder, unroll)
        keys, values = (tf.reshape(part, attention.shape) for part in flat)
        return x, Cache(keys, values, cache.memory)

    def final(self, hidden: tf.Tensor) -> tf.Tensor:
        """The last hidden state, as the model hands it to a head."""
        return normalize(hidden, self._stack.final_norm)

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        assert self._head
        rows = tf.shape(hidden)[0]
        hidden = pad_rows_to_multiple(scaled(self.final(hidden), self.spec.logit_scale), rows)
        logits = linear(hidden, self._head)[:rows]
        if self._head.kernel.dtype == tf.bfloat16:
            logits = _refined(logits, hidden[:rows], self._head)
        return softcap(logits, self.spec.logit_softcap)


def _refined(logits: tf.Tensor, hidden: tf.Tensor, head: Linear) -> tf.Tensor:
    """Works the highest logits out again in float32. In bfloat16, those near 100 step by 0.5."""
    best = tf.math.top_k(logits, min(_REFINED_LOGITS, head.kernel.shape[0]), sorted=False).indices
    found = tf.linalg.matvec(tf.cast(tf.gather(head.kernel, best), tf.float32), hidden)
    found += 0 if head.bias is None else tf.gather(head.bias, best)
    row = tf.broadcast_to(tf.range(tf.shape(best)[0])[:, None], tf.shape(best))
    return tf.tensor_scatter_nd_update(logits, tf.stack([row, best], 2), found)


class _CachedAttention:
    """Holds all that the layers share in one pass, since each op in a layer costs every step."""

    def __init__(
        self,
        stack: Stack,
        positions: tf.Tensor,
        lengths: tf.Tensor,
        cache: Cache,
        visible: tf.Tensor | None,
    ) -> None:
        self._spec = spec = stack.spec
        self._memory, self.shape = cache.memory, tf.shape(cache.keys)
        rows, tokens = tf.shape(positions)[0], tf.size(positions)
        self._rows, self._padding = rows, row_padding(tokens)
        self._own_tokens = slicer(0, tokens)
        shared, size, capacity = spec.key_value_heads, spec.head_dim, self.shape[3]
        self._visible = visible
        if visible is not None:
            self._visible = tf.where(visible + _SPARE_COLUMNS < capacity, visible, capacity)
        ahead = tf.range(capacity if visible is None else self._visible) - positions[:, :, None]
        self._bias = attention_bias(stack, ahead, group=spec.heads // shared)
        self._transform = QueryKeyTransform(
            spec,
            tf.reshape(positions, [-1, 1, 1]),
            lambda: tf.reshape(lengths[:, None] + tf.zeros_like(positions), [-1, 1, 1]),
        )
        # Where each row, token and head goes among the first layer's vectors.
        lanes = tf.range(rows)[:, None, None] * shared + tf.range(shared)
        self._slots = tf.reshape(lanes * capacity + positions[:, :, None], [-1])
        self._layer_slots, self._own_slots = (
            self.shape[1] * shared * capacity,
            rows * shared * capacity,
        )
        self._by_heads = {n: tf.stack([rows, n, -1, size]) for n in (shared, spec.heads)}
        self._by_tokens = tf.stack([rows, -1, spec.heads, size])

    def __call__(
        self, qkv: tf.Tensor, block: Block, layer: tf.Tensor, cache: tuple[tf.Tensor, ...]
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        """`cache` has the keys and the values as `[vectors, head_dim]`."""
        heads, shared, size = self._spec.heads, self._spec.key_value_heads, self._spec.head_dim
        qkv = tf.reshape(self._own_tokens(qkv), [-1, heads + 2 * shared, size])
        both, value = tf.split(qkv, [heads + shared, shared], axis=1)
        query, key = self._transform.fused(both, block, layer)

        first = layer * self._layer_slots
        slots, own = self._slots + first, slicer(first, first + self._own_slots)
        # In place: a scatter op would copy the whole cache whenever a loop still holds it.
        cache = tuple(
            tf.raw_ops.InplaceUpdate(x=old, i=slots, v=tf.reshape(new, [-1, size]))
            for old, new in zip(cache, (key, value), strict=True)
        )
        keys, values = (tf.reshape(own(part), self._by_heads[shared]) for part in cache)
        if self._visible is not None:
            keys, values = (x[:, :, : self._visible] for x in (keys, values))
        return self._attend(query, keys, values, self._bias(layer), shared), cache

    def to_encoder(self, query: tf.Tensor, layer: tf.Tensor) -> tf.Tensor:
        keys, values, mask = self._memory[0][layer], self._memory[1][layer], self._memory[2][0]
        query = scaled(self._own_tokens(query), self._spec.query_scale)
        keys, values, mask = map(slicer(0, self._rows), (keys, values, mask))
        return self._attend(query, keys, values, mask, self._spec.heads)

    def _attend(
        self, query: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, bias: tf.Tensor, shared: int
    ) -> tf.Tensor:
        """In GQA, the heads that share a key are rows of one product."""
        heads, is_step = self._spec.heads, self._visible is None
        if not is_step:
            query = transposed(tf.reshape(query, self._by_tokens), [0, 2, 1, 3])
        query = tf.reshape(query, self._by_heads[shared])
        if is_step:
            mixed = mix_one_token(self._spec, query, keys, bias, values)
        else:
            mixed = mix(self._spec, tf.matmul(query, keys, transpose_b=True), bias, values)
            mixed = transposed(tf.reshape(mixed, self._by_heads[heads]), [0, 2, 1, 3])
        return tf.pad(tf.reshape(mixed, [-1, heads * self._spec.head_dim]), self._padding)
