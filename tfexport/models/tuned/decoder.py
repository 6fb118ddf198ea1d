"""Runs a stack of layers over a KV cache, any number of tokens at a time."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.tuned.attention import (
    QueryKeyTransform,
    attention_bias,
    decode_attention,
    dot_product_attention,
)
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

# With bfloat16 weights, this many of a row's highest logits are worked out again in float32.
_REFINED_LOGITS = 64
# Reading this many masked columns of the cache costs less than copying all the others.
_SPARE_COLUMNS = 64
# An iteration of the loop over layers adds more ops than a layer has, which shows in a step of one
# token. So there, one iteration runs up to this many layers.
_DECODE_UNROLL = 6


class Cache(NamedTuple):
    """Holds the keys and values that a decoder attends to. The rows are on the second axis."""

    # Each is `[layers, rows, kv_heads, capacity, head_dim]`.
    keys: tf.Tensor
    values: tf.Tensor
    # What `Decoder.memory` gives for cross-attention, or `()` if the model has no encoder.
    memory: tuple[tf.Tensor, ...]


def cache_bytes_per_token(spec: Spec) -> int:
    """Returns the size of one token's keys and values, in all layers."""
    return 2 * len(spec.layers) * spec.key_value_heads * spec.head_dim * tf.float32.size


def memory_mask(lengths: tf.Tensor) -> tf.Tensor:
    """Returns the bias `[1, rows, 1, 1, longest]` that hides padding past `lengths` `[rows]`."""
    return tf.where(tf.sequence_mask(lengths), 0.0, MASKED)[None, :, None, None]


class Decoder:
    """Runs a model's decoder and its language-model head.

    Make one inside each traced function: it reads the variables once, outside any loop.
    """

    def __init__(self, model: Model) -> None:
        assert model.decoder
        self._stack, self._head = read((model.decoder, model.lm_head))
        self.spec = self._stack.spec
        self.width = model.decoder.width

    def empty_cache(
        self, rows: tf.Tensor, capacity: tf.Tensor, memory: tuple[tf.Tensor, ...]
    ) -> Cache:
        """Returns a cache of zeros for a number of `rows`, with room for `capacity` tokens each."""
        spec = self.spec
        shape = [len(spec.layers), rows, spec.key_value_heads, capacity, spec.head_dim]
        # Not `tf.zeros`: the optimizer would merge the two, and both are written in place.
        keys = tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)
        values = tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)
        return Cache(keys, values, memory)

    def memory(self, states: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns the keys, the values and the `memory_mask` for cross-attention.

        `states` `[tokens, width]` are the encoder's, and `splits` `[rows + 1]` divides them into
        rows. The keys and the values are each `[layers, rows, heads, longest, head_dim]`.
        """
        spec = self.spec
        assert self._stack.blocks.cross
        kernel, bias = self._stack.blocks.cross.key_value
        every_layer = Linear(
            tf.reshape(kernel, [-1, kernel.shape[2]]),
            None if bias is None else tf.reshape(bias, [-1]),
        )
        shape = [-1, len(spec.layers), 2, spec.heads, spec.head_dim]
        projected = tf.reshape(linear(states, every_layer), shape)

        lengths = lengths_of(splits)
        inside = tf.sequence_mask(lengths)
        token_index = tf.where(inside, splits[:-1, None] + tf.range(tf.shape(inside)[1]), 0)
        # This is `[rows, longest, layers, 2, heads, head_dim]`.
        padded = tf.gather(projected, token_index)
        keys, values = tf.unstack(tf.transpose(padded, [3, 2, 0, 4, 1, 5]))
        return keys, values, memory_mask(lengths)

    def forward(
        self,
        ids: tf.Tensor,
        positions: tf.Tensor,
        lengths: tf.Tensor,
        cache: Cache,
        num_keys: tf.Tensor | None = None,
        shares_memory: bool = False,
    ) -> tuple[tf.Tensor, Cache]:
        """Returns the hidden states `[rows * tokens, width]` before `final`, and the cache.

        `ids` and `positions` are `[rows, tokens]`, and the rows are the cache's first ones.
        `lengths` `[rows]` are those of the whole sequences, by which LongRoPE chooses. Several
        tokens a row need `num_keys`: how many of the cache's first columns they attend to. With
        `shares_memory`, each row has one token, and is one of several beams of a row of the memory.
        """
        attention = _CachedAttention(self._stack, positions, lengths, cache, num_keys)
        hidden = embed(self._stack, tf.reshape(ids, [-1]), tf.reshape(positions, [-1]))
        flat_cache = tuple(
            tf.reshape(part, [-1, self.spec.head_dim]) for part in (cache.keys, cache.values)
        )
        unroll = _DECODE_UNROLL if num_keys is None else 1
        cross_attend = attention.cross_attend_beams if shares_memory else attention.cross_attend
        hidden, flat_cache = run_layers(
            self._stack, hidden, attention, flat_cache, cross_attend, unroll
        )
        keys, values = (tf.reshape(part, attention.cache_shape) for part in flat_cache)
        return hidden, Cache(keys, values, cache.memory)

    def final(self, hidden: tf.Tensor) -> tf.Tensor:
        """Applies the final norm to `hidden` `[tokens, width]`, as the model does before a head."""
        return normalize(hidden, self._stack.final_norm)

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the logits `[tokens, vocab_size]`, from `forward`'s states `[tokens, width]`."""
        assert self._head
        tokens = tf.shape(hidden)[0]
        hidden = pad_rows_to_multiple(scaled(self.final(hidden), self.spec.logit_scale), tokens)
        logits = linear(hidden, self._head)[:tokens]
        if self._head.kernel.dtype == tf.bfloat16:
            logits = _refined(logits, hidden[:tokens], self._head)
        return softcap(logits, self.spec.logit_softcap)


def _refined(logits: tf.Tensor, hidden: tf.Tensor, head: Linear) -> tf.Tensor:
    """Works the highest `logits` `[tokens, vocab_size]` out again in float32.

    In bfloat16, those near 100 step by 0.5. `hidden` `[tokens, width]` is the head's input.
    """
    top = tf.math.top_k(logits, min(_REFINED_LOGITS, head.kernel.shape[0]), sorted=False).indices
    exact = tf.linalg.matvec(tf.cast(tf.gather(head.kernel, top), tf.float32), hidden)
    if head.bias is not None:
        exact += tf.gather(head.bias, top)
    row = tf.broadcast_to(tf.range(tf.shape(top)[0])[:, None], tf.shape(top))
    return tf.tensor_scatter_nd_update(logits, tf.stack([row, top], 2), exact)


class _CachedAttention:
    """Attends over the KV cache in one pass. Its arguments are as for `Decoder.forward`.

    It works out beforehand all that the layers share, since each op in a layer costs every step.
    """

    def __init__(
        self,
        stack: Stack,
        positions: tf.Tensor,
        lengths: tf.Tensor,
        cache: Cache,
        num_keys: tf.Tensor | None,
    ) -> None:
        spec = self._spec = stack.spec
        kv_heads = spec.key_value_heads
        self._memory = cache.memory
        self.cache_shape = tf.shape(cache.keys)
        capacity = self.cache_shape[3]
        rows = self._rows = tf.shape(positions)[0]
        tokens = tf.size(positions)
        # The dense layers work on padded tokens, and attention does not.
        self._padding = row_padding(tokens)
        self._unpadded = slicer(0, tokens)

        if num_keys is None:
            key_positions = tf.range(capacity)
        else:
            num_keys = tf.where(num_keys + _SPARE_COLUMNS < capacity, num_keys, capacity)
            key_positions = tf.range(num_keys)
        self._num_keys = num_keys
        relative_position = key_positions - positions[:, :, None]
        self._bias = attention_bias(stack, relative_position, group_size=spec.heads // kv_heads)
        self._transform = QueryKeyTransform(
            spec,
            tf.reshape(positions, [-1, 1, 1]),
            lambda: tf.reshape(lengths[:, None] + tf.zeros_like(positions), [-1, 1, 1]),
        )

        # The flat cache is `[vectors, head_dim]`. This is where each row, token and head goes among
        # the first layer's vectors.
        head_index = tf.range(rows)[:, None, None] * kv_heads + tf.range(kv_heads)
        self._write_indices = tf.reshape(head_index * capacity + positions[:, :, None], [-1])
        # How many vectors a layer has, and how many of those belong to the rows of this pass.
        self._layer_vectors = self.cache_shape[1] * kv_heads * capacity
        self._pass_vectors = rows * kv_heads * capacity
        # These are shapes to reshape to, the first for each number of heads.
        self._heads_first = {
            heads: tf.stack([rows, heads, -1, spec.head_dim]) for heads in (kv_heads, spec.heads)
        }
        self._tokens_first = tf.stack([rows, -1, spec.heads, spec.head_dim])

    def __call__(
        self, qkv: tf.Tensor, block: Block, layer: tf.Tensor, cache: tuple[tf.Tensor, ...]
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        """Caches the new keys and values, and attends. The shapes are as in `run_layers`.

        `cache` has the keys and the values of all layers, each as `[vectors, head_dim]`.
        """
        spec = self._spec
        heads, kv_heads, head_dim = spec.heads, spec.key_value_heads, spec.head_dim
        qkv = tf.reshape(self._unpadded(qkv), [-1, heads + 2 * kv_heads, head_dim])
        query_key, value = tf.split(qkv, [heads + kv_heads, kv_heads], axis=1)
        query, key = self._transform.fused(query_key, block, layer)

        layer_start = layer * self._layer_vectors
        indices = self._write_indices + layer_start
        # In place: a scatter op would copy the whole cache whenever a loop still holds it.
        cache = tuple(
            tf.raw_ops.InplaceUpdate(x=old, i=indices, v=tf.reshape(new, [-1, head_dim]))
            for old, new in zip(cache, (key, value), strict=True)
        )

        of_layer = slicer(layer_start, layer_start + self._pass_vectors)
        keys, values = (tf.reshape(of_layer(part), self._heads_first[kv_heads]) for part in cache)
        if self._num_keys is not None:
            keys = keys[:, :, : self._num_keys]
            values = values[:, :, : self._num_keys]
        return self._attend(query, keys, values, self._bias(layer), kv_heads), cache

    def cross_attend(self, query: tf.Tensor, layer: tf.Tensor) -> tf.Tensor:
        """Attends to the encoder. `query` and the result are `[padded, heads * head_dim]`."""
        all_keys, all_values, mask = self._memory
        query = scaled(self._unpadded(query), self._spec.query_scale)
        of_pass = slicer(0, self._rows)
        keys = of_pass(all_keys[layer])
        values = of_pass(all_values[layer])
        return self._attend(query, keys, values, of_pass(mask[0]), self._spec.heads)

    def cross_attend_beams(self, query: tf.Tensor, layer: tf.Tensor) -> tf.Tensor:
        """Does as `cross_attend` for beams, which are queries of one product with their memory."""
        spec = self._spec
        all_keys, all_values, mask = self._memory
        query = scaled(self._unpadded(query), spec.query_scale)
        query = tf.reshape(query, [tf.shape(mask)[1], -1, spec.heads, spec.head_dim])
        query = transposed(query, [0, 2, 1, 3])
        output = decode_attention(spec, query, all_keys[layer], all_values[layer], mask[0])
        output = tf.reshape(transposed(output, [0, 2, 1, 3]), [-1, spec.heads * spec.head_dim])
        return tf.pad(output, self._padding)

    def _attend(
        self, query: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, bias: tf.Tensor, kv_heads: int
    ) -> tf.Tensor:
        """Returns attention's output `[padded, heads * head_dim]`.

        `query` has `heads * head_dim` values a token. `keys` and `values` are
        `[rows, kv_heads, keys, head_dim]`. In GQA, the heads that share a key are rows of one
        product.
        """
        spec = self._spec
        if self._num_keys is None:
            # With one token a row, there is nothing to transpose.
            query = tf.reshape(query, self._heads_first[kv_heads])
            output = decode_attention(spec, query, keys, values, bias)
        else:
            query = transposed(tf.reshape(query, self._tokens_first), [0, 2, 1, 3])
            query = tf.reshape(query, self._heads_first[kv_heads])
            output = dot_product_attention(spec, query, keys, values, bias)
            output = transposed(tf.reshape(output, self._heads_first[spec.heads]), [0, 2, 1, 3])
        return tf.pad(tf.reshape(output, [-1, spec.heads * spec.head_dim]), self._padding)
