"""Runs a stack of layers over whole rows, with no KV cache.

The rows lie end to end, so the dense layers, which are nearly all the work, see no padding. Only
attention pads, to the longest row.
"""

from collections.abc import Callable

import tensorflow as tf

from tfexport.models.tuned.attention import (
    QueryKeyTransform,
    attention_bias,
    by_layer,
    dot_product_attention,
    queries_at_once,
)
from tfexport.models.tuned.layers import loop, normalize, pad_rows_to_multiple
from tfexport.models.tuned.transformer import embed, run_layers
from tfexport.models.tuned.weights import Block, Stack, read
from tfexport.ops.ragged import lengths_of, row_of
from tfexport.tokenizer.framing import TokenRows

# Where no small table of positions bounds a row, scores are held for at most this many queries.
_QUERY_CHUNK = 1024


class Encoder:
    """Implements `RowEncoder` with a stack of layers.

    Make one inside each traced function: it reads the variables once, outside any loop.
    """

    # This bounds the rows of one pass times the longest of them. Attention's small products use one
    # core each, so two small passes side by side beat one large one.
    group_tokens = 384
    groups_at_once = 2
    min_fill = 0.0

    def __init__(self, stack: Stack) -> None:
        self._stack = read(stack)
        self.width = stack.width

    def __call__(self, rows: TokenRows, visible: tf.Tensor) -> tf.Tensor:
        """Returns the last hidden state `[tokens, width]`.

        Tokens attend only to those for which `visible` `[tokens]` holds.
        """
        stack = self._stack
        row = row_of(rows.splits)
        row_start = tf.gather(rows.splits, row)
        column = tf.range(tf.size(rows.ids)) - row_start
        position = column
        padding_id = stack.spec.uncounted_id
        if padding_id is not None:
            # This is Transformers' `create_position_ids_from_input_ids`.
            is_counted = tf.cast(tf.not_equal(rows.ids, padding_id), tf.int32)
            counted_before = tf.cumsum(is_counted, exclusive=True)
            counted_before -= tf.gather(counted_before, row_start)
            position = padding_id + (counted_before + 1) * is_counted
        attention = _PaddedAttention(stack, rows.splits, row, column, visible)
        hidden = embed(stack, rows.ids, position, rows.segments)
        hidden, _ = run_layers(stack, hidden, attention, ())
        return normalize(hidden, stack.final_norm)


class _PaddedAttention:
    """Attends within each row of one pass, and holds what all layers share.

    One gather both pads and transposes, and one undoes that.
    """

    def __init__(
        self, stack: Stack, splits: tf.Tensor, row: tf.Tensor, column: tf.Tensor, visible: tf.Tensor
    ) -> None:
        """Takes `splits` `[rows + 1]`, and each token's `row`, `column` and mask, `[tokens]`."""
        self._stack = stack
        spec = stack.spec
        heads, kv_heads = spec.heads, spec.key_value_heads
        lengths = lengths_of(splits)
        longest = tf.reduce_max(lengths)
        self._columns = tf.range(longest)
        inside = self._columns < lengths[:, None]
        token_index = tf.where(inside, splits[:-1, None] + self._columns, 0)

        # Each token has a vector for each query head, then each key head, then each value head.
        query_offset = tf.range(heads)
        key_offset = heads + query_offset // spec.group_size
        value_offset = key_offset + kv_heads
        token_start = token_index[:, None] * (heads + 2 * kv_heads)
        # Where the padded queries, keys and values come from, each `[rows, heads, longest]`.
        self._qkv_indices = [
            token_start + offset[:, None] for offset in (query_offset, key_offset, value_offset)
        ]
        # Where each token's outputs are among the padded ones, `[tokens, heads]`.
        output_indices = (row[:, None] * heads + query_offset) * longest + column[:, None]
        self._output_indices = pad_rows_to_multiple(output_indices, tf.size(row))

        self._visible = inside & tf.gather(visible, token_index)
        self._transform = QueryKeyTransform(
            spec, self._columns[:, None], lambda: lengths[:, None, None, None]
        )
        fits_one_chunk = stack.max_length is not None and stack.max_length <= _QUERY_CHUNK
        self._whole_bias = self._bias(self._columns) if fits_one_chunk else None

    def _bias(self, queries: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
        """Returns each layer's `attention_bias` for the columns `queries` `[queries]`."""
        relative_position = self._columns - queries[None, :, None]
        return by_layer(
            self._stack.spec.sliding_windows,
            lambda window: attention_bias(self._stack, relative_position, window, self._visible),
        )

    def __call__(
        self, qkv: tf.Tensor, block: Block, layer: tf.Tensor, state: tuple[()]
    ) -> tuple[tf.Tensor, tuple[()]]:
        """Attends, and passes the empty `state` on. The shapes are as in `run_layers`."""
        spec = self._stack.spec
        vectors = tf.reshape(qkv, [-1, spec.head_dim])
        query, key, value = (tf.gather(vectors, indices) for indices in self._qkv_indices)
        query, key = self._transform(query, key, block, layer)
        if self._whole_bias:
            output = dot_product_attention(spec, query, key, value, self._whole_bias(layer))
        else:
            output = self._attend_in_chunks(query, key, value, layer)
        output = tf.gather(tf.reshape(output, [-1, spec.head_dim]), self._output_indices)
        return tf.reshape(output, [-1, spec.heads * spec.head_dim]), state

    def _attend_in_chunks(
        self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, layer: tf.Tensor
    ) -> tf.Tensor:
        """Attends for some queries at a time. Vectors are `[rows, heads, longest, head_dim]`."""
        longest = tf.size(self._columns)

        def next_chunk(output: tf.Tensor) -> tuple[tf.Tensor]:
            start = tf.shape(output)[2]
            end = start + queries_at_once(_QUERY_CHUNK, longest)
            bias = self._bias(self._columns[start:end])(layer)
            queries = query[:, :, start:end]
            chunk = dot_product_attention(self._stack.spec, queries, key, value, bias)
            return (tf.concat([output, chunk], 2),)

        (output,) = loop(lambda output: tf.shape(output)[2] < longest, next_chunk, query[:, :, :0])
        return output
