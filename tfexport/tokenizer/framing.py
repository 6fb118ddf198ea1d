"""An `InputTemplate` applied in the graph."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfexport.ops.ragged import Runs, lengths_of, row_of, select, spans, splits_of
from tfexport.tokenizer.input_template import FIRST, SECOND, InputTemplate


class TokenRows(NamedTuple):
    """All rows' tokens end to end, and where each row starts."""

    ids: tf.Tensor
    segments: tf.Tensor
    splits: tf.Tensor

    @staticmethod
    def from_padded(ids: tf.Tensor, length: tf.Tensor) -> "TokenRows":
        flat = select(ids, tf.sequence_mask(length, tf.shape(ids)[1]))
        return TokenRows(flat, tf.zeros_like(flat), splits_of(length))

    def take(self, which: tf.Tensor) -> "TokenRows":
        starts, ends = tf.gather(self.splits, which), tf.gather(self.splits, which + 1)
        ids, segments = (tf.gather(values, spans(starts, ends)) for values in self[:2])
        return TokenRows(ids, segments, splits_of(ends - starts))


class Templated:
    """One text a row or two, each given as flat ids and their splits, framed and cut."""

    def __init__(self, template: InputTemplate, texts: Sequence[Runs]) -> None:
        self._slots = template.single if len(texts) == 1 else template.pair
        room = template.room(len(texts))
        whole = [lengths_of(splits) for _, splits in texts]
        kept = _shares(template, whole, room)
        self.truncated = tf.add_n(whole) > room

        # Every slot of every row is a run of this one vector.
        self._pool = tf.concat([[slot.id for slot in self._slots], *(ids for ids, _ in texts)], 0)
        runs, base = {}, len(self._slots)
        for slot, (ids, splits), size in zip((FIRST, SECOND), texts, kept, strict=False):
            start = splits[1:] - size if template.truncation_side == "left" else splits[:-1]
            runs[slot] = base + start, size
            base += tf.size(ids)
        one = tf.ones_like(whole[0])
        columns = [runs.get(slot.id) or (one * i, one) for i, slot in enumerate(self._slots)]
        self._starts, self._sizes = (tf.stack(part, 1) for part in zip(*columns, strict=True))
        if not template.keeps_suffix:
            left = template.length - tf.cumsum(self._sizes, 1, exclusive=True)
            self._sizes = tf.minimum(self._sizes, tf.maximum(left, 0))
        self.length = tf.reduce_sum(self._sizes, 1)

    def offset_of(self, text: int) -> tf.Tensor:
        """Where `FIRST` or `SECOND` starts in each row."""
        return tf.reduce_sum(self._sizes[:, : [slot.id for slot in self._slots].index(text)], 1)

    def rows(self, wanted: tf.Tensor) -> TokenRows:
        """Those not `wanted` are empty."""
        sizes = tf.where(wanted[:, None], self._sizes, 0)
        starts, runs = tf.reshape(self._starts, [-1]), tf.reshape(sizes, [-1])
        slot = row_of(splits_of(runs)) % len(self._slots)
        return TokenRows(
            tf.gather(self._pool, spans(starts, starts + runs)),
            tf.gather([slot.segment for slot in self._slots], slot),
            splits_of(tf.reduce_sum(sizes, 1)),
        )


def _shares(template: InputTemplate, lengths: list[tf.Tensor], room: int) -> list[tf.Tensor]:
    if len(lengths) == 1:
        return [tf.minimum(lengths[0], room)]
    first, second = lengths
    claim = {
        "round_robin": (room + 1) // 2,
        "waterfall": room,
        "longest_first": (room + tf.cast(first > second, tf.int32)) // 2,
    }[template.truncation]
    first = tf.minimum(first, tf.maximum(claim, room - second))
    return [first, tf.minimum(second, room - first)]
