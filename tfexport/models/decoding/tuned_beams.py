"""Runs the tuned decoder for beam search."""

import tensorflow as tf

from tfexport.models.decoding.tuned_stepper import cache_budgets
from tfexport.models.hidden_states import hidden_states, row_encoder
from tfexport.models.tuned.attention import queries_at_once
from tfexport.models.tuned.decoder import Cache, Decoder
from tfexport.models.tuned.weights import Model
from tfexport.tokenizer.framing import TokenRows

_PREFILL_CHUNK = 512
# The rank of the keys and the values, and of each part of the encoder's memory.
_RANK = 5


class TunedBeams:
    """Implements `BeamModel`. Its cache has keys and values by beam, and the memory by row."""

    pads_sources = True
    shares_sources = True

    def __init__(self, model: Model) -> None:
        self._model = model
        self.max_batch_tokens, self.max_request_tokens = cache_budgets(model)

    def empty_cache(self) -> Cache:
        empty = tf.zeros([0] * _RANK)
        return Cache(empty, empty, (empty, empty, empty) if self._model.is_seq2seq else ())

    def start(self, sources: TokenRows, capacity: tf.Tensor) -> Cache:
        decoder = Decoder(self._model)
        memory: tuple[tf.Tensor, ...] = ()
        if self._model.is_seq2seq:
            states = hidden_states(row_encoder(self._model), sources, keep_tokens=True).tokens
            memory = decoder.memory(states, sources.splits)
        return decoder.empty_cache(tf.size(sources.splits) - 1, capacity, memory)

    def forward(
        self, cache: Cache, ids: tf.Tensor, num_cached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, Cache]:
        """Runs a chunk of `ids` `[beams, tokens]`. See `BeamModel`."""
        decoder = Decoder(self._model)
        beams, length = tf.unstack(tf.shape(ids))
        chunk_tokens = tf.maximum(queries_at_once(_PREFILL_CHUNK, length) // beams, 1)
        end = tf.minimum(num_cached + chunk_tokens, length)
        chunk = ids[:, num_cached:end]
        positions = tf.broadcast_to(tf.range(num_cached, end), tf.shape(chunk))
        arguments = chunk, positions, tf.fill([beams], length), cache

        def decode() -> tuple[tf.Tensor, Cache]:
            return decoder.forward(*arguments, shares_memory=True)

        if self._model.is_seq2seq:
            # Its decoder's prompt is one token.
            hidden, cache = decode()
        else:
            is_chunk = end - num_cached > 1
            hidden, cache = tf.cond(is_chunk, lambda: decoder.forward(*arguments, end), decode)
        last_tokens = (tf.range(beams) + 1) * (end - num_cached) - 1
        return decoder.logits(tf.gather(hidden, last_tokens)), end, cache

    def take(self, cache: Cache, rows: tf.Tensor, beams: tf.Tensor) -> Cache:
        keys, values = (tf.gather(part, beams, axis=1) for part in (cache.keys, cache.values))
        return Cache(keys, values, tuple(tf.gather(part, rows, axis=1) for part in cache.memory))

    def reorder(self, cache: Cache, beams: tf.Tensor, start: tf.Tensor, end: tf.Tensor) -> Cache:
        """Copies in place just the new tokens of the beams that move, and never a long prompt."""
        shape = tf.shape(cache.keys)
        layers, num_beams, heads, capacity, head_dim = tf.unstack(shape)
        moved = tf.cast(tf.where(tf.not_equal(beams, tf.range(num_beams)))[:, 0], tf.int32)

        def vectors_of(slots: tf.Tensor) -> tf.Tensor:
            slot_index = tf.range(layers)[:, None, None] * num_beams + slots[:, None]
            head_index = slot_index * heads + tf.range(heads)
            return tf.reshape(head_index[..., None] * capacity + tf.range(start, end), [-1])

        sources, targets = vectors_of(tf.gather(beams, moved)), vectors_of(moved)

        def reordered(part: tf.Tensor) -> tf.Tensor:
            flat = tf.reshape(part, [-1, head_dim])
            updated = tf.raw_ops.InplaceUpdate(x=flat, i=targets, v=tf.gather(flat, sources))
            return tf.reshape(updated, shape)

        return Cache(reordered(cache.keys), reordered(cache.values), cache.memory)
