"""A stack run over whole rows, with no KV cache.

The rows lie end to end, so the dense layers, which are nearly all the work, see no padding. Only
attention pads, to the longest row.
"""

from collections.abc import Callable

import tensorflow as tf

from tfexport.models.tuned.attention import QueryKeyTransform, attention_bias, mix, queries_at_once
from tfexport.models.tuned.layers import loop, normalize, pad_rows_to_multiple
from tfexport.models.tuned.transformer import embed, run_layers
from tfexport.models.tuned.weights import Block, Stack, read
from tfexport.ops.ragged import lengths_of, row_of
from tfexport.tokenizer.framing import TokenRows

# Where no small table of positions bounds a row, scores are held for at most this many queries.
_QUERY_CHUNK = 1024


class Encoder:
    """Make one inside each traced function: it reads the variables once, outside any loop."""

    # Rows times the longest of them, in one pass. Attention's small products use one core each,
    # so two small passes side by side beat one large one.
    group_tokens, groups_at_once = 384, 2

    def __init__(self, stack: Stack) -> None:
        self._stack, self.width = read(stack), stack.width

    def __call__(self, rows: TokenRows, visible: tf.Tensor) -> tf.Tensor:
        """The last hidden state `[tokens, width]`. Tokens attend only to `visible` ones."""
        stack, row = self._stack, row_of(rows.splits)
        position = column = tf.range(tf.size(rows.ids)) - tf.gather(rows.splits, row)
        if (uncounted := stack.spec.uncounted_id) is not None:
            counted = tf.cast(tf.not_equal(rows.ids, uncounted), tf.int32)
            before = tf.cumsum(counted, exclusive=True)
            before -= tf.gather(before, tf.gather(rows.splits, row))
            position = uncounted + (before + 1) * counted
        attend = _PaddedAttention(stack, rows.splits, row, column, visible)
        x, _ = run_layers(stack, embed(stack, rows.ids, position, rows.segments), attend, ())
        return normalize(x, stack.final_norm)


class _PaddedAttention:
    """Holds what all layers share. One gather both pads and transposes, and one undoes that."""

    def __init__(
        self, stack: Stack, splits: tf.Tensor, row: tf.Tensor, column: tf.Tensor, visible: tf.Tensor
    ) -> None:
        self._stack, spec, lengths = stack, stack.spec, lengths_of(splits)
        heads, shared, longest = spec.heads, spec.key_value_heads, tf.reduce_max(lengths)
        self._columns, head = tf.range(longest), tf.range(heads)
        inside = self._columns < lengths[:, None]
        token = tf.where(inside, splits[:-1, None] + self._columns, 0)
        key = heads + head // (heads // shared)
        first = token[:, None] * (heads + 2 * shared)
        self._spread = [first + part[:, None] for part in (head, key, key + shared)]
        back = (row[:, None] * heads + head) * longest + column[:, None]
        self._back = pad_rows_to_multiple(back, tf.size(row))

        self._visible = inside & tf.gather(visible, token)
        self._transform = QueryKeyTransform(
            spec, self._columns[:, None], lambda: lengths[:, None, None, None]
        )
        is_short = (stack.max_length or _QUERY_CHUNK + 1) <= _QUERY_CHUNK
        self._whole_bias = self._bias(self._columns) if is_short else None

    def _bias(self, queries: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
        return attention_bias(self._stack, self._columns - queries[None, :, None], self._visible)

    def __call__(
        self, qkv: tf.Tensor, block: Block, layer: tf.Tensor, state: tuple[()]
    ) -> tuple[tf.Tensor, tuple[()]]:
        spec = self._stack.spec
        vectors = tf.reshape(qkv, [-1, spec.head_dim])
        query, key, value = (tf.gather(vectors, at) for at in self._spread)
        query, key = self._transform(query, key, block, layer)

        def attend(query: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
            return mix(spec, tf.matmul(query, key, transpose_b=True), bias, value)

        size = tf.size(self._columns)

        def next_chunk(done: tf.Tensor) -> tuple[tf.Tensor]:
            part = slice(start := tf.shape(done)[2], start + queries_at_once(_QUERY_CHUNK, size))
            mixed = attend(query[:, :, part], self._bias(self._columns[part])(layer))
            return (tf.concat([done, mixed], 2),)

        if self._whole_bias:
            mixed = attend(query, self._whole_bias(layer))
        else:
            (mixed,) = loop(lambda done: tf.shape(done)[2] < size, next_chunk, query[:, :, :0])
        mixed = tf.gather(tf.reshape(mixed, [-1, spec.head_dim]), self._back)
        return tf.reshape(mixed, [-1, spec.heads * spec.head_dim]), state
