"""Runs the tuned decoder for beam search."""

from functools import partial

import tensorflow as tf

from tfexport.models.decoding.prefill import PREFILL_CHUNK
from tfexport.models.decoding.tuned_stepper import cache_budgets
from tfexport.models.hidden_states import hidden_states, row_encoder
from tfexport.models.tuned.attention import queries_at_once
from tfexport.models.tuned.cache import Cache, CacheLayout, Runs
from tfexport.models.tuned.decoder import Decoder
from tfexport.models.tuned.weights import Model
from tfexport.ops.batching.columns import take_rows
from tfexport.ops.ragged import positions
from tfexport.tokenizer.framing import TokenRows

# The rank of each part of the encoder's memory.
_MEMORY_RANK = 5


class TunedBeams:
    """Implements `BeamModel`. Its cache has keys and values by beam, and the memory by row."""

    pads_sources = True
    shares_sources = True

    def __init__(self, model: Model) -> None:
        assert model.decoder
        self._model = model
        self._layout = CacheLayout(model.decoder.spec)
        self.max_batch_tokens, self.max_request_tokens = cache_budgets(model)

    def empty_cache(self) -> Cache:
        memory = (tf.zeros([0] * _MEMORY_RANK),) * 3 if self._model.is_seq2seq else ()
        return self._layout.placeholder()._replace(memory=memory)

    def start(self, sources: TokenRows, capacity: tf.Tensor) -> Cache:
        decoder = Decoder(self._model)
        memory: tuple[tf.Tensor, ...] = ()
        if self._model.is_seq2seq:
            states = hidden_states(row_encoder(self._model), sources, keep_tokens=True).tokens
            memory = decoder.memory(states, sources.splits)
        return self._layout.empty(tf.size(sources.splits) - 1, capacity, memory)

    def forward(
        self, cache: Cache, ids: tf.Tensor, num_cached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, Cache]:
        """Runs a chunk of `ids` `[beams, tokens]`. See `BeamModel`."""
        decoder = Decoder(self._model)
        beams, length = tf.unstack(tf.shape(ids))
        chunk_tokens = tf.maximum(queries_at_once(PREFILL_CHUNK, length) // beams, 1)
        end = tf.minimum(num_cached + chunk_tokens, length)
        chunk = ids[:, num_cached:end]
        columns = tf.broadcast_to(tf.range(num_cached, end), tf.shape(chunk))
        cache = self._layout.slide(cache, num_cached, end)
        arguments = chunk, columns, tf.fill([beams], length), cache

        def decode() -> tuple[tf.Tensor, Cache]:
            return decoder.forward(*arguments, shares_memory=True)

        if self._model.is_seq2seq:
            # Its decoder's prompt is one token.
            hidden, cache = decode()
        else:
            is_chunk = end - num_cached > 1
            prefill = partial(decoder.forward, *arguments, is_prefill=True)
            hidden, cache = tf.cond(is_chunk, prefill, decode)
        last_tokens = (tf.range(beams) + 1) * (end - num_cached) - 1
        return decoder.logits(tf.gather(hidden, last_tokens)), end, cache

    def take(self, cache: Cache, rows: tf.Tensor, beams: tf.Tensor) -> Cache:
        memory = tuple(tf.gather(part, rows, axis=1) for part in cache.memory)
        return self._layout.take(cache, beams, take_rows(cache.runs, beams))._replace(memory=memory)

    def reorder(self, cache: Cache, beams: tf.Tensor, start: tf.Tensor, end: tf.Tensor) -> Cache:
        """Copies in place just the new blocks of the beams that move, and never a long prompt."""
        moved = positions(tf.not_equal(beams, tf.range(tf.size(beams))))
        held = take_rows(cache.runs, moved)
        new_blocks = Runs(
            tf.maximum(held.first, start // cache.block_size),
            tf.minimum(held.end, end // cache.block_size + 1),
        )
        sources = self._layout.block_indices(cache.runs, tf.gather(beams, moved), new_blocks)
        targets = self._layout.block_indices(cache.runs, moved, new_blocks)
        keys, values = (
            tf.raw_ops.InplaceUpdate(x=part, i=targets, v=tf.gather(part, sources))
            for part in (cache.keys, cache.values)
        )
        return cache._replace(keys=keys, values=values)
