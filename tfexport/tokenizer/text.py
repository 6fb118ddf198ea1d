"""Holds a batch on its way through a tokenizer, with the edits that lead back to the input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfexport.ops.ragged import between, cut, distinct, positions, splits_of, take, with_cuts
from tfexport.tokenizer.characters import Content


class Tokens(NamedTuple):
    """Holds the tokens of a batch end to end, with the bytes that each covers."""

    # Each token's id, `[tokens]`.
    ids: tf.Tensor
    # Where each row starts, and then where the last one ends, `[rows + 1]`.
    splits: tf.Tensor
    # The byte offsets at which each token starts and ends, both `[tokens]`.
    start: tf.Tensor
    end: tf.Tensor


class ModelTokens(NamedTuple):
    """Holds what a tokenizer's model returns: ids, `[tokens]`, and splits, `[rows + 1]`."""

    ids: tf.Tensor
    splits: tf.Tensor
    # The arguments from which the model's `spans` computes each token's offsets.
    extents: tuple[tf.Tensor, ...]


class Edit(NamedTuple):
    """Records replaced spans in order, as byte offsets before and after. Each is `[spans]`."""

    old_start: tf.Tensor
    old_end: tf.Tensor
    new_start: tf.Tensor
    new_end: tf.Tensor

    @classmethod
    def empty(cls) -> Self:
        """Returns an edit that replaces nothing."""
        no_spans = tf.zeros([0], tf.int32)
        return cls(no_spans, no_spans, no_spans, no_spans)

    def undo(self, start: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Maps spans of the new text to the old text. All offsets are `[tokens]`.

        A span that overlaps a replacement grows to cover all that was replaced.
        """
        old_start, old_end, _, new_end = (tf.concat([[0], part], 0) for part in self)
        # With the zeros put first, this indexes the last replacement that starts at or before it.
        last = tf.searchsorted(self.new_start, start, side="right")
        past = start - tf.gather(new_end, last)
        start = tf.where(past < 0, tf.gather(old_start, last), tf.gather(old_end, last) + past)
        last = tf.searchsorted(self.new_start, end)
        end = tf.gather(old_end, last) + tf.maximum(end - tf.gather(new_end, last), 0)
        return start, tf.maximum(start, end)


@dataclass(frozen=True)
class Text:
    """Holds a batch's text, split into segments, of which none is empty.

    Steps work within a segment, and a model takes each segment as a word.
    """

    content: Content
    # The byte offset at which each segment starts, and then the text's end, `[segments + 1]`.
    bounds: tf.Tensor
    # The byte offset at which each row starts, and then the text's end, `[rows + 1]`.
    rows: tf.Tensor
    # The offset and id of each added token, both `[added]`. Each is a segment of one byte.
    added_at: tf.Tensor
    added_ids: tf.Tensor
    # The edits so far, oldest first. Undoing them gives offsets in the caller's text.
    edits: tuple[Edit, ...] = ()

    @classmethod
    def of(cls, rows: tf.Tensor) -> Self:
        """Returns the strings `rows`, `[rows]`, with each one that is not empty as a segment."""
        splits = splits_of(tf.strings.length(rows))
        empty = tf.zeros([0], tf.int32)
        return cls(Content(tf.strings.reduce_join(rows)), distinct(splits), splits, empty, empty)

    @property
    def segments(self) -> tf.Tensor:
        """Returns the segments as strings, `[segments]`."""
        return cut(self.content.joined, self.bounds)

    def split_at(self, bounds: tf.Tensor) -> Self:
        """Returns the text with new `bounds`, `[segments + 1]`, which include the present ones."""
        return replace(self, bounds=bounds)

    def cut_before(self, is_cut: tf.Tensor) -> Self:
        """Returns the text with a further bound before each byte that `is_cut`, `[bytes]`."""
        return self.split_at(with_cuts(self.bounds, is_cut))

    def without(self, is_removed: tf.Tensor) -> Self:
        """Returns the text without the segments for which `is_removed`, `[segments]`, is true.

        This takes less time than `edit` would.
        """
        starts, ends = self.bounds[:-1], self.bounds[1:]
        moved = splits_of((ends - starts) * tf.cast(~is_removed, tf.int32))
        kept, removed = positions(~is_removed), positions(is_removed)
        segments = between(self.content.joined, take(starts, kept), take(ends, kept))
        rows, added_at = (
            take(moved, tf.searchsorted(self.bounds, at)) for at in (self.rows, self.added_at)
        )
        edit = Edit(*(take(at, removed) for at in (starts, ends, moved, moved)))
        return replace(
            self,
            content=Content(tf.strings.reduce_join(segments)),
            bounds=distinct(moved),
            rows=rows,
            added_at=added_at,
            edits=(*self.edits, edit),
        )

    def edit(self, starts: tf.Tensor, ends: tf.Tensor, new: tf.Tensor | bytes | str) -> Self:
        """Returns the text with each span replaced by `new`, which is one string or `[spans]`.

        `starts` and `ends` are `[spans]`. The spans are in order, and cross no bound. An insertion
        joins the segment that follows it.
        """
        new = tf.broadcast_to(new, tf.shape(starts))
        old = self.content
        kept = between(old.joined, tf.concat([[0], ends], 0), tf.concat([starts, [old.size]], 0))
        interleaved = tf.stack([kept, tf.concat([new, [""]], 0)], 1)
        joined = tf.strings.reduce_join(tf.reshape(interleaved, [-1]))
        # How many bytes the text has gained before each span, and then in all.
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
        """Applies `step` if the scalar `is_needed` is true.

        Use this for a step that most batches can skip, since it would leave them as they are.
        """
        views = self.content.views
        new_edits: list[Edit] = []

        def outputs_of(text: Text, edits: list[Edit]) -> tuple[Any, ...]:
            built = {name: getattr(text.content, name) for name in views}
            fields = text.bounds, text.rows, text.added_at, text.added_ids
            return text.content.joined, built, fields, edits

        def taken() -> tuple[Any, ...]:
            text = step(replace(self, content=self.content.copy(), edits=()))
            new_edits.extend(text.edits)
            return outputs_of(text, new_edits)

        def skipped() -> tuple[Any, ...]:
            # Both branches must return as many edits. `tf.cond` has traced `taken` by now.
            return outputs_of(self, [Edit.empty() for _ in new_edits])

        joined, built, fields, edits = tf.cond(is_needed, taken, skipped)
        bounds, rows, added_at, added_ids = fields
        content = Content(joined, **built)
        return type(self)(content, bounds, rows, added_at, added_ids, (*self.edits, *edits))


# A compiled step of a tokenizer, such as a normalizer or a split.
TextStep = Callable[[Text], Text]
