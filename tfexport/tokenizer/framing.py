"""Applies an `InputTemplate` in the graph: truncates texts and puts special tokens round them."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfexport.ops.ragged import Ragged, lengths_of, row_of, select, spans, splits_of
from tfexport.tokenizer.input_template import FIRST, SECOND, InputTemplate


class TokenRows(NamedTuple):
    """Holds the tokens of a batch end to end, with no padding."""

    # Each token's id, `[tokens]`.
    ids: tf.Tensor
    # Each token's segment id, which Transformers calls its token type, `[tokens]`.
    segments: tf.Tensor
    # Where each row starts, and then where the last one ends, `[rows + 1]`.
    splits: tf.Tensor

    @staticmethod
    def from_padded(ids: tf.Tensor, length: tf.Tensor) -> "TokenRows":
        """Returns the first `length`, `[rows]`, of `ids`, `[rows, width]`, all in segment 0."""
        flat = select(ids, tf.sequence_mask(length, tf.shape(ids)[1]))
        return TokenRows(flat, tf.zeros_like(flat), splits_of(length))

    def take(self, indices: tf.Tensor) -> "TokenRows":
        """Returns the rows with these `indices`, `[k]`."""
        starts, ends = tf.gather(self.splits, indices), tf.gather(self.splits, indices + 1)
        ids, segments = (
            tf.gather(values, spans(starts, ends)) for values in (self.ids, self.segments)
        )
        return TokenRows(ids, segments, splits_of(ends - starts))


class FramedTexts:
    """Lays out each row's text, or pair of texts, as a template says.

    `texts` has one or two items, each flat ids, `[tokens]`, and their splits, `[rows + 1]`.
    """

    def __init__(self, template: InputTemplate, texts: Sequence[Ragged]) -> None:
        self._slots = template.single if len(texts) == 1 else template.pair
        room = template.room(len(texts))
        lengths = [lengths_of(splits) for _, splits in texts]
        kept_lengths = _truncated_lengths(template, lengths, room)
        # Whether each row lost tokens, `[rows]`.
        self.truncated = tf.add_n(lengths) > room

        # Every slot of every row is a span of this one vector: the slots' ids, then the texts'.
        self._pool = tf.concat([[slot.id for slot in self._slots], *(ids for ids, _ in texts)], 0)
        text_spans = {}
        base = len(self._slots)
        for slot_id, (ids, splits), size in zip((FIRST, SECOND), texts, kept_lengths, strict=False):
            start = splits[1:] - size if template.truncation_side == "left" else splits[:-1]
            text_spans[slot_id] = base + start, size
            base += tf.size(ids)
        ones = tf.ones_like(lengths[0])
        slot_spans = [
            text_spans[slot.id] if slot.id in text_spans else (ones * index, ones)
            for index, slot in enumerate(self._slots)
        ]
        # Both are `[rows, slots]`.
        self._starts = tf.stack([start for start, _ in slot_spans], 1)
        self._sizes = tf.stack([size for _, size in slot_spans], 1)
        if not template.keeps_suffix:
            remaining = template.length - tf.cumsum(self._sizes, 1, exclusive=True)
            self._sizes = tf.minimum(self._sizes, tf.maximum(remaining, 0))
        # The number of tokens in each row, special tokens included, `[rows]`.
        self.length = tf.reduce_sum(self._sizes, 1)

    def offset_of(self, text: int) -> tf.Tensor:
        """Returns where the text `FIRST` or `SECOND` starts in each row, `[rows]`."""
        slot_index = [slot.id for slot in self._slots].index(text)
        return tf.reduce_sum(self._sizes[:, :slot_index], 1)

    def rows(self, wanted: tf.Tensor) -> TokenRows:
        """Returns the tokens of all rows. A row is empty where `wanted`, `[rows]`, is false."""
        sizes = tf.where(wanted[:, None], self._sizes, 0)
        starts = tf.reshape(self._starts, [-1])
        flat_sizes = tf.reshape(sizes, [-1])
        slot_of_token = row_of(splits_of(flat_sizes)) % len(self._slots)
        return TokenRows(
            tf.gather(self._pool, spans(starts, starts + flat_sizes)),
            tf.gather([slot.segment for slot in self._slots], slot_of_token),
            splits_of(tf.reduce_sum(sizes, 1)),
        )


def _truncated_lengths(
    template: InputTemplate, lengths: list[tf.Tensor], room: int
) -> list[tf.Tensor]:
    """Returns how many tokens each text keeps of `room` in all. Each tensor is `[rows]`."""
    if len(lengths) == 1:
        return [tf.minimum(lengths[0], room)]
    first, second = lengths
    # The first text keeps at least this many tokens if it has them, however long the second is.
    first_share = {
        "round_robin": (room + 1) // 2,
        "waterfall": room,
        "longest_first": (room + tf.cast(first > second, tf.int32)) // 2,
    }[template.truncation]
    first = tf.minimum(first, tf.maximum(first_share, room - second))
    return [first, tf.minimum(second, room - first)]
