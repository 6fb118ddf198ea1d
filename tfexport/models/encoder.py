"""An encoder's forward pass, in stock ops.

The rows lie end to end, so the dense layers, which are nearly all the work, see no padding. Only
attention pads, to the longest row.
"""

import tensorflow as tf

from tfexport.models.encoder_weights import EncoderConfig, EncoderWeights
from tfexport.models.framing import Rows
from tfexport.models.layers import ACTIVATIONS, HIDDEN, fill_lanes, linear, loop, normalize
from tfexport.models.weights import Blocks, read
from tfexport.tokenizer.flat import lengths_of, row_of


class Encoder:
    """Make one inside each traced function: it reads the variables once, outside any loop."""

    # Rows times the longest of them, in one pass. Attention's small products use one core each,
    # so two small passes side by side beat one large one.
    group_tokens, groups_at_once = 384, 2

    def __init__(self, config: EncoderConfig, weights: EncoderWeights) -> None:
        self._config, self._weights = config, read(weights)
        self._layers = weights.blocks.qkv.kernel.shape[0]
        self.width = weights.tokens.shape[1]

    def __call__(self, rows: Rows, visible: tf.Tensor) -> tf.Tensor:
        """The last hidden state `[tokens, width]`. Tokens attend only to `visible` ones."""
        config, weights, tokens = self._config, self._weights, tf.size(rows.ids)
        row = row_of(rows.splits)
        column = tf.range(tokens) - tf.gather(rows.splits, row)
        attend = _Attention(config, self.width, rows.splits, row, column, visible)

        def layer(index: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            block = weights.blocks.layer(index)
            if config.causal:
                x += linear(
                    attend(linear(normalize(x, block.attention_norm), block.qkv)), block.output
                )
                return index + 1, x + self._mlp(normalize(x, block.mlp_norm), block)
            x += linear(attend(linear(x, block.qkv)), block.output)
            x = normalize(x, block.attention_norm)
            return index + 1, normalize(x + self._mlp(x, block), block.mlp_norm)

        x = fill_lanes(self._embed(rows, row, column), tokens)
        x = x if config.causal else normalize(x, weights.norm)
        x = loop(lambda index, _: index < self._layers, layer, 0, x)[1][:tokens]
        return normalize(x, weights.norm) if config.causal else x

    def _mlp(self, x: tf.Tensor, block: Blocks) -> tf.Tensor:
        # The wide middle stays transposed, as the first matmul gives it.
        wide = tf.matmul(block.up.kernel, x, transpose_b=True) + tf.expand_dims(block.up.bias, 1)
        wide = ACTIVATIONS[self._config.activation](wide)
        return tf.transpose(tf.matmul(block.down.kernel, wide)) + block.down.bias

    def _embed(self, rows: Rows, row: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        weights, position = self._weights, column
        if (uncounted := self._config.uncounted_id) is not None:
            counted = tf.cast(tf.not_equal(rows.ids, uncounted), tf.int32)
            before = tf.cumsum(counted, exclusive=True)
            before -= tf.gather(before, tf.gather(rows.splits, row))
            position = uncounted + (before + 1) * counted
        x = tf.gather(weights.tokens, rows.ids)
        if weights.segments is not None:
            last = weights.segments.shape[0] - 1
            x += tf.gather(weights.segments, tf.minimum(rows.segments, last))
        return x + tf.gather(weights.positions, position)


class _Attention:
    """Holds what all layers share. One gather both pads and transposes, and one undoes that."""

    def __init__(
        self,
        config: EncoderConfig,
        width: int,
        splits: tf.Tensor,
        row: tf.Tensor,
        column: tf.Tensor,
        visible: tf.Tensor,
    ) -> None:
        heads, lengths = config.heads, lengths_of(splits)
        self._width, self._size = width, width // heads
        longest = tf.reduce_max(lengths)
        columns, head = tf.range(longest), tf.range(heads)
        inside = columns < lengths[:, None]
        token = tf.where(inside, splits[:-1, None] + columns, 0)
        query = token[:, None] * 3 * heads + head[:, None]
        self._spread = [query + part * heads for part in range(3)]
        back = (row[:, None] * heads + head) * longest + column[:, None]
        self._back = fill_lanes(back, tf.size(row))

        seen = (inside & tf.gather(visible, token))[:, None, None]
        if config.causal:
            seen &= columns[:, None] >= columns
        self._mask = tf.where(seen, 0.0, HIDDEN)

    def __call__(self, qkv: tf.Tensor) -> tf.Tensor:
        vectors = tf.reshape(qkv, [-1, self._size])
        query, key, value = (tf.gather(vectors, at) for at in self._spread)
        scores = tf.matmul(query * self._size**-0.5, key, transpose_b=True)
        mixed = tf.matmul(tf.nn.softmax(scores + self._mask), value)
        mixed = tf.gather(tf.reshape(mixed, [-1, self._size]), self._back)
        return tf.reshape(mixed, [-1, self._width])
