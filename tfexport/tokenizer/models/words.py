"""What the models that work word by word share. Each distinct word is tokenized once."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfexport.tokenizer import utf8
from tfexport.tokenizer.description import UNKNOWN, Unknown
from tfexport.tokenizer.flat import (
    assign,
    cut,
    gather_runs,
    lengths_of,
    positions,
    previous,
    row_of,
    scatter,
    splits_of,
    to_bytes,
)
from tfexport.tokenizer.text import Text, Tokens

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

    def __call__(self, text: Text) -> Tokens:
        ids, sizes, splits = self.pieces(text.segments)
        added, rows = (
            tf.gather(splits, tf.searchsorted(text.bounds, at)) for at in (text.added_at, text.rows)
        )
        end = tf.cumsum(sizes)
        return Tokens(assign(ids, added, text.added_ids), rows, end - sizes, end)


def whole_or_else(
    words: tf.Tensor,
    look_up: Callable[[tf.Tensor], tf.Tensor],
    tokenize: Callable[[tf.Tensor], Pieces],
) -> Pieces:
    """Look each distinct word up whole, and tokenize only the misses."""
    distinct, which = tf.unique(words)
    whole = look_up(distinct)
    misses = positions(tf.equal(whole, MISS))
    parts = tokenize(tf.gather(distinct, misses))

    # One run for each distinct word, then one for each miss.
    count = tf.size(distinct)
    run = tf.gather(assign(tf.range(count), misses, count + tf.range(tf.size(misses))), which)
    runs = tf.concat([tf.range(count), count + parts.splits], 0)
    ids, splits = gather_runs(tf.concat([whole, parts.ids], 0), runs, run)
    sizes, _ = gather_runs(tf.concat([tf.strings.length(distinct), parts.sizes], 0), runs, run)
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
