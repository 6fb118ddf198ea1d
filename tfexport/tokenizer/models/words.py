"""What the models that work word by word share. Each distinct word is tokenized once."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import (
    Runs,
    assign,
    choose,
    cut,
    from_either,
    gather_runs,
    lengths_of,
    positions,
    previous,
    row_of,
    scatter,
    spans,
    splits_of,
    take,
    to_bytes,
)
from tfexport.tokenizer.description import UNKNOWN, Unknown
from tfexport.tokenizer.text import Found, Text

# What a table of whole words gives for a word that it lacks.
MISS = -2


class Pieces(NamedTuple):
    """The tokens of words, end to end. Their sizes in bytes add up to each word's."""

    ids: tf.Tensor
    sizes: tf.Tensor
    splits: tf.Tensor


class WordModel:
    def pieces(self, words: tf.Tensor) -> Pieces:
        """Must give one token, of any id, for the byte that stands for an added token."""
        raise NotImplementedError

    def __call__(self, text: Text) -> Found:
        return found_in(text, self.pieces(text.segments))

    def spans(self, sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        end = tf.cumsum(sizes)
        return end - sizes, end


def found_in(text: Text, pieces: Pieces) -> Found:
    """From the pieces of each segment."""
    ids, sizes, splits = pieces
    added, rows = (
        tf.gather(splits, tf.searchsorted(text.bounds, at)) for at in (text.added_at, text.rows)
    )
    return Found(assign(ids, added, text.added_ids), rows, (sizes,))


class Misses:
    """The distinct words that a table of whole words lacks, and the way back to all the words."""

    def __init__(self, words: tf.Tensor, whole: tf.Tensor) -> None:
        self._at = positions(tf.equal(whole, MISS))
        self.words, self._which = tf.unique(tf.gather(words, self._at))

    def filled(self, whole: tf.Tensor, values: tf.Tensor, splits: tf.Tensor) -> Runs:
        """`whole`, with the run of `values` of each miss in its place, and the splits.

        No run may be empty. Scattering takes less than half the time of gathering.
        """
        values, splits = gather_runs(values, splits, self._which)
        starts = self._at + splits[:-1] - tf.range(tf.size(self._at))
        size = tf.size(whole) + tf.size(values) - tf.size(self._at)
        is_missed = scatter(at := spans(starts, starts + lengths_of(splits)), True, size + 1)
        splits = positions(~is_missed | scatter(starts, True, size + 1))
        found, missed = scatter(splits[:-1], whole, size), scatter(at, values, size)
        return choose(is_missed[:-1], missed, found), splits


def each_once(
    words: tf.Tensor,
    at_sight: Callable[[tf.Tensor], tf.Tensor],
    tokenize: Callable[[tf.Tensor], Pieces],
) -> Pieces:
    """Of the distinct words, tokenizes those to which `at_sight` gives `MISS` and not an id."""
    distinct, which = tf.unique(words)
    missed = positions(tf.equal(whole := at_sight(distinct), MISS))
    parts, each = tokenize(tf.gather(distinct, missed)), tf.range(tf.size(whole))
    which = take(assign(each, missed, tf.size(whole) + tf.range(tf.size(missed))), which)
    (ids, splits), (sizes, _) = (
        from_either((own, each), (others, parts.splits), which)
        for own, others in ((whole, parts.ids), (tf.strings.length(distinct), parts.sizes))
    )
    return Pieces(ids, sizes, splits)


def settle_unknown(words: tf.Tensor, pieces: Pieces, rule: Unknown) -> Pieces:
    """Give real ids to the tokens that are `UNKNOWN`, which may be parts of characters."""
    joined = tf.strings.reduce_join(words)
    data, offsets = to_bytes(joined), splits_of(pieces.sizes)
    unknown = tf.equal(pieces.ids, UNKNOWN)
    opens_word = scatter(pieces.splits, True, tf.size(offsets))[:-1]
    joins = unknown & previous(unknown, False) & ~opens_word
    if not rule.fuses:
        joins &= ~utf8.is_lead(tf.gather(data, offsets[:-1]))
    kept = positions(tf.concat([~joins, [True]], 0))
    ids, unknown = (tf.gather(part, kept[:-1]) for part in (pieces.ids, unknown))
    offsets, splits = tf.gather(offsets, kept), tf.searchsorted(kept, pieces.splits)
    ids, sizes = tf.where(unknown, rule.id, ids), lengths_of(offsets)
    if rule.byte_ids is None:
        return Pieces(ids, sizes, splits)

    if rule.text:
        unknown &= tf.not_equal(cut(joined, offsets), rule.text)
    firsts = splits_of(tf.where(unknown, sizes, 1))
    parent = row_of(firsts)
    at = tf.range(tf.size(parent)) + tf.gather(offsets - firsts, parent)
    byte_ids = tf.gather(rule.byte_ids, tf.cast(tf.gather(data, at), tf.int32))
    is_byte, ids, sizes = (tf.gather(part, parent) for part in (unknown, ids, sizes))
    return Pieces(
        tf.where(is_byte, byte_ids, ids), tf.where(is_byte, 1, sizes), tf.gather(firsts, splits)
    )
