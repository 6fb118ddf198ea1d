"""Tracks the rows of a batch as they generate: their tokens, their text and when they stop."""

from typing import NamedTuple

import tensorflow as tf

from tfexport.models.decoding.sampling import SamplingParams
from tfexport.models.decoding.settings import GenerationSettings
from tfexport.ops.batching.columns import take_rows
from tfexport.tokenizer.detokenizer import Detokenizer
from tfexport.tokenizer.framing import TokenRows

# This byte ends each of a row's stop strings, since no UTF-8 holds it.
STOP_SEPARATOR = b"\xff"


class Completions(NamedTuple):
    """Holds what each row has generated."""

    # The new tokens, padded with 0, `[rows, new tokens]`.
    ids: tf.Tensor
    # How many new tokens each row has, `[rows]`.
    length: tf.Tensor
    # The text's bytes, which may not be valid UTF-8, `[rows]`.
    data: tf.Tensor
    # Whether an end token or a stop string came, `[rows]`.
    stopped: tf.Tensor


class GenerationState(NamedTuple):
    """Holds the rows that are generating. Each tensor is `[rows]`, but for `ids` and the rules."""

    # Where each row belongs in the batch that it was taken from.
    index: tf.Tensor
    # The decoder's prompt and then the completion, `[rows, width]`.
    ids: tf.Tensor
    # How many tokens a row has now, and how many it may have. Both count the prompt.
    length: tf.Tensor
    max_length: tf.Tensor
    # The completion's bytes, with its special tokens, as stop strings are looked for in them.
    output_bytes: tf.Tensor
    # A row's stop strings in one string, each ended by `STOP_SEPARATOR`.
    stop: tf.Tensor
    # Whether an end token or a stop string came.
    stopped: tf.Tensor
    sampling: SamplingParams

    @property
    def is_unfinished(self) -> tf.Tensor:
        """Tells which rows need more tokens, `[rows]`."""
        return ~self.stopped & (self.length < self.max_length)

    def take(self, indices: tf.Tensor) -> "GenerationState":
        """Returns the rows at `indices` `[taken]`."""
        return take_rows(self, indices)

    def put(self, part: "GenerationState", indices: tf.Tensor | None = None) -> "GenerationState":
        """Returns a copy with the rows of `part` at `indices`, or else each at its `index`."""
        if indices is None:
            indices = part.index
        targets = indices[:, None]
        return tf.nest.map_structure(
            lambda column, new: tf.tensor_scatter_nd_update(column, targets, new), self, part
        )


class OutputProcessor:
    """Turns tokens into text and checks for stops, whichever model gives the tokens."""

    def __init__(
        self, settings: GenerationSettings, detokenizer: Detokenizer, is_seq2seq: bool
    ) -> None:
        self._settings = settings
        self._detokenizer = detokenizer
        self.is_seq2seq = is_seq2seq
        self.end_ids = settings.end_ids

    def start(
        self,
        ids: tf.Tensor,
        length: tf.Tensor,
        new_tokens: tf.Tensor,
        stop: tf.Tensor,
        sampling: SamplingParams,
    ) -> tuple[GenerationState, TokenRows | None]:
        """Returns the first state, and the encoder's rows if the model has an encoder.

        `ids` `[rows, tokens]` holds the prompts, and its ids past `length` must be valid too. The
        other tensors are `[rows]`.
        """
        encoder_rows = None
        if self.is_seq2seq:
            encoder_rows = TokenRows.from_padded(ids, length)
            length = tf.ones_like(length)
            ids = length[:, None] * self._settings.start_id
        max_length = length + new_tokens
        width = tf.reduce_max(tf.concat([max_length, [tf.shape(ids)[1]]], 0))
        state = GenerationState(
            index=tf.range(tf.size(length)),
            ids=tf.pad(ids, [[0, 0], [0, width - tf.shape(ids)[1]]]),
            length=length,
            max_length=max_length,
            output_bytes=tf.zeros_like(stop),
            stop=stop,
            stopped=tf.zeros_like(length, tf.bool),
            sampling=sampling,
        )
        return state, encoder_rows

    def append(self, rows: GenerationState, token: tf.Tensor) -> GenerationState:
        """Adds `token` `[rows]` to the rows. An end token stops its row, and is not counted."""
        end_ids = tf.constant(self._settings.end_ids, tf.int32)
        is_end = tf.reduce_any(tf.equal(token[:, None], end_ids), 1)
        new_bytes = tf.where(is_end, "", self._token_bytes(token, rows.length))
        output_bytes = tf.strings.join([rows.output_bytes, new_bytes])
        output_bytes, has_stop = _cut_at_stop(output_bytes, new_bytes, rows.stop)
        next_cell = tf.stack([tf.range(tf.size(token)), rows.length], 1)
        return rows._replace(
            ids=tf.tensor_scatter_nd_update(rows.ids, next_cell, token),
            length=rows.length + tf.cast(~is_end, tf.int32),
            output_bytes=output_bytes,
            stopped=is_end | has_stop,
        )

    def _token_bytes(self, ids: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        """Returns the bytes of the tokens `ids` at `position`. All three have one shape.

        A sequence-to-sequence completion is a text of its own, with no space put before it.
        """
        detokenizer = self._detokenizer
        if not self.is_seq2seq:
            return detokenizer.bytes(ids)
        forced_id = self._settings.forced_first_id
        # The text opens after the decoder's start token, and after the forced one.
        is_first = tf.equal(position, 1 if forced_id is None else 2)
        token_bytes = tf.where(is_first, detokenizer.opening(ids), detokenizer.bytes(ids))
        if forced_id is None:
            return token_bytes
        return tf.where(tf.equal(ids, forced_id), "", token_bytes)

    def completions(self, rows: GenerationState, prompt_length: tf.Tensor) -> Completions:
        """Returns what follows the first `prompt_length` `[rows]` tokens, up to a stop string."""
        num_new = rows.length - prompt_length
        columns = tf.range(tf.maximum(tf.reduce_max(num_new), 0))
        is_kept = columns < num_new[:, None]
        position = tf.where(is_kept, prompt_length[:, None] + columns, 0)
        ids = tf.gather(rows.ids, position, batch_dims=1)

        # Leave out the tokens that lie wholly within the stop string.
        token_sizes = tf.where(is_kept, tf.strings.length(self._token_bytes(ids, position)), 0)
        text_size = tf.strings.length(rows.output_bytes)[:, None]
        was_cut = tf.reduce_sum(token_sizes, 1, keepdims=True) > text_size
        is_kept &= ~was_cut | (tf.cumsum(token_sizes, 1, exclusive=True) < text_size)
        length = tf.reduce_sum(tf.cast(is_kept, tf.int32), 1)
        parts = tf.where(is_kept, tf.gather(self._visible_parts(rows), position, batch_dims=1), "")

        # The last token may reach into the stop string.
        excess = tf.maximum(tf.cumsum(token_sizes, 1) - text_size, 0)
        part_sizes = tf.strings.length(parts) - excess
        parts = tf.strings.substr(parts, tf.zeros_like(part_sizes), tf.maximum(part_sizes, 0))
        text = tf.strings.reduce_join(parts, axis=1)
        return Completions(tf.where(is_kept, ids, 0), length, text, rows.stopped)

    def _visible_parts(self, rows: GenerationState) -> tf.Tensor:
        """Returns each token's bytes `[rows, width]` in a text that skips the special tokens."""
        # The last value is a sentinel for the search, which needs one even if nothing is skipped.
        skipped = tf.constant([*sorted(self._settings.skipped_ids), tf.int32.max])
        nearest = tf.gather(skipped, tf.searchsorted(skipped, tf.reshape(rows.ids, [-1])))
        visible = tf.not_equal(tf.reshape(nearest, tf.shape(rows.ids)), rows.ids)
        if self.is_seq2seq:
            visible &= tf.range(tf.shape(rows.ids)[1]) > 0
        return self._detokenizer.parts(rows.ids, visible)


def _cut_at_stop(
    text: tf.Tensor, new_bytes: tf.Tensor, stops: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each `text` up to its first stop string, and whether it had one. All are `[rows]`.

    It looks only for stop strings that end within `new_bytes`, the text's latest token.
    """
    size = tf.strings.length(text)
    indices, stop, _ = tf.raw_ops.StringSplit(input=stops, delimiter=STOP_SEPARATOR)
    row_of_stop = indices[:, 0]
    stop_size = tf.strings.length(stop)[:, None]
    # How many bytes before the text's end a stop string may end.
    back = tf.range(tf.maximum(tf.reduce_max(tf.strings.length(new_bytes)), 0) + 1)

    # Substr needs a copy of the text for each place that it looks at, so it gets only the end.
    tail_start = tf.maximum(size - tf.maximum(tf.reduce_max(stop_size), 0) - back[-1], 0)
    tails = tf.gather(tf.strings.substr(text, tail_start, size - tail_start), row_of_stop)[:, None]
    starts = tf.maximum(tf.strings.length(tails) - stop_size - back, 0)
    windows = tf.strings.substr(
        tf.broadcast_to(tails, tf.shape(starts)),
        starts,
        tf.broadcast_to(stop_size, tf.shape(starts)),
    )
    starts += tf.gather(tail_start, row_of_stop)[:, None]

    first = tf.reduce_min(tf.where(tf.equal(windows, stop[:, None]), starts, tf.int32.max), 1)
    kept_size = tf.minimum(size, tf.math.unsorted_segment_min(first, row_of_stop, tf.size(size)))
    return tf.strings.substr(text, tf.zeros_like(kept_size), kept_size), kept_size < size
