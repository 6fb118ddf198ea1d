"""Runs a scheduler round on a decoder that was traced from PyTorch.

A round takes its rows in groups. Rows that decode share one pass, with their caches padded on the
left. A prompt is prefilled only beside those of its own length, so that no padding ever passes
through a recurrent layer.
"""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.decoding.output_processor import GenerationState, OutputProcessor
from tfexport.models.decoding.prefill import rows_that_fit
from tfexport.models.decoding.sampling import sample
from tfexport.models.decoding.scheduler import CACHE_GROWTH, SequenceIds
from tfexport.models.pytorch import cache_store
from tfexport.models.pytorch.cache_store import Extents, Store, entry_size
from tfexport.models.pytorch.lowered_model import Cache, LoweredModel
from tfexport.models.pytorch.program import GROUP_TOKENS, Capture
from tfexport.models.tuned.layers import loop
from tfexport.ops.batching.columns import concat_rows, index_in, packed, take_rows
from tfexport.ops.ragged import lengths_of, positions, scatter, select, to_dense
from tfexport.tokenizer.framing import TokenRows

# All requests together may have this much cache, or a byte for each parameter if that is more.
_MIN_CACHE_BYTES = 2**30
_REQUEST_CACHE_BYTES = 384 * 2**20
# A cache is in memory this many times as it moves between the store and a batch.
CACHE_COPIES = 4
# A token counts as at least this many bytes, or as the second if each step runs whole rows again.
_MIN_TOKEN_BYTES = 2**14
_UNCACHED_TOKEN_BYTES = 2**19
# A group takes this many steps in a round. A pass counts as one for each of so many tokens.
_ROUND_STEPS = 12
_TOKENS_PER_STEP = 16
# A finished row's cache is kept for this many rounds, in which its stream's next chunk may come.
_ROUNDS_TO_KEEP = 3
_MAX_KEPT_ROWS = 16


class Batching(NamedTuple):
    """Says which rows may share a pass. Each was compared with PyTorch, or else is false."""

    # Rows of one length.
    same_length: bool = False
    # Whole rows that are padded on the right, as an encoder's are.
    padded_rows: bool = False
    # Caches that are padded on the left.
    padded_past: bool = False


class _Slots(NamedTuple):
    """Says whose entries the store holds, in their order. Each tensor is `[slots]`."""

    seq_id: tf.Tensor
    # The ids that have been run, packed into a string.
    token_ids: tf.Tensor
    sizes: Extents
    rounds_to_keep: tf.Tensor


class _RoundCache(NamedTuple):
    slots: _Slots
    store: Store


def token_bytes(capture: Capture) -> int:
    """Returns the memory that a token of a running row takes."""
    if capture.stepping == "no_cache":
        return _UNCACHED_TOKEN_BYTES
    past, source, row = (entry_size(capture.cache, kind) for kind in Extents._fields)
    values = max(past, source) + row // CACHE_GROWTH
    return max(values * tf.float32.size * CACHE_COPIES // 2, _MIN_TOKEN_BYTES)


def max_batch_tokens(capture: Capture, parameters: int) -> int:
    """Returns the bound on the running rows times the longest of them."""
    return max(_MIN_CACHE_BYTES, parameters) // token_bytes(capture)


def max_request_tokens(capture: Capture) -> int:
    """Returns that bound for the rows of one request."""
    return _REQUEST_CACHE_BYTES // token_bytes(capture)


class TorchStepper:
    """Implements `Stepper` for a decoder that was traced from PyTorch."""

    runs_ahead = True
    rows_that_fit = staticmethod(rows_that_fit)

    def __init__(
        self,
        model: LoweredModel,
        batching: Batching,
        output_processor: OutputProcessor,
        parameters: int,
    ) -> None:
        self._model = model
        self._layout = model.capture.cache
        self._batching = batching
        self._output_processor = output_processor
        self._is_seq2seq = output_processor.is_seq2seq
        self.max_batch_tokens = max_batch_tokens(model.capture, parameters)
        self.max_request_tokens = max_request_tokens(model.capture)

    def empty_cache(self) -> _RoundCache:
        ints = tf.zeros([0], tf.int32)
        slots = _Slots(
            tf.zeros([0], tf.int64), tf.zeros([0], tf.string), Extents(ints, ints, ints), ints
        )
        return _RoundCache(slots, cache_store.empty_store(self._layout))

    def is_worth_keeping(self, cache: _RoundCache) -> tf.Tensor:
        """Tells whether a stream may come back to one of the rows."""
        return tf.reduce_any(cache.slots.rounds_to_keep > 0)

    def __call__(
        self,
        batch: GenerationState,
        encoder_rows: TokenRows,
        seq_ids: SequenceIds,
        old: _RoundCache,
    ) -> tuple[GenerationState, _RoundCache]:
        """Runs one round. See `Stepper`."""
        slot = self._find_slots(batch, seq_ids, old.slots)
        # A row with no slot reads the zeros that are put before these columns.
        starts, sizes = tf.nest.map_structure(
            lambda column: tf.gather(tf.pad(column, [[1, 0]]), slot + 1),
            (cache_store.starts_of(old.slots.sizes), old.slots.sizes),
        )
        source_length = lengths_of(encoder_rows.splits)
        is_new = slot < 0
        is_decoding = ~is_new & tf.equal(batch.length - sizes.past, 1)
        # What a pass costs each row. New rows join only until they fill one pass between them.
        cost = tf.minimum(batch.length - sizes.past, GROUP_TOKENS)
        cost += tf.where(is_new, source_length, 0)
        joins = tf.cumsum(tf.where(is_new, cost, 0), exclusive=True) < GROUP_TOKENS
        order = tf.concat([positions(~is_decoding & (joins | ~is_new)), positions(is_decoding)], 0)
        keys = self._group_keys(batch.length, sizes.past, source_length, is_decoding)

        def next_group(
            remaining: tf.Tensor, batch: GenerationState, new: _RoundCache
        ) -> tuple[tf.Tensor, GenerationState, _RoundCache]:
            first = remaining[0]
            group = select(remaining, tf.equal(tf.gather(keys, remaining), keys[first]))
            fitting = rows_that_fit(tf.gather(cost, group), GROUP_TOKENS)
            group = group[: tf.where(is_decoding[first], tf.size(group), fitting)]
            # A prompt that has company stops once it is prefilled, to join the others' batch.
            may_decode = is_decoding[first] | tf.equal(tf.size(group), tf.size(batch.length))
            rows, part = self._run_group(
                batch.take(group),
                encoder_rows.take(group),
                old.store,
                *take_rows((starts, sizes, seq_ids.row), group),
                may_decode,
            )
            new = _RoundCache(
                concat_rows(new.slots, part.slots), cache_store.joined(new.store, part.store)
            )
            return select(remaining, index_in(remaining, group) < 0), batch.put(rows), new

        start = order, batch, self._kept(old, slot)
        _, batch, new = loop(lambda remaining, *_: tf.size(remaining) > 0, next_group, *start)
        return batch, new

    def _find_slots(self, rows: GenerationState, seq_ids: SequenceIds, slots: _Slots) -> tf.Tensor:
        """Returns the slot that each row goes on from, or -1, `[rows]`."""
        own_slot = index_in(seq_ids.row, slots.seq_id)
        if self._is_seq2seq:
            return own_slot
        # A stream's next chunk sends all its ids again, of which all but the last have been run.
        is_same = tf.equal(_packed_ids(rows.ids, rows.length - 1)[:, None], slots.token_ids)
        numbers = tf.where(is_same, tf.range(tf.size(slots.seq_id)), -1)
        return tf.where(own_slot < 0, tf.maximum(tf.reduce_max(numbers, 1), -1), own_slot)

    def _kept(self, old: _RoundCache, used_slots: tf.Tensor) -> _RoundCache:
        """Returns the slots that no running row goes on from, and that a stream may yet."""
        slots = old.slots
        is_used = scatter(select(used_slots, used_slots >= 0), True, tf.size(slots.seq_id))
        candidates = positions(~is_used & (slots.rounds_to_keep > 0))[-_MAX_KEPT_ROWS:]
        tokens = tf.gather(slots.sizes.past, candidates) + CACHE_GROWTH
        later_tokens = tf.cumsum(tokens, exclusive=True, reverse=True)
        kept = select(candidates, later_tokens < self.max_request_tokens)
        slots, starts = take_rows((slots, cache_store.starts_of(slots.sizes)), kept)
        entries = cache_store.taken(old.store, starts, slots.sizes)
        return _RoundCache(
            slots._replace(rounds_to_keep=slots.rounds_to_keep - 1),
            cache_store.joined(cache_store.empty_store(self._layout), entries),
        )

    def _group_keys(
        self, length: tf.Tensor, cached: tf.Tensor, source_length: tf.Tensor, is_decoding: tf.Tensor
    ) -> tf.Tensor:
        """Returns strings that are equal for rows that may share a pass. All are `[rows]`."""
        batching = self._batching
        columns = [length, cached]
        if batching.padded_past:
            columns = [tf.where(is_decoding, 0, column) for column in columns]
        if not batching.padded_rows:
            columns.append(source_length)
        if not batching.same_length:
            columns.append(tf.range(tf.size(length)))
        return tf.strings.join([tf.as_string(column) for column in columns], " ")

    def _run_group(
        self,
        rows: GenerationState,
        source: TokenRows,
        store: Store,
        starts: Extents,
        sizes: Extents,
        seq_ids: tf.Tensor,
        may_decode: tf.Tensor,
    ) -> tuple[GenerationState, _RoundCache]:
        """Steps rows that all have as many tokens left to run. Returns them, and their entries."""
        model = self._model
        source_length = lengths_of(source.splits)
        source_mask = tf.sequence_mask(source_length)
        past_mask = cache_store.past_mask(sizes.past, tf.reduce_max(sizes.past))
        masks = Extents(past_mask, tf.sequence_mask(sizes.source), sizes.rows[:, None] > 0)
        cache = cache_store.read_cache(self._layout, store, starts, masks)
        if self._is_seq2seq:
            source_ids = to_dense(source.ids, source.splits)
            stored_cache = cache
            cache = tf.cond(
                sizes.rows[0] > 0,
                lambda: stored_cache,
                lambda: model.with_source(stored_cache, source_ids, source_mask),
            )
        first_length = rows.length[0]

        def can_step(spent: tf.Tensor, rows: GenerationState, *_: object) -> tf.Tensor:
            has_work = may_decode | tf.equal(rows.length[0], first_length)
            return has_work & (spent < _ROUND_STEPS) & tf.reduce_all(rows.is_unfinished)

        def step(
            spent: tf.Tensor, rows: GenerationState, cached: tf.Tensor, cache: Cache
        ) -> tuple[tf.Tensor, GenerationState, tf.Tensor, Cache]:
            count = tf.minimum(rows.length[0] - cached[0], model.chunk_tokens)
            ids = tf.gather(rows.ids, cached[:, None] + tf.range(count), batch_dims=1)
            mask = cache_store.past_mask(cached, tf.reduce_max(cached))
            hidden, cache = model.step(ids, mask, source_mask, cache)
            cached += count
            rows = tf.cond(
                cached[0] < rows.length[0], lambda: rows, lambda: self._sampled(rows, hidden[:, -1])
            )
            return spent + 1 + count // _TOKENS_PER_STEP, rows, cached, cache

        _, rows, cached, cache = loop(can_step, step, 0, rows, sizes.past, cache)
        ones = tf.ones_like(cached)
        masks = Extents(
            cache_store.past_mask(cached, tf.reduce_max(cached)), source_mask, ones[:, None] > 0
        )
        may_go_on = ~rows.stopped & (not self._is_seq2seq)
        slots = _Slots(
            seq_ids,
            _packed_ids(rows.ids, cached),
            Extents(cached, source_length, ones),
            tf.where(may_go_on, _ROUNDS_TO_KEEP, 0),
        )
        return rows, _RoundCache(slots, cache_store.stored(self._layout, cache, masks))

    def _sampled(self, rows: GenerationState, hidden: tf.Tensor) -> GenerationState:
        """Gives each row its next token, from its last token's `hidden` `[rows, width]`."""
        output_processor = self._output_processor
        logits = self._model.logits(hidden)
        token = sample(logits, rows.sampling, rows.ids, rows.length, output_processor.end_ids)
        return output_processor.append(rows, token)


def _packed_ids(ids: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Returns the first `length` `[rows]` of `ids` `[rows, tokens]` as strings `[rows]`."""
    tokens = TokenRows.from_padded(ids, length)
    return packed(tokens.ids, tokens.splits)
