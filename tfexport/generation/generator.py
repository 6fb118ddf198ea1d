"""Continues a batch of prompts in our decoder, each row with its own options."""

from functools import partial

import tensorflow as tf

from tfexport.generation.hidden_states import hidden_states, row_encoder
from tfexport.generation.prefill import cache_budget, in_groups, prefill
from tfexport.generation.rows import GenerationState, Transcriber
from tfexport.generation.sampling import choose
from tfexport.modeling.decoder import Cache, Decoder
from tfexport.modeling.layers import loop
from tfexport.modeling.weights import Model
from tfexport.tokenizer.flat import lengths_of, positions
from tfexport.tokenizer.templating import TokenRows

_PROMPT_CHUNK = 512
# The cache is copied once in this many steps, to grow; between those it is updated in place.
_CACHE_GROWTH = 48


class Generator:
    """Make one inside each traced function, as a `Decoder` is."""

    def __init__(self, model: Model, transcriber: Transcriber) -> None:
        self._model, self._transcriber, self._decoder = model, transcriber, Decoder(model)

    def __call__(self, rows: GenerationState, source: TokenRows | None) -> GenerationState:
        """Run each row until it stops or reaches its limit."""
        limit, source_length = rows.limit, lengths_of(source.splits) if source else 0

        def run(rows: GenerationState) -> GenerationState:
            sizes = tf.where(rows.running, rows.length + source_length, 0)
            budget, group = cache_budget(self._decoder), partial(self._group, source)
            return in_groups(budget, sizes, rows.limit + source_length, group, rows)

        def run_to_boundary(rows: GenerationState) -> tuple[GenerationState]:
            pause = tf.where(rows.length > short, limit, tf.minimum(limit, short + 1))
            return (run(rows._replace(limit=pause))._replace(limit=limit),)

        # LongRoPE turns all keys anew once a row is long, so such a row is prefilled again.
        if short := self._decoder.spec.short_length or 0:
            return loop(lambda rows: tf.reduce_any(rows.running), run_to_boundary, rows)[0]
        return run(rows)

    def _group(
        self, source: TokenRows | None, which: tf.Tensor, everyone: GenerationState
    ) -> GenerationState:
        decoder, rows = self._decoder, everyone.take(which)
        memory: tuple[tf.Tensor, ...] = ()
        if source:
            # These are longest first already, so the states come in their order.
            own = source.take(which)
            states = hidden_states(row_encoder(self._model), own, True)
            memory = decoder.memory(states.tokens, own.splits)

        def keep_last(
            hidden: tf.Tensor, start: tf.Tensor, end: tf.Tensor, last: tf.Tensor
        ) -> tf.Tensor:
            ending = positions((rows.length > start) & (rows.length <= end))
            at = tf.stack([ending, tf.gather(rows.length, ending) - 1 - start], 1)
            return tf.tensor_scatter_nd_update(last, ending[:, None], tf.gather_nd(hidden, at))

        last = tf.zeros([tf.size(which), decoder.width])
        cache, last = prefill(
            decoder, rows.ids, rows.length, _PROMPT_CHUNK, keep_last, last, memory
        )
        rows = self._advance(rows, last, self._transcriber.forced_id)
        state = rows, cache, everyone.put(rows)
        return loop(lambda rows, *_: tf.reduce_any(rows.running), self._stretch, *state)[2]

    def _stretch(
        self, rows: GenerationState, cache: Cache, everyone: GenerationState
    ) -> tuple[GenerationState, Cache, GenerationState]:
        """Drop the finished rows, make room, and step until a row finishes or the room is used."""
        alive = positions(rows.running)
        rows = rows.take(alive)
        room = tf.reduce_max(tf.minimum(rows.length + _CACHE_GROWTH, rows.limit))
        more = [[0, 0]] * 3 + [[0, tf.maximum(room - tf.shape(cache.keys)[3], 0)], [0, 0]]
        keys, values = (tf.pad(tf.gather(x, alive, axis=1)[..., :room, :], more) for x in cache[:2])
        rows, cache = loop(
            lambda rows, _: tf.reduce_all(rows.running & (rows.length <= room)),
            self._step,
            rows,
            Cache(keys, values, tuple(tf.gather(x, alive, axis=1) for x in cache.memory)),
        )
        return rows, cache, everyone.put(rows)

    def _step(self, rows: GenerationState, cache: Cache) -> tuple[GenerationState, Cache]:
        position = rows.length[:, None] - 1
        ids = tf.gather(rows.ids, position, batch_dims=1)
        hidden, cache = self._decoder.forward(ids, position, rows.length, cache)
        return self._advance(rows, hidden), cache

    def _advance(
        self, rows: GenerationState, hidden: tf.Tensor, forced: int | None = None
    ) -> GenerationState:
        if forced is None:
            token = choose(self._decoder.logits(hidden), rows.sampling, rows.ids, rows.length)
        else:
            token = tf.fill(tf.shape(rows.length), forced)
        return self._transcriber.advance(rows, token)
