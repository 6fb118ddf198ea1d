"""Continues a batch of prompts, each row with its own options."""

from functools import partial
from typing import NamedTuple

import tensorflow as tf

from tfexport.generation.hidden_states import hidden_states
from tfexport.generation.prefill import in_groups, prefill
from tfexport.generation.sampling import Sampling, choose
from tfexport.generation.settings import GenerationSettings
from tfexport.modeling.decoder import Cache, Decoder
from tfexport.modeling.layers import loop
from tfexport.modeling.weights import Model
from tfexport.tokenizer.detokenizer import Detokenizer
from tfexport.tokenizer.flat import assign, positions
from tfexport.tokenizer.templating import TokenRows

_PROMPT_CHUNK = 512
# The cache is copied once in this many steps, to grow; between those it is updated in place.
_CACHE_GROWTH = 48


class Completions(NamedTuple):
    # [rows, new tokens]
    ids: tf.Tensor
    length: tf.Tensor
    data: tf.Tensor
    # Whether an end token or the stop string came.
    stopped: tf.Tensor


class GenerationState(NamedTuple):
    """One entry a row."""

    index: tf.Tensor
    # The decoder's prompt and then the completion: `length` tokens now, `limit` at most.
    ids: tf.Tensor
    length: tf.Tensor
    limit: tf.Tensor
    # The completion's bytes.
    data: tf.Tensor
    stop: tf.Tensor
    stopped: tf.Tensor
    sampling: Sampling

    @property
    def running(self) -> tf.Tensor:
        return ~self.stopped & (self.length < self.limit)

    def take(self, which: tf.Tensor) -> "GenerationState":
        return tf.nest.map_structure(lambda field: tf.gather(field, which), self)

    def put(self, part: "GenerationState") -> "GenerationState":
        at = part.index[:, None]
        return tf.nest.map_structure(
            lambda whole, new: tf.tensor_scatter_nd_update(whole, at, new), self, part
        )


class Generator:
    """Make one inside each traced function, as a `Decoder` is."""

    def __init__(
        self, model: Model, settings: GenerationSettings, detokenizer: Detokenizer
    ) -> None:
        self._model, self._settings, self._detokenizer = model, settings, detokenizer
        self._decoder = Decoder(model)
        self._end_ids = tf.constant(settings.end_ids, tf.int32)

    def __call__(
        self,
        ids: tf.Tensor,
        length: tf.Tensor,
        new_tokens: tf.Tensor,
        stop: tf.Tensor,
        sampling: Sampling,
    ) -> Completions:
        """Run each row until it stops or has its `new_tokens`. Ids past `length` must be valid."""
        source, source_length = None, 0
        if self._model.is_seq2seq:
            source, source_length = TokenRows.from_padded(ids, length), length
            length = tf.ones_like(length)
            ids = length[:, None] * self._settings.start_id
        limit = length + new_tokens
        width = tf.reduce_max(tf.concat([limit, [tf.shape(ids)[1]]], 0))
        ids = tf.pad(ids, [[0, 0], [0, width - tf.shape(ids)[1]]])
        index, stopped = tf.range(tf.size(length)), tf.zeros_like(length, tf.bool)
        rows = GenerationState(
            index, ids, length, limit, tf.zeros_like(stop), stop, stopped, sampling
        )

        def run(rows: GenerationState) -> GenerationState:
            sizes = tf.where(rows.running, rows.length + source_length, 0)
            group = partial(self._group, source)
            return in_groups(self._decoder, sizes, rows.limit + source_length, group, rows)

        def run_to_boundary(rows: GenerationState) -> tuple[GenerationState]:
            pause = tf.where(rows.length > short, limit, tf.minimum(limit, short + 1))
            return (run(rows._replace(limit=pause))._replace(limit=limit),)

        # LongRoPE turns all keys anew once a row is long, so such a row is prefilled again.
        if short := self._decoder.spec.short_length or 0:
            (rows,) = loop(lambda rows: tf.reduce_any(rows.running), run_to_boundary, rows)
        else:
            rows = run(rows)
        return self._completions(rows, length)

    def _group(
        self, source: TokenRows | None, which: tf.Tensor, everyone: GenerationState
    ) -> GenerationState:
        decoder, rows = self._decoder, everyone.take(which)
        memory: tuple[tf.Tensor, ...] = ()
        if source:
            # These are longest first already, so the states come in their order.
            own = source.take(which)
            memory = decoder.memory(hidden_states(self._model, own, True).tokens, own.splits)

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
        rows = self._advance(rows, last, self._settings.forced_first_id)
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
        ended = tf.reduce_any(tf.equal(token[:, None], self._end_ids), 1)
        piece = tf.where(ended, "", self._spell(token, rows.length))
        data, found = _cut_at_stop(tf.strings.join([rows.data, piece]), piece, rows.stop)
        at = tf.stack([tf.range(tf.size(token)), rows.length], 1)
        return rows._replace(
            ids=tf.tensor_scatter_nd_update(rows.ids, at, token),
            length=rows.length + tf.cast(~ended, tf.int32),
            data=data,
            stopped=ended | found,
        )

    def _spell(self, ids: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        """A sequence-to-sequence completion is a text of its own, with no space put before it."""
        if not self._model.is_seq2seq:
            return self._detokenizer.bytes(ids)
        forced = self._settings.forced_first_id
        opens = tf.equal(at, 1 if forced is None else 2)
        data = tf.where(opens, self._detokenizer.opening(ids), self._detokenizer.bytes(ids))
        return data if forced is None else tf.where(tf.equal(ids, forced), "", data)

    def _completions(self, rows: GenerationState, start: tf.Tensor) -> Completions:
        made = rows.length - start
        columns = tf.range(tf.maximum(tf.reduce_max(made), 0))
        inside = columns < made[:, None]
        at = tf.where(inside, start[:, None] + columns, 0)
        ids = tf.gather(rows.ids, at, batch_dims=1)
        # Leave out the tokens that lie wholly within the stop string.
        sizes = tf.where(inside, tf.strings.length(self._spell(ids, at)), 0)
        size = tf.strings.length(rows.data)[:, None]
        was_cut = tf.reduce_sum(sizes, 1, keepdims=True) > size
        inside &= ~was_cut | (tf.cumsum(sizes, 1, exclusive=True) < size)
        length = tf.reduce_sum(tf.cast(inside, tf.int32), 1)
        return Completions(tf.where(inside, ids, 0), length, rows.data, rows.stopped)


def _cut_at_stop(data: tf.Tensor, piece: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Look for each row's stop string where it would end in the newest piece, and cut there."""
    size, stop_size = tf.strings.length(data), tf.strings.length(stop)
    which = positions(stop_size > 0)
    own_size = tf.gather(stop_size, which)[:, None]
    back = tf.range(tf.reduce_max(tf.strings.length(piece)) + 1)
    starts = tf.maximum(tf.gather(size, which)[:, None] - own_size - back, 0)
    windows = tf.strings.substr(
        tf.broadcast_to(tf.gather(data, which)[:, None], tf.shape(starts)),
        starts,
        tf.broadcast_to(own_size, tf.shape(starts)),
    )
    matches = tf.equal(windows, tf.gather(stop, which)[:, None])
    first = tf.reduce_min(tf.where(matches, starts, tf.gather(size, which)[:, None]), 1)
    kept = assign(size, which, first)
    return tf.strings.substr(data, tf.zeros_like(kept), kept), kept < size
