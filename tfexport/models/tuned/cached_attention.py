"""Attends over the KV cache, and to an encoder's states, in one forward pass of a decoder.

Each class works out beforehand all that the layers share, since each op in a layer costs every
step. The shapes of `__call__` are as in `run_layers`.
"""

from abc import ABC, abstractmethod

import tensorflow as tf

from tfexport.models.tuned.attention import (
    QueryKeyTransform,
    attention_bias,
    by_layer,
    dot_product_attention,
    vector_attention,
    vector_matmul,
)
from tfexport.models.tuned.cache import Cache, CacheLayout
from tfexport.models.tuned.layers import pad_rows_to_multiple, scaled, slicer, softcap
from tfexport.models.tuned.spec import Spec
from tfexport.models.tuned.weights import Block, Stack

# The keys and the values of all layers, each as `[vectors, head_dim]`.
FlatCache = tuple[tf.Tensor, ...]


class _HeadOrder:
    """Moves the heads of a pass's tokens into the order that attention needs, and back.

    In GQA, the heads that share a key are rows of one product. One gather does each move.
    """

    def __init__(self, spec: Spec, kv_heads: int, rows: tf.Tensor, tokens: tf.Tensor) -> None:
        """Takes the number of `rows`, and of the `tokens` in all of them."""
        self._spec = spec
        vectors = tf.range(tokens * spec.heads)
        by_token = tf.reshape(vectors, [rows, -1, spec.heads])
        # Where each query is among the tokens' heads, `[rows, kv_heads, group_size * columns]`.
        self.query_indices = tf.reshape(tf.transpose(by_token, [0, 2, 1]), [rows, kv_heads, -1])
        by_head = tf.reshape(vectors, [rows, spec.heads, -1])
        outputs = tf.reshape(tf.transpose(by_head, [0, 2, 1]), [-1, spec.heads])
        self._output_indices = pad_rows_to_multiple(outputs, tokens)

    def vectors(self, heads: tf.Tensor) -> tf.Tensor:
        """Returns `heads`, of any shape, as `[vectors, head_dim]`."""
        return tf.reshape(heads, [-1, self._spec.head_dim])

    def by_token(self, output: tf.Tensor) -> tf.Tensor:
        """Turns `[rows, kv_heads, queries, head_dim]` into `[padded, heads * head_dim]`."""
        output = tf.gather(self.vectors(output), self._output_indices)
        return tf.reshape(output, [-1, self._spec.heads * self._spec.head_dim])


class CachedAttention(ABC):
    """Writes a pass's keys and values into the cache, and attends."""

    def __init__(
        self, stack: Stack, positions: tf.Tensor, lengths: tf.Tensor, cache: Cache
    ) -> None:
        """Takes the arguments of `Decoder.forward`."""
        spec = self._spec = stack.spec
        self._layout = CacheLayout(spec)
        self._rows = tf.shape(positions)[0]
        self._block_size = cache.block_size
        tokens = tf.size(positions)
        # The dense layers work on padded tokens, and attention does not.
        self._unpadded = slicer(0, tokens)
        self._heads = _HeadOrder(spec, spec.key_value_heads, self._rows, tokens)
        self._transform = QueryKeyTransform(
            spec,
            tf.reshape(positions, [-1, 1, 1]),
            lambda: tf.reshape(lengths[:, None] + tf.zeros_like(positions), [-1, 1, 1]),
        )
        self._block_vectors = spec.key_value_heads * self._block_size
        self._head_offsets = tf.range(spec.key_value_heads) * self._block_size
        # The index of each row's token 0 among the cache's vectors, `[layers, rows, 1, 1]`.
        origins = self._layout.origins(cache.runs)[:, : self._rows, None, None]
        self._origins = origins * self._block_vectors
        written = self._origins + self._offsets(positions)[:, :, None] + self._head_offsets
        self._write_indices = tf.reshape(written, [len(spec.layers), -1])

    def _offsets(self, positions: tf.Tensor) -> tf.Tensor:
        """Returns how far the first head at each of `positions` is from its row's token 0."""
        return positions // self._block_size * self._block_vectors + positions % self._block_size

    def __call__(
        self, qkv: tf.Tensor, block: Block, layer: tf.Tensor, cache: FlatCache
    ) -> tuple[tf.Tensor, FlatCache]:
        spec = self._spec
        heads, kv_heads = spec.heads, spec.key_value_heads
        qkv = tf.reshape(self._unpadded(qkv), [-1, heads + 2 * kv_heads, spec.head_dim])
        query_key, value = tf.split(qkv, [heads + kv_heads, kv_heads], axis=1)
        query, key = self._transform.fused(query_key, block, layer)
        indices = tf.gather(self._write_indices, layer)
        # In place: a scatter op would copy the whole cache whenever a loop still holds it.
        cache = tuple(
            tf.raw_ops.InplaceUpdate(x=old, i=indices, v=self._heads.vectors(new))
            for old, new in zip(cache, (key, value), strict=True)
        )
        return self._heads.by_token(self._attend(self._heads.vectors(query), cache, layer)), cache

    @abstractmethod
    def _attend(self, query: tf.Tensor, cache: FlatCache, layer: tf.Tensor) -> tf.Tensor:
        """Returns `[rows, kv_heads, queries, head_dim]`, for `query` `[vectors, head_dim]`."""


class PrefillAttention(CachedAttention):
    """Attends for many tokens a row. It copies each row's keys together, for one large product."""

    def __init__(
        self, stack: Stack, positions: tf.Tensor, lengths: tf.Tensor, cache: Cache
    ) -> None:
        super().__init__(stack, positions, lengths, cache)
        spec = stack.spec
        last = positions[:, -1:]

        def offsets_and_bias(window: int | None) -> tuple[tf.Tensor, tf.Tensor]:
            first = tf.maximum(positions[:, :1] + 1 - window, 0) if window else tf.zeros_like(last)
            key_positions = first + tf.range(tf.reduce_max(last - first) + 1)
            offsets = self._offsets(tf.minimum(key_positions, last))
            relative_position = key_positions[:, None] - positions[:, :, None]
            bias = attention_bias(stack, relative_position, window, group_size=spec.group_size)
            return offsets[:, None] + self._head_offsets[:, None], bias

        self._offsets_and_bias = by_layer(spec.sliding_windows, offsets_and_bias)

    def _attend(self, query: tf.Tensor, cache: FlatCache, layer: tf.Tensor) -> tf.Tensor:
        offsets, bias = self._offsets_and_bias(layer)
        indices = tf.gather(self._origins, layer) + offsets
        keys, values = (tf.gather(part, indices) for part in cache)
        query = tf.gather(query, self._heads.query_indices)
        return dot_product_attention(self._spec, query, keys, values, bias)


class DecodeAttention(CachedAttention):
    """Attends for a few tokens a row, to each block where it lies, as flash decoding does.

    Its time follows the sum of the rows' lengths, and not the longest of them.
    """

    def __init__(
        self, stack: Stack, positions: tf.Tensor, lengths: tf.Tensor, cache: Cache
    ) -> None:
        super().__init__(stack, positions, lengths, cache)
        spec = stack.spec
        bounds = self._layout.bounds(cache.runs, self._rows)
        # Where the pass's vectors start and end in each layer, both `[layers, 1]`.
        self._bounds = [x[:, None] * self._block_vectors for x in bounds]
        self._blocks_shape = tf.stack(
            [-1, spec.key_value_heads, 1, cache.block_size, spec.head_dim]
        )

        def blocks(window: int | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            """Returns each block's row `[blocks]`, and the indices and the bias of its queries."""
            row, number = self._layout.blocks_of(cache.runs, window, self._rows)
            key_positions = number[:, None, None] * cache.block_size + tf.range(cache.block_size)
            relative_position = key_positions - tf.gather(positions, row)[:, :, None]
            bias = attention_bias(stack, relative_position, window, group_size=spec.group_size)
            query_indices = tf.gather(self._heads.query_indices, row)
            return row, tf.expand_dims(query_indices, 3), tf.expand_dims(bias, 3)

        self._blocks = by_layer(spec.sliding_windows, blocks)

    def _attend(self, query: tf.Tensor, cache: FlatCache, layer: tf.Tensor) -> tf.Tensor:
        row, query_indices, bias = self._blocks(layer)
        begin, end = (tf.gather(bound, layer) for bound in self._bounds)
        keys, values = (
            tf.reshape(tf.strided_slice(part, begin, end, [1]), self._blocks_shape)
            for part in cache
        )
        # These are `[blocks, kv_heads, queries, 1, block_size]`.
        scores = vector_matmul(tf.gather(query, query_indices), keys, transpose=True)
        scores = softcap(scores, self._spec.attention_softcap) + bias
        # The softmax runs over all the blocks of a row.
        highest = tf.math.segment_max(tf.reduce_max(scores, 4, keepdims=True), row)
        weights = tf.exp(scores - tf.gather(highest, row))
        total = tf.math.segment_sum(tf.reduce_sum(weights, 4, keepdims=True), row)
        return tf.math.segment_sum(vector_matmul(weights, values), row) / total


class CrossAttention:
    """Attends to the first `rows` of the encoder's `memory`, which share the `tokens` equally."""

    def __init__(
        self,
        spec: Spec,
        memory: tuple[tf.Tensor, ...],
        rows: tf.Tensor,
        tokens: tf.Tensor,
        is_prefill: bool,
    ) -> None:
        self._spec = spec
        self._keys, self._values, mask = memory
        self._of_pass = slicer(0, rows)
        self._mask = self._of_pass(mask[0])
        self._heads = _HeadOrder(spec, spec.heads, rows, tokens)
        self._attention = dot_product_attention if is_prefill else vector_attention

    def __call__(self, query: tf.Tensor, layer: tf.Tensor) -> tf.Tensor:
        of_layer = slicer(layer)
        keys, values = (self._of_pass(of_layer(part)) for part in (self._keys, self._values))
        query = tf.gather(self._heads.vectors(query), self._heads.query_indices)
        query = scaled(query, self._spec.query_scale)
        return self._heads.by_token(self._attention(self._spec, query, keys, values, self._mask))
