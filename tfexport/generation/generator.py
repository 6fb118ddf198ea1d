"""Takes rows a few steps further in our decoder, over a KV cache that lasts from turn to turn."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.batching.columns import descending, index_in
from tfexport.generation.hidden_states import hidden_states, row_encoder
from tfexport.generation.rows import GenerationState, Transcriber
from tfexport.generation.sampling import choose
from tfexport.generation.scheduler import CACHE_GROWTH
from tfexport.modeling.decoder import Cache, Decoder, cache_bytes_per_token, memory_mask
from tfexport.modeling.layers import loop
from tfexport.modeling.weights import Model, parameter_count
from tfexport.tokenizer.flat import lengths_of, positions, scatter
from tfexport.tokenizer.templating import TokenRows

# The cache is in memory twice as it is rearranged, so one request adds less than 1 GB.
_REQUEST_CACHE_BYTES = 384 * 2**20
_LEAST_CACHE_BYTES = 2**30
_PROMPT_CHUNK = 512
# A turn has this many steps, and a chunk of prompts counts as several.
_TURN_STEPS, _CHUNK_STEPS = 9, 4


class HeldCache(NamedTuple):
    # For each row of the cache: whose it is, and how many of its tokens are in it.
    tickets: tf.Tensor
    filled: tf.Tensor
    # The keys and values of the decoder's own tokens, and then of the encoder's states.
    tensors: tuple[tf.Tensor, ...]


class Generator:
    """A `Stepper`."""

    runs_ahead = True

    def __init__(self, model: Model, transcriber: Transcriber) -> None:
        assert model.decoder
        self._model, self._transcriber, self._spec = model, transcriber, model.decoder.spec
        size = cache_bytes_per_token(self._spec)
        # For a large model, a quarter of what its weights take.
        self.tokens = max(_LEAST_CACHE_BYTES, parameter_count(model)) // size
        self.request_tokens = _REQUEST_CACHE_BYTES // size

    def empty_cache(self) -> HeldCache:
        """One column of one row that is no one's, for new rows to be gathered from."""
        spec = self._spec
        heads = [spec.key_value_heads] * 2 + [spec.heads] * 2 * self._model.is_seq2seq
        tensors = tuple(tf.zeros([len(spec.layers), 1, n, 1, spec.head_dim]) for n in heads)
        return HeldCache(tf.constant([-1], tf.int64), tf.constant([0]), tensors)

    def __call__(
        self, everyone: GenerationState, source: TokenRows, tickets: tf.Tensor, held: HeldCache
    ) -> tuple[GenerationState, HeldCache]:
        decoder, slot = Decoder(self._model), index_in(tickets, held.tickets)
        filled = tf.where(slot < 0, 0, tf.gather(held.filled, tf.maximum(slot, 0)))
        # A chunk of prompts runs on the first rows of the cache. The others keep their order.
        order = descending((everyone.length - filled) * (tf.size(held.tickets) + 1) - slot)
        rows, slot, filled = everyone.take(order), tf.gather(slot, order), tf.gather(filled, order)
        own_lengths = tf.gather(lengths_of(source.splits), order)

        def rearranged() -> tuple[tf.Tensor, ...]:
            room = tf.reduce_max(tf.minimum(rows.length + CACHE_GROWTH, rows.limit))
            own = tuple(_gathered(x, tf.maximum(slot, 0), room) for x in held.tensors[:2])
            if not self._model.is_seq2seq:
                return own
            return own + self._memory(decoder, held.tensors[2:], slot, source.take(order))

        needed = tf.reduce_max(tf.minimum(rows.length + _TURN_STEPS, rows.limit))
        is_in_place = tf.reduce_all(tf.equal(slot, tf.range(tf.size(slot))))
        is_in_place &= tf.equal(tf.size(slot), tf.size(held.tickets))
        is_in_place &= needed <= tf.shape(held.tensors[0])[3]
        keys, values, *memory = tf.cond(is_in_place, lambda: held.tensors, rearranged)
        cross = (*memory, memory_mask(own_lengths)) if memory else ()
        rows, filled, cache = self._steps(decoder, rows, filled, Cache(keys, values, cross))
        held = HeldCache(tf.gather(tickets, order), filled, (cache.keys, cache.values, *memory))
        return everyone.put(rows), held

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

    def _steps(
        self, decoder: Decoder, rows: GenerationState, filled: tf.Tensor, cache: Cache
    ) -> tuple[GenerationState, tf.Tensor, Cache]:
        """Until a row ends, or the turn does."""

        def prompts(spent: tf.Tensor, rows: GenerationState, filled: tf.Tensor) -> tf.Tensor:
            """How many rows get a chunk next."""
            has_time = spent + _CHUNK_STEPS <= _TURN_STEPS
            return tf.reduce_sum(tf.cast(has_time & (rows.length - filled > 1), tf.int32))

        def goes_on(spent: tf.Tensor, rows: GenerationState, filled: tf.Tensor, _: Cache) -> Any:
            unfed = rows.length - filled
            is_sorted = tf.reduce_all(unfed[:-1] >= unfed[1:])
            has_work = (prompts(spent, rows, filled) > 0) | tf.equal(unfed[-1], 1)
            return (spent < _TURN_STEPS) & tf.reduce_all(rows.running) & is_sorted & has_work

        def step(spent: tf.Tensor, rows: GenerationState, filled: tf.Tensor, cache: Cache) -> Any:
            count = prompts(spent, rows, filled)
            hidden, fed, cache = tf.cond(
                count > 0,
                lambda: _chunk(decoder, rows, filled, count, cache),
                lambda: _token(decoder, rows, filled, cache),
            )
            filled += fed
            due = positions(tf.equal(filled, rows.length) & (fed > 0))
            rows = self._advance(decoder, rows, due, tf.gather(hidden, due))
            if short := self._spec.short_length:
                # LongRoPE turns all keys anew once a row is long, so it is prefilled again.
                crossed = scatter(due, True, tf.size(fed)) & tf.equal(rows.length, short + 1)
                filled = tf.where(crossed, 0, filled)
            return spent + tf.where(count > 0, _CHUNK_STEPS, 1), rows, filled, cache

        return loop(goes_on, step, 0, rows, filled, cache)[1:]

    def _advance(
        self, decoder: Decoder, rows: GenerationState, due: tf.Tensor, hidden: tf.Tensor
    ) -> GenerationState:
        own = rows.take(due)
        token = choose(decoder.logits(hidden), own.sampling, own.ids, own.length)
        if (forced := self._transcriber.forced_id) is not None:
            token = tf.where(tf.equal(own.length, 1), forced, token)
        return rows.put(self._transcriber.advance(own, token), due)


def _token(
    decoder: Decoder, rows: GenerationState, filled: tf.Tensor, cache: Cache
) -> tuple[tf.Tensor, tf.Tensor, Cache]:
    """Feeds each row its next token. Gives the hidden states, and how many tokens each row got."""
    position = filled[:, None]
    ids = tf.gather(rows.ids, position, batch_dims=1)
    hidden, cache = decoder.forward(ids, position, rows.length, cache)
    return hidden, tf.ones_like(filled), cache


def _chunk(
    decoder: Decoder, rows: GenerationState, filled: tf.Tensor, count: tf.Tensor, cache: Cache
) -> tuple[tf.Tensor, tf.Tensor, Cache]:
    """As `_token`, with several tokens for each of the first `count` rows."""
    start, length = filled[:count], rows.length[:count]
    columns = tf.minimum(tf.maximum(_PROMPT_CHUNK // count, 1), length[0] - start[0])
    # Past its end, a row writes to the column that its next token will take.
    position = tf.minimum(start[:, None] + tf.range(columns), length[:, None])
    ids = tf.gather(rows.ids[:count], position, batch_dims=1)
    hidden, cache = decoder.forward(ids, position, length, cache, tf.reduce_max(position) + 1)
    fed = tf.minimum(length - start, columns)
    last = tf.gather(hidden, tf.range(count) * columns + fed - 1)
    return last, tf.pad(fed, [[0, tf.size(filled) - count]]), cache


def _gathered(cache: tf.Tensor, slots: tf.Tensor, room: tf.Tensor) -> tf.Tensor:
    """The rows `slots` with `room` columns, in one copy. What lies past a row's end is masked."""
    layers, rows, heads, capacity, size = tf.unstack(tf.shape(cache))
    lanes = (tf.range(layers)[:, None, None] * rows + slots[:, None]) * heads + tf.range(heads)
    at = lanes[..., None] * capacity + tf.minimum(tf.range(room), capacity - 1)
    return tf.gather(tf.reshape(cache, [-1, size]), at)
