"""A batch on its way to a model: its bytes, its segments, and the way back to the caller's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfexport.ops.ragged import between, cut, distinct, positions, splits_of, take, with_cuts
from tfexport.tokenizer.characters import Content


class Tokens(NamedTuple):
    """All rows' tokens end to end, where each row's start, and the bytes that each covers."""

    ids: tf.Tensor
    splits: tf.Tensor
    start: tf.Tensor
    end: tf.Tensor


class Found(NamedTuple):
    """A model's tokens, where each row's start, and what it needs to tell their bytes."""

    ids: tf.Tensor
    splits: tf.Tensor
    extents: tuple[tf.Tensor, ...]


class Edit(NamedTuple):
    """Spans that were replaced, in order, before and after."""

    old_start: tf.Tensor
    old_end: tf.Tensor
    new_start: tf.Tensor
    new_end: tf.Tensor

    def undo(self, start: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Spans of the new text in the old. One that enters a replacement takes in all of it."""
        old_start, old_end, _, new_end = (tf.concat([[0], part], 0) for part in self)
        last = tf.searchsorted(self.new_start, start, side="right")
        past = start - tf.gather(new_end, last)
        start = tf.where(past < 0, tf.gather(old_start, last), tf.gather(old_end, last) + past)
        last = tf.searchsorted(self.new_start, end)
        end = tf.gather(old_end, last) + tf.maximum(end - tf.gather(new_end, last), 0)
        return start, tf.maximum(start, end)


@dataclass(frozen=True)
class Text:
    """Steps work within a segment, and a model takes each as a word. None is empty."""

    content: Content
    # Byte offsets where segments and rows start, and then where the last one ends.
    bounds: tf.Tensor
    rows: tf.Tensor
    # Where each added token stands, as a segment of one byte, and its id.
    added_at: tf.Tensor
    added_ids: tf.Tensor
    edits: tuple[Edit, ...] = ()

    @classmethod
    def of(cls, rows: tf.Tensor) -> Self:
        splits, none = splits_of(tf.strings.length(rows)), tf.zeros([0], tf.int32)
        return cls(Content(tf.strings.reduce_join(rows)), distinct(splits), splits, none, none)

    @property
    def segments(self) -> tf.Tensor:
        return cut(self.content.joined, self.bounds)

    def split_at(self, bounds: tf.Tensor) -> Self:
        """`bounds` must hold the present ones."""
        return replace(self, bounds=bounds)

    def cut_before(self, is_cut: tf.Tensor) -> Self:
        """With more bounds: `is_cut` has an entry for each byte."""
        return self.split_at(with_cuts(self.bounds, is_cut))

    def without(self, is_removed: tf.Tensor) -> Self:
        """Leaves out whole segments, in less time than `edit` would take."""
        starts, ends = self.bounds[:-1], self.bounds[1:]
        moved = splits_of((ends - starts) * tf.cast(~is_removed, tf.int32))
        kept, gone = positions(~is_removed), positions(is_removed)
        segments = between(self.content.joined, take(starts, kept), take(ends, kept))
        rows, added_at = (
            take(moved, tf.searchsorted(self.bounds, at)) for at in (self.rows, self.added_at)
        )
        edit = Edit(*(take(at, gone) for at in (starts, ends, moved, moved)))
        return replace(
            self,
            content=Content(tf.strings.reduce_join(segments)),
            bounds=distinct(moved),
            rows=rows,
            added_at=added_at,
            edits=(*self.edits, edit),
        )

    def edit(self, starts: tf.Tensor, ends: tf.Tensor, new: tf.Tensor | bytes | str) -> Self:
        """Replace spans, which are in order and cross no bound. An insertion joins what follows."""
        new = tf.broadcast_to(new, tf.shape(starts))
        old = self.content
        kept = between(old.joined, tf.concat([[0], ends], 0), tf.concat([starts, [old.size]], 0))
        in_turn = tf.stack([kept, tf.concat([new, [""]], 0)], 1)
        joined = tf.strings.reduce_join(tf.reshape(in_turn, [-1]))
        growth = splits_of(tf.strings.length(new) - (ends - starts))

        def moved(offsets: tf.Tensor) -> tf.Tensor:
            return offsets + tf.gather(growth, tf.searchsorted(starts, offsets))

        return replace(
            self,
            content=Content(joined),
            bounds=distinct(moved(self.bounds)),
            rows=moved(self.rows),
            added_at=moved(self.added_at),
            edits=(*self.edits, Edit(starts, ends, starts + growth[:-1], ends + growth[1:])),
        )

    def only_if(self, is_needed: tf.Tensor, step: Callable[[Self], Self]) -> Self:
        """Take a step that most batches can skip, since it would leave them as they are."""
        views = self.content.views
        new_edits: list[Edit] = []

        def parts(text: Text, edits: list[Edit]) -> tuple[Any, ...]:
            built = {name: getattr(text.content, name) for name in views}
            places = text.bounds, text.rows, text.added_at, text.added_ids
            return text.content.joined, built, places, edits

        def taken() -> tuple[Any, ...]:
            text = step(replace(self, content=self.content.copy(), edits=()))
            new_edits.extend(text.edits)
            return parts(text, new_edits)

        def skipped() -> tuple[Any, ...]:
            return parts(self, [Edit(*[tf.zeros([0], tf.int32)] * 4) for _ in new_edits])

        joined, built, (bounds, rows, at, ids), edits = tf.cond(is_needed, taken, skipped)
        return type(self)(Content(joined, **built), bounds, rows, at, ids, (*self.edits, *edits))
