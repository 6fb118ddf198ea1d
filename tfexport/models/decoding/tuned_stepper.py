"""Takes rows a few steps further in our decoder, over a KV cache that lasts from turn to turn."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.models.decoding import kv_cache, prompt_lookup
from tfexport.models.decoding.kv_cache import HeldCache, Places
from tfexport.models.decoding.rows import GenerationState, Transcriber
from tfexport.models.decoding.sampling import choose
from tfexport.models.decoding.scheduler import CACHE_GROWTH, Tickets
from tfexport.models.hidden_states import hidden_states, row_encoder
from tfexport.models.tuned.attention import queries_at_once
from tfexport.models.tuned.decoder import Cache, Decoder, cache_bytes_per_token, memory_mask
from tfexport.models.tuned.layers import loop
from tfexport.models.tuned.weights import Model, parameter_count
from tfexport.ops.batching.columns import descending, index_in, take_rows
from tfexport.ops.ragged import lengths_of, positions, scatter, select
from tfexport.tokenizer.framing import TokenRows

# The cache is in memory twice as it is rearranged, so one request adds less than 1 GB.
_REQUEST_CACHE_BYTES = 384 * 2**20
_LEAST_CACHE_BYTES = 2**30
# A long prompt gets the smaller chunk while another request's rows are waiting for their tokens.
_PROMPT_CHUNK, _YIELDING_CHUNK = 512, 128
# A turn has this many steps. A chunk of prompts counts as several, and so does a pass on guesses.
_TURN_STEPS, _CHUNK_STEPS, _GUESS_STEPS = 9, 4, 2
# Rows that start alike for this long wait for the first of them to run that part.
_SHARED_TOKENS = 16


class _Turn(NamedTuple):
    spent: tf.Tensor
    rows: GenerationState
    filled: tf.Tensor
    bar: tf.Tensor
    cache: Cache


class Generator:
    """A `Stepper`."""

    runs_ahead = True

    def __init__(self, model: Model, transcriber: Transcriber, speculates: bool = True) -> None:
        assert model.decoder
        self._model, self._transcriber, self._spec = model, transcriber, model.decoder.spec
        self._shares, self._speculates = shares_prefixes(model), speculates and can_speculate(model)
        size = cache_bytes_per_token(self._spec)
        # For a large model, a quarter of what its weights take in float32.
        self.tokens = max(_LEAST_CACHE_BYTES, parameter_count(model)) // size
        self.request_tokens = _REQUEST_CACHE_BYTES // size

    def empty_cache(self) -> HeldCache:
        spec = self._spec
        heads = [spec.key_value_heads] * 2 + [spec.heads] * 2 * self._model.is_seq2seq
        tensors = tuple(tf.zeros([len(spec.layers), 1, n, 1, spec.head_dim]) for n in heads)
        return HeldCache(kv_cache.no_places(), tensors)

    def is_worth_keeping(self, held: HeldCache) -> tf.Tensor:
        _, rows, _, capacity, _ = tf.unstack(tf.shape(held.tensors[0]))
        is_awaited = tf.reduce_any(held.places.turns_left > 0)
        return self._shares & (is_awaited | (rows * capacity <= self.request_tokens))

    def __call__(
        self, everyone: GenerationState, source: TokenRows, tickets: Tickets, held: HeldCache
    ) -> tuple[GenerationState, HeldCache]:
        decoder, (_, count, _, capacity, _) = (
            Decoder(self._model),
            tf.unstack(tf.shape(held.tensors[0])),
        )
        slot, own, idle = kv_cache.find_places(everyone, tickets, held.places, self._shares)
        # A chunk of prompts runs on the first rows of the cache. The others keep their order.
        order = descending((everyone.length - own.filled) * (count + 1) - slot)
        rows, slot, own, own_lengths = take_rows(
            (everyone, slot, own, lengths_of(source.splits)), order
        )
        longest = tf.reduce_max(rows.length)
        idle = idle[: self._spare_rows(tickets, longest, take_rows(held.places, idle))]
        lingering, slots = take_rows(held.places, idle), tf.concat([slot, idle], 0)
        room = tf.maximum(longest + CACHE_GROWTH, tf.reduce_max(lingering.filled))

        def rearranged() -> tuple[tf.Tensor, ...]:
            found = tuple(
                kv_cache.gathered(x, tf.maximum(slots, 0), room) for x in held.tensors[:2]
            )
            if not self._model.is_seq2seq:
                return found
            return found + self._memory(decoder, held.tensors[2:], slot, source.take(order))

        is_in_place = tf.reduce_all(tf.equal(slots, tf.range(tf.size(slots))))
        is_in_place &= tf.equal(tf.size(slots), count)
        # A step reads the whole capacity, so a short row does not inherit a long one's.
        is_in_place &= (longest + prompt_lookup.MOST_COLUMNS < capacity) & (capacity <= room)
        keys, values, *memory = tf.cond(is_in_place, lambda: held.tensors, rearranged)
        cross = (*memory, memory_mask(own_lengths)) if memory else ()
        start = _Turn(tf.constant(0), rows, own.filled, own.bar, Cache(keys, values, cross))
        _, rows, filled, bar, cache = self._steps(decoder, start, own.tickets.request)
        turns_left = tf.where(rows.stopped, 0, own.turns_left)
        own = own._replace(ids=rows.ids, filled=filled, turns_left=turns_left, bar=bar)
        tensors = cache.keys, cache.values, *memory
        return everyone.put(rows), HeldCache(kv_cache.joined(own, lingering), tensors)

    def _spare_rows(self, running: Tickets, longest: tf.Tensor, ended: Places) -> tf.Tensor:
        """How many of `ended` may linger.

        A running request's rows count towards its share. Any other brings only its own size, so
        that short rows are not padded to a long one's width for nothing.
        """
        requests, sizes = tf.unique(running.request).y, ended.filled + CACHE_GROWTH
        brought = tf.where(index_in(ended.tickets.request, requests) < 0, sizes, 0)
        tokens = tf.size(requests) * self.request_tokens + tf.reduce_sum(brought)
        width = tf.maximum(longest + CACHE_GROWTH, tf.reduce_max(sizes))
        return tf.maximum(tf.minimum(tokens, self.tokens) // width - tf.size(running.row), 0)

    def _memory(
        self, decoder: Decoder, old: tuple[tf.Tensor, ...], slot: tf.Tensor, source: TokenRows
    ) -> tuple[tf.Tensor, ...]:
        """The keys and values of the encoder's states, computed for the rows that have no slot."""
        lengths, new = lengths_of(source.splits), positions(slot < 0)
        # Longest first, as the states come.
        new = tf.gather(new, descending(tf.gather(lengths, new)))
        own, width = source.take(new), tf.reduce_max(lengths)
        states = hidden_states(row_encoder(self._model), own, True).tokens
        at = scatter(new, tf.shape(old[0])[1] + tf.range(tf.size(new)), tf.size(slot))

        def joined(*parts: tf.Tensor) -> tf.Tensor:
            cut = (x[:, :, :, :width] for x in parts)
            wide = [tf.pad(x, [[0, 0]] * 3 + [[0, width - tf.shape(x)[3]], [0, 0]]) for x in cut]
            return tf.gather(tf.concat(wide, 1), at + tf.maximum(slot, 0), axis=1)

        return tuple(map(joined, old, decoder.memory(states, own.splits)))

    def _steps(self, decoder: Decoder, start: _Turn, requests: tf.Tensor) -> _Turn:
        """Runs until a row ends, or the turn does. `requests` `[rows]` tells whose each row is."""
        # A long prompt gets one chunk a turn, so that newcomers and short rows need not wait.
        unfed = start.rows.length - start.filled
        is_long = unfed[0] > _PROMPT_CHUNK
        is_awaited = tf.reduce_any(tf.not_equal(requests, requests[0]) & (unfed <= _YIELDING_CHUNK))
        chunk = tf.where(is_long & is_awaited, _YIELDING_CHUNK, _PROMPT_CHUNK)
        chunk = queries_at_once(chunk, tf.reduce_max(start.rows.length))
        capacity, is_leading = tf.shape(start.cache.keys)[3], tf.constant(False)
        if self._shares:
            ids, length = start.rows.ids, start.rows.length
            common = kv_cache.common_lengths(ids, ids[:1])[:, 0]
            shared = tf.minimum(common, tf.minimum(length, length[0]) - 1) - start.filled
            is_leading = tf.reduce_any(shared[1:] >= _SHARED_TOKENS)

        def prompts(turn: _Turn) -> tf.Tensor:
            """How many rows get a chunk next."""
            has_time = turn.spent <= tf.where(is_long, 0, _TURN_STEPS - _CHUNK_STEPS)
            count = tf.reduce_sum(
                tf.cast(has_time & (turn.rows.length - turn.filled > 1), tf.int32)
            )
            return tf.where(is_leading, 1, count)

        def goes_on(turn: _Turn) -> tf.Tensor:
            unfed = turn.rows.length - turn.filled
            is_sorted = tf.reduce_all(unfed[:-1] >= unfed[1:])
            has_work = (prompts(turn) > 0) | tf.equal(unfed[-1], 1)
            has_time = turn.spent < tf.where(is_leading, 1, _TURN_STEPS)
            has_room = tf.reduce_max(turn.rows.length) + prompt_lookup.MOST_COLUMNS < capacity
            return has_time & has_room & tf.reduce_all(turn.rows.running) & is_sorted & has_work

        def step(turn: _Turn) -> tuple[_Turn]:
            return (self._step(decoder, turn, prompts(turn), chunk),)

        return loop(goes_on, step, start)[0]

    def _step(self, decoder: Decoder, turn: _Turn, prompts: tf.Tensor, tokens: tf.Tensor) -> _Turn:
        """Feeds `tokens` to the first `prompts` rows together, or else one and guesses to all."""
        _, rows, filled, bar, cache = turn
        size, unfed = tf.size(filled), rows.length - filled
        guesses, match = self._guesses(rows, (prompts < 1) & tf.equal(unfed[0], 1), bar)
        guessed, count = tf.shape(guesses)[1], tf.where(prompts > 0, prompts, size)
        chunk = tf.minimum(tf.maximum(tokens // count, 1), unfed[0])
        columns = tf.where(prompts > 0, chunk, 1 + guessed)
        # Past its end, a row writes to a column that no token of its own has yet.
        last = tf.minimum(rows.length + guessed, rows.limit) - tf.cast(prompts < 1, tf.int32)
        position = tf.minimum(filled[:count, None] + tf.range(columns), last[:count, None])
        ids = tf.gather(rows.ids[:count], position[:, : columns - guessed], batch_dims=1)
        ids, length = tf.concat([ids, guesses[:count]], 1), rows.length[:count]
        hidden, cache = tf.cond(
            columns > 1,
            lambda: decoder.forward(ids, position, length, cache, tf.reduce_max(position) + 1),
            lambda: decoder.forward(ids, position, length, cache),
        )
        fed = tf.pad(tf.minimum(unfed[:count], columns), [[0, size - count]])
        due = positions(tf.equal(fed, unfed))
        at = (due * columns + tf.gather(fed, due) - 1)[:, None] + tf.range(1 + guessed)
        logits = decoder.logits(tf.gather(hidden, tf.reshape(at, [-1])))
        rows, accepted = self._advance(rows, due, logits, guesses)
        filled += fed + accepted
        if short := self._spec.short_length:
            # LongRoPE turns all keys anew once a row is long, so it is prefilled again.
            filled = tf.where(
                scatter(due, True, size) & tf.equal(rows.length, short + 1), 0, filled
            )
        cost = tf.where(prompts > 0, _CHUNK_STEPS, tf.where(guessed > 0, _GUESS_STEPS, 1))
        return _Turn(
            turn.spent + cost, rows, filled, prompt_lookup.next_bar(bar, match, accepted), cache
        )

    def _guesses(self, rows: GenerationState, may_guess: tf.Tensor, bar: tf.Tensor) -> Any:
        """As `speculation.guess`, with none where they are not worth a pass."""
        none = tf.zeros([tf.size(bar), 0], tf.int32), tf.zeros_like(bar)

        def guessing() -> tuple[tf.Tensor, tf.Tensor]:
            guesses, match = prompt_lookup.guess(
                rows.ids[:, : tf.reduce_max(rows.length)], rows.length
            )
            is_promising = tf.cast(prompt_lookup.is_promising(match, bar), tf.int32)
            most = tf.reduce_max(rows.limit - rows.length) - 1
            return guesses[:, : most * is_promising], match * tf.minimum(most, is_promising)

        if not self._speculates:
            return none
        return tf.cond(
            may_guess & (tf.size(bar) <= prompt_lookup.MOST_ROWS), guessing, lambda: none
        )

    def _advance(
        self, rows: GenerationState, due: tf.Tensor, logits: tf.Tensor, guesses: tf.Tensor
    ) -> tuple[GenerationState, tf.Tensor]:
        """Each row in `due` takes a token, and then another for each guess that was that token.

        `logits` has, for each of them, one row more than its guesses. Also gives how many held.
        """
        columns, size = tf.shape(guesses)[1] + 1, tf.size(rows.length)
        guesses = tf.pad(guesses, [[0, 0], [0, 1]], constant_values=-1)

        def next_token(
            at: tf.Tensor, going: tf.Tensor, rows: GenerationState, held: tf.Tensor
        ) -> Any:
            own = rows.take(which := tf.gather(due, going))
            token = choose(
                tf.gather(logits, going * columns + at), own.sampling, own.ids, own.length
            )
            if (forced := self._transcriber.forced_id) is not None:
                token = tf.where(tf.equal(own.length, 1), forced, token)
            own = self._transcriber.advance(own, token)
            holds = own.running & tf.equal(token, tf.gather(guesses[:, at], which))
            held += scatter(which, tf.cast(holds, tf.int32), size)
            return at + 1, select(going, holds), rows.put(own, which), held

        start = 0, tf.range(tf.size(due)), rows, tf.zeros_like(rows.length)
        return loop(lambda _, going, *__: tf.size(going) > 0, next_token, *start)[2:]


def can_speculate(model: Model) -> bool:
    """Under LongRoPE, a token's keys depend on how long its row has become."""
    return bool(model.decoder and not model.decoder.spec.short_length)


def shares_prefixes(model: Model) -> bool:
    return can_speculate(model) and not model.is_seq2seq
