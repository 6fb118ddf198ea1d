"""Runs a scheduler round on the tuned decoder, over a KV cache that lasts from round to round.

A round is a few steps, and a step is one forward pass. A step either prefills a chunk of some rows'
prompts, or decodes one token for every row, along with any draft tokens.
"""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.decoding import kv_cache, prompt_lookup
from tfexport.models.decoding.drafts import propose_drafts, sample_and_verify
from tfexport.models.decoding.kv_cache import PersistentCache
from tfexport.models.decoding.output_processor import GenerationState, OutputProcessor
from tfexport.models.decoding.prefill import PREFILL_CHUNK, rows_that_fit
from tfexport.models.decoding.scheduler import CACHE_GROWTH, SequenceIds
from tfexport.models.hidden_states import hidden_states, row_encoder
from tfexport.models.tuned.attention import queries_at_once
from tfexport.models.tuned.cache import (
    BLOCK_SIZE,
    Cache,
    CacheLayout,
    Runs,
    cache_bytes_per_token,
)
from tfexport.models.tuned.decoder import Decoder, memory_mask
from tfexport.models.tuned.layers import loop
from tfexport.models.tuned.spec import Spec
from tfexport.models.tuned.weights import Model, parameter_count
from tfexport.ops.batching.columns import (
    argsort_descending,
    concat_rows,
    index_in,
    slice_rows,
    take_rows,
)
from tfexport.ops.ragged import lengths_of, positions, scatter
from tfexport.tokenizer.framing import TokenRows

# One request's share of the cache. The cache is in memory twice as it is rearranged, so one request
# adds less than 1 GB.
_REQUEST_CACHE_BYTES = 384 * 2**20
# However small the model, all requests together may have this much cache.
_MIN_CACHE_BYTES = 2**30
# A long prompt gets this smaller chunk while another request's rows are waiting for their tokens.
_SMALL_PREFILL_CHUNK = 128
# Up to this many tokens a row are prefilled faster in the way that drafts are checked.
_FEW_TOKENS = 8
# What a round may spend, and what each kind of step costs, counted in plain decode steps.
_ROUND_BUDGET = 9
_PREFILL_COST = 4
_SPECULATION_COST = 2
_DECODE_COST = 1
# Rows that start alike for this many tokens wait for the first of them to prefill that part.
_MIN_SHARED_PREFIX = 16


class _RoundState(NamedTuple):
    """Holds what changes from step to step."""

    # How much of `_ROUND_BUDGET` has been used.
    spent: tf.Tensor
    rows: GenerationState
    # These two are as in `CacheSlots`, for the running rows.
    num_cached_tokens: tf.Tensor
    min_ngram_match: tf.Tensor
    cache: Cache

    def num_uncached_tokens(self) -> tf.Tensor:
        """Returns how many tokens each row has yet to run, `[rows]`. A decoding row has 1."""
        return self.rows.length - self.num_cached_tokens


def _reach(length: tf.Tensor, num_cached: tf.Tensor, beyond: int) -> tf.Tensor:
    """Returns how far a step can take each row in its prompt, plus `beyond`. All are `[rows]`."""
    return tf.minimum(length, num_cached + PREFILL_CHUNK) + beyond


class TunedStepper:
    """Implements `Stepper` for the tuned graph."""

    runs_ahead = True

    def __init__(
        self, model: Model, output_processor: OutputProcessor, speculates: bool = True
    ) -> None:
        assert model.decoder
        self._model = model
        self._spec = model.decoder.spec
        self._layout = CacheLayout(self._spec)
        self._output_processor = output_processor
        self._prefix_caching = supports_prefix_caching(model)
        self._speculates = speculates and can_speculate(model)
        self.max_batch_tokens, self.max_request_tokens = cache_budgets(model)

    def empty_cache(self) -> PersistentCache:
        """Returns a cache with one placeholder slot."""
        spec = self._spec
        no_memory = tf.zeros([len(spec.layers), 1, spec.heads, 1, spec.head_dim])
        memory = (no_memory, no_memory) if self._model.is_seq2seq else ()
        blocks = self._layout.placeholder()._replace(memory=memory)
        return PersistentCache(kv_cache.placeholder_slots(), blocks)

    def rows_that_fit(self, tokens: tf.Tensor, budget: int) -> tf.Tensor:
        """Counts each row at its own size, unless it has an encoder's memory, which is padded."""
        if self._model.is_seq2seq:
            return rows_that_fit(tokens + BLOCK_SIZE, budget)
        # A slot is at its largest as its last chunk is prefilled.
        num_cached = tf.maximum(tokens - CACHE_GROWTH - PREFILL_CHUNK, 0)
        sizes = self._layout.size_in_tokens(self._layout.runs_for(num_cached, tokens, tokens))
        is_first = tf.range(tf.size(tokens)) < 1
        return tf.reduce_sum(tf.cast((tf.cumsum(sizes) <= budget) | is_first, tf.int32))

    def is_worth_keeping(self, cached: PersistentCache) -> tf.Tensor:
        """Tells whether a stream may come back to the cache, or it fits one request's share."""
        size = tf.reduce_sum(self._layout.size_in_tokens(cached.blocks.runs))
        has_kept_slot = tf.reduce_any(cached.slots.rounds_to_keep > 0)
        return self._prefix_caching & (has_kept_slot | (size <= self.max_request_tokens))

    def __call__(
        self,
        batch: GenerationState,
        encoder_rows: TokenRows,
        seq_ids: SequenceIds,
        cached: PersistentCache,
    ) -> tuple[GenerationState, PersistentCache]:
        """Lays the cache out for `batch` and runs one round. See `Stepper`."""
        decoder = Decoder(self._model)
        layout, old = self._layout, cached.blocks
        old_slot, slots, kept_indices = kv_cache.allocate_slots(
            batch, seq_ids, cached.slots, layout.shortest_prefix(old.runs), self._prefix_caching
        )

        # A prefill chunk runs on the first slots, so the rows with the most tokens to run go first.
        # Rows that tie keep the order of their slots.
        order = argsort_descending(
            (batch.length - slots.num_cached_tokens) * (old.num_slots + 1) - old_slot
        )
        rows, old_slot, slots, encoder_lengths = take_rows(
            (batch, old_slot, slots, lengths_of(encoder_rows.splits)), order
        )
        num_cached = slots.num_cached_tokens
        wanted = layout.runs_for(
            num_cached, _reach(rows.length, num_cached, CACHE_GROWTH), rows.length + CACHE_GROWTH
        )
        kept_indices = kept_indices[
            : self._num_slots_to_keep(seq_ids, wanted, cached, kept_indices)
        ]
        kept = take_rows(cached.slots, kept_indices)
        # For each slot of the new cache, the old slot that it is copied from.
        sources = tf.concat([old_slot, kept_indices], 0)

        def rearranged() -> Cache:
            runs = concat_rows(wanted, take_rows(old.runs, kept_indices))
            cache = layout.take(old, tf.maximum(sources, 0), runs)
            if not self._model.is_seq2seq:
                return cache
            memory = self._memory(decoder, old.memory, old_slot, encoder_rows.take(order))
            return cache._replace(memory=memory)

        held = take_rows(old.runs, tf.maximum(old_slot, 0))
        is_in_place = tf.reduce_all(tf.equal(sources, tf.range(tf.size(sources))))
        is_in_place &= tf.equal(tf.size(sources), old.num_slots)
        is_in_place &= self._has_room(held, rows.length, num_cached)
        # A step reads all of a slot's blocks, so a row does not go on with many that it cannot use.
        is_in_place &= tf.reduce_all((held.end <= wanted.end) & (held.first + 1 >= wanted.first))
        cache = tf.cond(is_in_place, lambda: old, rearranged)
        memory = cache.memory
        if memory:
            cache = cache._replace(memory=(*memory, memory_mask(encoder_lengths)))

        start = _RoundState(
            tf.constant(0), rows, slots.num_cached_tokens, slots.min_ngram_match, cache
        )
        end = self._run_steps(decoder, start, slots.seq_ids.request)
        slots = slots._replace(
            token_ids=end.rows.ids,
            num_cached_tokens=end.num_cached_tokens,
            rounds_to_keep=tf.where(end.rows.stopped, 0, slots.rounds_to_keep),
            min_ngram_match=end.min_ngram_match,
        )
        blocks = end.cache._replace(memory=memory)
        return batch.put(end.rows), PersistentCache(kv_cache.slots_after_round(slots, kept), blocks)

    def _has_room(self, runs: Runs, length: tf.Tensor, num_cached: tf.Tensor) -> tf.Tensor:
        """Tells whether the rows, each `[rows]`, can take any step in the first slots of `runs`."""
        reach = _reach(length, num_cached, prompt_lookup.MAX_ROW_TOKENS)
        return self._layout.has_room(slice_rows(runs, 0, tf.size(length)), num_cached, reach)

    def _num_slots_to_keep(
        self, running: SequenceIds, runs: Runs, cached: PersistentCache, candidates: tf.Tensor
    ) -> tf.Tensor:
        """Returns how many `candidates` fit beside the running rows, to be kept for reuse.

        `candidates` is a vector of indices into `cached`, and `runs` are the running rows'. The
        slots of a running request count towards its share, and any other only towards the whole.
        """
        requests = tf.unique(running.request).y
        sizes = tf.gather(self._layout.size_in_tokens(cached.blocks.runs), candidates)
        is_other = index_in(tf.gather(cached.slots.seq_ids.request, candidates), requests) < 0
        budget = tf.size(requests) * self.max_request_tokens
        budget += tf.reduce_sum(tf.where(is_other, sizes, 0))
        budget = tf.minimum(budget, self.max_batch_tokens)
        totals = tf.reduce_sum(self._layout.size_in_tokens(runs)) + tf.cumsum(sizes)
        return tf.reduce_sum(tf.cast(totals <= budget, tf.int32))

    def _memory(
        self,
        decoder: Decoder,
        old_memory: tuple[tf.Tensor, ...],
        old_slot: tf.Tensor,
        encoder_rows: TokenRows,
    ) -> tuple[tf.Tensor, ...]:
        """Returns the encoder's keys and values, each `[layers, rows, heads, longest, head_dim]`.

        The encoder runs only for the rows whose `old_slot` `[rows]` is -1.
        """
        lengths = lengths_of(encoder_rows.splits)
        new = positions(old_slot < 0)
        # Longest first, as the hidden states come.
        new = tf.gather(new, argsort_descending(tf.gather(lengths, new)))
        new_rows = encoder_rows.take(new)
        states = hidden_states(row_encoder(self._model), new_rows, keep_tokens=True).tokens
        new_keys, new_values, _ = decoder.memory(states, new_rows.splits)

        old_keys, old_values = old_memory
        new_slots = tf.shape(old_keys)[1] + tf.range(tf.size(new))
        slots = scatter(new, new_slots, tf.size(old_slot)) + tf.maximum(old_slot, 0)
        width = tf.reduce_max(lengths)
        return (
            kv_cache.gather_memory(old_keys, new_keys, slots, width),
            kv_cache.gather_memory(old_values, new_values, slots, width),
        )

    def _run_steps(self, decoder: Decoder, start: _RoundState, requests: tf.Tensor) -> _RoundState:
        """Steps until a row finishes or the round ends. `requests` `[rows]` holds request ids."""
        # A long prompt gets one chunk a round, so that new requests and short rows need not wait.
        uncached = start.num_uncached_tokens()
        is_long = uncached[0] > PREFILL_CHUNK
        is_other_request = tf.not_equal(requests, requests[0])
        others_wait = tf.reduce_any(is_other_request & (uncached <= _SMALL_PREFILL_CHUNK))
        chunk_tokens = tf.where(is_long & others_wait, _SMALL_PREFILL_CHUNK, PREFILL_CHUNK)
        chunk_tokens = queries_at_once(chunk_tokens, tf.reduce_max(start.rows.length))
        # The first row then has this round's only step, and the others copy its prefix in the next.
        first_runs_alone = self._others_share_first_prefix(start)

        def num_prefill_rows(state: _RoundState) -> tf.Tensor:
            has_time = state.spent <= tf.where(is_long, 0, _ROUND_BUDGET - _PREFILL_COST)
            count = tf.reduce_sum(tf.cast(has_time & (state.num_uncached_tokens() > 1), tf.int32))
            return tf.where(first_runs_alone, 1, count)

        def can_step(state: _RoundState) -> tf.Tensor:
            uncached = state.num_uncached_tokens()
            is_sorted = tf.reduce_all(uncached[:-1] >= uncached[1:])
            has_work = (num_prefill_rows(state) > 0) | tf.equal(uncached[-1], 1)
            has_time = state.spent < tf.where(first_runs_alone, 1, _ROUND_BUDGET)
            has_room = self._has_room(state.cache.runs, state.rows.length, state.num_cached_tokens)
            none_finished = tf.reduce_all(state.rows.is_unfinished)
            return has_time & has_room & none_finished & is_sorted & has_work

        def step(state: _RoundState) -> tuple[_RoundState]:
            return (self._step(decoder, state, num_prefill_rows(state), chunk_tokens),)

        (end,) = loop(can_step, step, start)
        return end

    def _others_share_first_prefix(self, state: _RoundState) -> tf.Tensor:
        """Tells whether another row would gain enough by waiting for the first row's prefill."""
        if not self._prefix_caching:
            return tf.constant(False)
        ids, length = state.rows.ids, state.rows.length
        common = kv_cache.common_prefix_lengths(ids, ids[:1])[:, 0]
        gain = tf.minimum(common, tf.minimum(length, length[0]) - 1) - state.num_cached_tokens
        # What the first row has already run was either copied, or has left a sliding window.
        is_ahead = common > state.num_cached_tokens[0]
        return tf.reduce_any(((gain >= _MIN_SHARED_PREFIX) & is_ahead)[1:])

    def _step(
        self,
        decoder: Decoder,
        state: _RoundState,
        num_prefill_rows: tf.Tensor,
        chunk_tokens: tf.Tensor,
    ) -> _RoundState:
        """Runs one forward pass, and samples for the rows that then have all their tokens cached.

        The first `num_prefill_rows` rows share `chunk_tokens`. If there are none, every row runs
        one token and its drafts.
        """
        spent, rows, num_cached, min_ngram_match, cache = state
        batch_size = tf.size(num_cached)
        uncached = state.num_uncached_tokens()
        is_prefill = num_prefill_rows > 0
        is_decode = num_prefill_rows < 1
        may_draft = is_decode & tf.equal(uncached[0], 1) if self._speculates else None
        drafts, match_length = propose_drafts(rows, may_draft, min_ngram_match)
        num_drafts = tf.shape(drafts)[1]

        # The pass runs `[num_rows, columns]` tokens.
        num_rows = tf.where(is_prefill, num_prefill_rows, batch_size)
        prefill_columns = tf.minimum(tf.maximum(chunk_tokens // num_rows, 1), uncached[0])
        columns = tf.where(is_prefill, prefill_columns, 1 + num_drafts)
        # Past its end, a row writes to a column that no token of its own has yet.
        last = tf.minimum(rows.length + num_drafts, rows.max_length) - tf.cast(is_decode, tf.int32)
        position = num_cached[:num_rows, None] + tf.range(columns)
        position = tf.minimum(position, last[:num_rows, None])
        ids = tf.gather(rows.ids[:num_rows], position[:, : columns - num_drafts], batch_dims=1)
        ids = tf.concat([ids, drafts[:num_rows]], 1)
        length = rows.length[:num_rows]
        hidden, cache = tf.cond(
            is_prefill & (columns > _FEW_TOKENS),
            lambda: decoder.forward(ids, position, length, cache, is_prefill=True),
            lambda: decoder.forward(ids, position, length, cache),
        )

        num_run = tf.pad(tf.minimum(uncached[:num_rows], columns), [[0, batch_size - num_rows]])
        ready = positions(tf.equal(num_run, uncached))
        # A ready row needs the logits of its last token, and those of its drafts.
        last_token = ready * columns + tf.gather(num_run, ready) - 1
        logit_indices = last_token[:, None] + tf.range(1 + num_drafts)
        logits = decoder.logits(tf.gather(hidden, tf.reshape(logit_indices, [-1])))
        rows, num_accepted = sample_and_verify(self._output_processor, rows, ready, logits, drafts)

        num_cached += num_run + num_accepted
        if short_length := self._spec.short_length:
            # LongRoPE rotates all keys anew once a row is long, so it is prefilled again.
            became_long = scatter(ready, True, batch_size) & tf.equal(rows.length, short_length + 1)
            num_cached = tf.where(became_long, 0, num_cached)
        decode_cost = tf.where(num_drafts > 0, _SPECULATION_COST, _DECODE_COST)
        spent += tf.where(is_prefill, _PREFILL_COST, decode_cost)
        min_ngram_match = prompt_lookup.next_min_match(min_ngram_match, match_length, num_accepted)
        return _RoundState(spent, rows, num_cached, min_ngram_match, cache)


def cache_budgets(model: Model) -> tuple[int, int]:
    """Returns how many tokens the cache may hold for all requests together, and for one."""
    assert model.decoder
    token_bytes = cache_bytes_per_token(model.decoder.spec)
    # A large model gets a byte a parameter: a quarter of what its weights take in float32.
    batch_bytes = max(_MIN_CACHE_BYTES, parameter_count(model))
    return batch_bytes // token_bytes, _REQUEST_CACHE_BYTES // token_bytes


def most_cached_tokens(spec: Spec, length: int) -> int:
    """Returns the most tokens of a row of this `length` that the average layer holds."""
    beside_window = PREFILL_CHUNK + CACHE_GROWTH + 2 * BLOCK_SIZE
    held = [min(length, (window or length) + beside_window) for window in spec.sliding_windows]
    return sum(held) // len(held)


def can_speculate(model: Model) -> bool:
    """Tells whether prompt-lookup decoding is exact for this model.

    It is not under LongRoPE, where a token's keys depend on how long its row has become.
    """
    return model.decoder is not None and not model.decoder.spec.short_length


def supports_prefix_caching(model: Model) -> bool:
    """Tells whether prefix caching is exact: a token's keys must depend only on those before it."""
    return can_speculate(model) and not model.is_seq2seq
