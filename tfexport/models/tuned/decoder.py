"""Runs a stack of layers over a KV cache, any number of tokens at a time."""

import tensorflow as tf

from tfexport.models.tuned.cache import Cache, CacheLayout
from tfexport.models.tuned.cached_attention import (
    CrossAttention,
    DecodeAttention,
    PrefillAttention,
)
from tfexport.models.tuned.layers import (
    MASKED,
    linear,
    normalize,
    pad_rows_to_multiple,
    scaled,
    softcap,
)
from tfexport.models.tuned.transformer import embed, run_layers
from tfexport.models.tuned.weights import Linear, Model, read
from tfexport.ops.ragged import lengths_of

# With bfloat16 weights, this many of a row's highest logits are worked out again in float32.
_REFINED_LOGITS = 64
# An iteration of the loop over layers adds more ops than a layer has, which shows in a step of one
# token. So there, one iteration runs up to this many layers.
_DECODE_UNROLL = 6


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
        self.layout = CacheLayout(self.spec)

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
        is_prefill: bool = False,
        shares_memory: bool = False,
    ) -> tuple[tf.Tensor, Cache]:
        """Returns the hidden states `[rows * tokens, width]` before `final`, and the cache.

        `ids` and `positions` are `[rows, tokens]`, and the rows are the cache's first slots.
        `lengths` `[rows]` are those of the whole sequences, by which LongRoPE chooses. `is_prefill`
        is faster for more than a few tokens a row, and gives the same. With `shares_memory`, each
        row is one of several beams of a row of the memory.
        """
        attention_class = PrefillAttention if is_prefill else DecodeAttention
        attend = attention_class(self._stack, positions, lengths, cache)
        cross_attend = None
        if cache.memory:
            rows = tf.shape(cache.memory[0])[1] if shares_memory else tf.shape(ids)[0]
            cross_attend = CrossAttention(self.spec, cache.memory, rows, tf.size(ids), is_prefill)
        hidden = embed(self._stack, tf.reshape(ids, [-1]), tf.reshape(positions, [-1]))
        flat_cache = tuple(
            tf.reshape(part, [-1, self.spec.head_dim]) for part in (cache.keys, cache.values)
        )
        unroll = 1 if is_prefill else _DECODE_UNROLL
        hidden, flat_cache = run_layers(
            self._stack, hidden, attend, flat_cache, cross_attend, unroll
        )
        keys, values = (tf.reshape(part, tf.shape(cache.keys)) for part in flat_cache)
        return hidden, cache._replace(keys=keys, values=values)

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
