"""Continues a batch of prompts, each row with its own options."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.batching import in_groups, prefill
from tfexport.models.decoder import Cache, Decoder
from tfexport.models.layers import loop
from tfexport.models.sampling import Sampling, choose
from tfexport.tokenizer.flat import assign, positions
from tfexport.tokenizer.spelling import Spelling

_PROMPT_CHUNK = 512
# The cache is copied once in this many steps, to grow; between those it is updated in place.
_CACHE_GROWTH = 48


class Rows(NamedTuple):
    """The state of generation, one entry a row."""

    index: tf.Tensor
    # The prompt and then the completion: `length` tokens now, `limit` at most.
    ids: tf.Tensor
    length: tf.Tensor
    limit: tf.Tensor
    # The completion's bytes.
    data: tf.Tensor
    stop: tf.Tensor
    # Whether an end token or the stop string came.
    stopped: tf.Tensor
    sampling: Sampling

    @property
    def running(self) -> tf.Tensor:
        return ~self.stopped & (self.length < self.limit)

    def take(self, which: tf.Tensor) -> "Rows":
        return tf.nest.map_structure(lambda field: tf.gather(field, which), self)

    def put(self, part: "Rows") -> "Rows":
        at = part.index[:, None]
        return tf.nest.map_structure(
            lambda whole, new: tf.tensor_scatter_nd_update(whole, at, new), self, part
        )


class Generator:
    def __init__(self, decoder: Decoder, spelling: Spelling, end_ids: tuple[int, ...]) -> None:
        self._decoder, self._spelling = decoder, spelling
        self._end_ids = tf.constant(end_ids, tf.int32)

    def __call__(
        self,
        ids: tf.Tensor,
        length: tf.Tensor,
        limit: tf.Tensor,
        stop: tf.Tensor,
        sampling: Sampling,
    ) -> Rows:
        """Run each row until it stops or holds `limit` tokens. Ids past `length` must be valid."""
        width = tf.reduce_max(tf.concat([limit, [tf.shape(ids)[1]]], 0))
        ids = tf.pad(ids, [[0, 0], [0, width - tf.shape(ids)[1]]])
        stopped = tf.zeros_like(length, tf.bool)
        index = tf.range(tf.size(length))
        rows = Rows(index, ids, length, limit, tf.zeros_like(stop), stop, stopped, sampling)
        return in_groups(self._decoder, tf.where(rows.running, length, 0), limit, self._group, rows)

    def _group(self, which: tf.Tensor, everyone: Rows) -> Rows:
        rows = everyone.take(which)

        def keep_last(
            hidden: tf.Tensor, start: tf.Tensor, end: tf.Tensor, last: tf.Tensor
        ) -> tf.Tensor:
            ending = positions((rows.length > start) & (rows.length <= end))
            at = tf.stack([ending, tf.gather(rows.length, ending) - 1 - start], 1)
            return tf.tensor_scatter_nd_update(last, ending[:, None], tf.gather_nd(hidden, at))

        last = tf.zeros([tf.size(which), self._decoder.width])
        cache, last = prefill(self._decoder, rows.ids, rows.length, _PROMPT_CHUNK, keep_last, last)
        rows = self._advance(rows, last)
        state = rows, cache, everyone.put(rows)
        return loop(lambda rows, *_: tf.reduce_any(rows.running), self._stretch, *state)[2]

    def _stretch(self, rows: Rows, cache: Cache, everyone: Rows) -> tuple[Rows, Cache, Rows]:
        """Drop the finished rows, make room, and step until a row finishes or the room is used."""
        alive = positions(rows.running)
        rows = rows.take(alive)
        room = tf.reduce_max(tf.minimum(rows.length + _CACHE_GROWTH, rows.limit))
        more = [[0, 0]] * 3 + [[0, tf.maximum(room - tf.shape(cache[0])[3], 0)], [0, 0]]
        cache = tf.nest.map_structure(
            lambda x: tf.pad(tf.gather(x, alive, axis=1)[..., :room, :], more), cache
        )
        rows, cache = loop(
            lambda rows, _: tf.reduce_all(rows.running & (rows.length <= room)),
            self._step,
            rows,
            cache,
        )
        return rows, cache, everyone.put(rows)

    def _step(self, rows: Rows, cache: Cache) -> tuple[Rows, Cache]:
        position = rows.length[:, None] - 1
        ids = tf.gather(rows.ids, position, batch_dims=1)
        hidden, cache = self._decoder.forward(ids, position, cache)
        return self._advance(rows, hidden), cache

    def _advance(self, rows: Rows, hidden: tf.Tensor) -> Rows:
        token = choose(self._decoder.logits(hidden), rows.sampling, rows.ids, rows.length)
        ended = tf.reduce_any(tf.equal(token[:, None], self._end_ids), 1)
        piece = tf.where(ended, "", self._spelling.bytes(token))
        data, found = _cut_at_stop(tf.strings.join([rows.data, piece]), piece, rows.stop)
        at = tf.stack([tf.range(tf.size(token)), rows.length], 1)
        return rows._replace(
            ids=tf.tensor_scatter_nd_update(rows.ids, at, token),
            length=rows.length + tf.cast(~ended, tf.int32),
            data=data,
            stopped=ended | found,
        )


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
