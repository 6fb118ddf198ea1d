"""The rows of a batch as they generate: their tokens, their text and when they stop."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.decoding.sampling import Sampling
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.ops.batching.columns import take_rows
from tfexport.tokenizer.detokenizer import Detokenizer
from tfexport.tokenizer.framing import TokenRows

# It ends each of a row's stop strings, since no UTF-8 holds it.
STOP_SEPARATOR = b"\xff"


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
    # The completion's bytes, with its special tokens, as stop strings are looked for in them.
    data: tf.Tensor
    stop: tf.Tensor
    stopped: tf.Tensor
    sampling: Sampling

    @property
    def running(self) -> tf.Tensor:
        return ~self.stopped & (self.length < self.limit)

    def take(self, which: tf.Tensor) -> "GenerationState":
        return take_rows(self, which)

    def put(self, part: "GenerationState", places: tf.Tensor | None = None) -> "GenerationState":
        """By default, each row of `part` goes to its `index`."""
        at = (part.index if places is None else places)[:, None]
        return tf.nest.map_structure(
            lambda whole, new: tf.tensor_scatter_nd_update(whole, at, new), self, part
        )


class Transcriber:
    """Keeps the `GenerationState`, whichever model gives the tokens."""

    def __init__(
        self, settings: GenerationSettings, detokenizer: Detokenizer, is_seq2seq: bool
    ) -> None:
        self._settings, self._detokenizer, self.is_seq2seq = settings, detokenizer, is_seq2seq
        self.forced_id = settings.forced_first_id

    def start(
        self,
        ids: tf.Tensor,
        length: tf.Tensor,
        new_tokens: tf.Tensor,
        stop: tf.Tensor,
        sampling: Sampling,
    ) -> tuple[GenerationState, TokenRows | None]:
        """Also gives the encoder's rows, if the model has one. Ids past `length` must be valid."""
        source = None
        if self.is_seq2seq:
            source, length = TokenRows.from_padded(ids, length), tf.ones_like(length)
            ids = length[:, None] * self._settings.start_id
        limit = length + new_tokens
        width = tf.reduce_max(tf.concat([limit, [tf.shape(ids)[1]]], 0))
        ids = tf.pad(ids, [[0, 0], [0, width - tf.shape(ids)[1]]])
        index, stopped = tf.range(tf.size(length)), tf.zeros_like(length, tf.bool)
        data = tf.zeros_like(stop)
        return GenerationState(index, ids, length, limit, data, stop, stopped, sampling), source

    def advance(self, rows: GenerationState, token: tf.Tensor) -> GenerationState:
        end_ids = tf.constant(self._settings.end_ids, tf.int32)
        ended = tf.reduce_any(tf.equal(token[:, None], end_ids), 1)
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
        if not self.is_seq2seq:
            return self._detokenizer.bytes(ids)
        forced = self.forced_id
        opens = tf.equal(at, 1 if forced is None else 2)
        data = tf.where(opens, self._detokenizer.opening(ids), self._detokenizer.bytes(ids))
        return data if forced is None else tf.where(tf.equal(ids, forced), "", data)

    def completions(self, rows: GenerationState, start: tf.Tensor) -> Completions:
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
        parts = tf.where(inside, tf.gather(self._visible_parts(rows), at, batch_dims=1), "")
        # The last token may reach into the stop string.
        kept = tf.strings.length(parts) - tf.maximum(tf.cumsum(sizes, 1) - size, 0)
        parts = tf.strings.substr(parts, tf.zeros_like(kept), tf.maximum(kept, 0))
        data = tf.strings.reduce_join(parts, axis=1)
        return Completions(tf.where(inside, ids, 0), length, data, rows.stopped)

    def _visible_parts(self, rows: GenerationState) -> tf.Tensor:
        """Returns each token's bytes `[rows, T]` in a text that skips the special ones."""
        skipped = self._settings.skipped_ids
        # The end is a fence for the search, which needs a value even if nothing is skipped.
        table = tf.constant([*sorted(skipped), tf.int32.max])
        places = tf.searchsorted(table, tf.reshape(rows.ids, [-1]))
        visible = tf.not_equal(tf.reshape(tf.gather(table, places), tf.shape(rows.ids)), rows.ids)
        if self.is_seq2seq:
            visible &= tf.range(tf.shape(rows.ids)[1]) > 0
        return self._detokenizer.parts(rows.ids, visible)


def _cut_at_stop(
    data: tf.Tensor, piece: tf.Tensor, stops: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Look for each row's stop strings where they would end in the newest piece, and cut there."""
    size = tf.strings.length(data)
    places, stop, _ = tf.raw_ops.StringSplit(input=stops, delimiter=STOP_SEPARATOR)
    row, own_size = places[:, 0], tf.strings.length(stop)[:, None]
    back = tf.range(tf.maximum(tf.reduce_max(tf.strings.length(piece)), 0) + 1)
    # Substr needs a copy of the text for each place that it looks at, so it gets only the end.
    skipped = tf.maximum(size - tf.maximum(tf.reduce_max(own_size), 0) - back[-1], 0)
    tails = tf.gather(tf.strings.substr(data, skipped, size - skipped), row)[:, None]
    starts = tf.maximum(tf.strings.length(tails) - own_size - back, 0)
    windows = tf.strings.substr(
        tf.broadcast_to(tails, tf.shape(starts)),
        starts,
        tf.broadcast_to(own_size, tf.shape(starts)),
    )
    starts += tf.gather(skipped, row)[:, None]
    first = tf.reduce_min(tf.where(tf.equal(windows, stop[:, None]), starts, tf.int32.max), 1)
    kept = tf.minimum(size, tf.math.unsorted_segment_min(first, row, tf.size(size)))
    return tf.strings.substr(data, tf.zeros_like(kept), kept), kept < size
