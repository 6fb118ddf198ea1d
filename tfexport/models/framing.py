"""Puts a text, or a pair, between a model's special tokens and cuts it to the model's window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import tensorflow as tf

from tfexport.tokenizer.flat import lengths_of, row_of, spans, splits_of

# In a template, these stand where the texts go.
FIRST, SECOND = -1, -2


class Slot(NamedTuple):
    # A token's id, `FIRST` or `SECOND`.
    id: int
    segment: int = 0


class Rows(NamedTuple):
    """All rows' tokens end to end."""

    ids: tf.Tensor
    segments: tf.Tensor
    splits: tf.Tensor


@dataclass(frozen=True)
class Framing:
    window: int
    single: tuple[Slot, ...]
    pair: tuple[Slot, ...] = ()
    # Which text of a pair gives way: KerasHub's two rules, and Transformers'.
    sharing: Literal["round_robin", "waterfall", "longest_first"] = "longest_first"
    # Whether a text that is cut still ends in the suffix.
    keeps_suffix: bool = True
    cuts_start: bool = False
    # KerasHub takes this id for padding even inside a text.
    masked_id: int | None = None
    # What is done to a text before it is tokenized.
    prepare: Callable[[tf.Tensor], tf.Tensor] = tf.identity

    @property
    def prefix(self) -> list[int]:
        ids = [slot.id for slot in self.single]
        return ids[: ids.index(FIRST)]

    @property
    def suffix(self) -> list[int]:
        return [slot.id for slot in self.single[len(self.prefix) + 1 :]]

    def room(self, texts: int) -> int:
        """How many tokens one text, or a pair, may keep."""
        if not self.keeps_suffix:
            return self.window - len(self.prefix)
        return self.window - len(self.single if texts == 1 else self.pair) + texts


class Framed:
    """One text a row or two, each given as flat ids and their splits."""

    def __init__(self, framing: Framing, texts: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> None:
        self._slots = framing.single if len(texts) == 1 else framing.pair
        room = framing.room(len(texts))
        whole = [lengths_of(splits) for _, splits in texts]
        kept = _shares(framing, whole, room)
        self.truncated = tf.add_n(whole) > room

        # Every slot of every row is a run of this one vector.
        self._pool = tf.concat([[slot.id for slot in self._slots], *(ids for ids, _ in texts)], 0)
        runs, base = {}, len(self._slots)
        for slot, (ids, splits), size in zip((FIRST, SECOND), texts, kept, strict=False):
            runs[slot] = base + (splits[1:] - size if framing.cuts_start else splits[:-1]), size
            base += tf.size(ids)
        one = tf.ones_like(whole[0])
        columns = [runs.get(slot.id) or (one * i, one) for i, slot in enumerate(self._slots)]
        self._starts, self._sizes = (tf.stack(part, 1) for part in zip(*columns, strict=True))
        if not framing.keeps_suffix:
            left = framing.window - tf.cumsum(self._sizes, 1, exclusive=True)
            self._sizes = tf.minimum(self._sizes, tf.maximum(left, 0))
        self.length = tf.reduce_sum(self._sizes, 1)

    def rows(self, wanted: tf.Tensor) -> Rows:
        """The framed rows. Those not `wanted` are empty."""
        sizes = tf.where(wanted[:, None], self._sizes, 0)
        starts, runs = tf.reshape(self._starts, [-1]), tf.reshape(sizes, [-1])
        slot = row_of(splits_of(runs)) % len(self._slots)
        return Rows(
            tf.gather(self._pool, spans(starts, starts + runs)),
            tf.gather([slot.segment for slot in self._slots], slot),
            splits_of(tf.reduce_sum(sizes, 1)),
        )


def _shares(framing: Framing, lengths: list[tf.Tensor], room: int) -> list[tf.Tensor]:
    if len(lengths) == 1:
        return [tf.minimum(lengths[0], room)]
    first, second = lengths
    claim = {
        "round_robin": (room + 1) // 2,
        "waterfall": room,
        "longest_first": (room + tf.cast(first > second, tf.int32)) // 2,
    }[framing.sharing]
    first = tf.minimum(first, tf.maximum(claim, room - second))
    return [first, tf.minimum(second, room - first)]
