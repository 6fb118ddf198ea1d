"""The models that work word by word share this code, which tokenizes each distinct word once."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import (
    Ragged,
    assign,
    choose,
    cut,
    gather_from_two,
    gather_ragged,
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
from tfexport.tokenizer.text import ModelTokens, Text

# A lookup of whole words gives this for a word that it lacks.
MISS = -2


class WordTokens(NamedTuple):
    """These are the tokens of several words, end to end."""

    # Each token's id, `[tokens]`.
    ids: tf.Tensor
    # Each token's size in bytes, `[tokens]`. Those of a word add up to the word's size.
    sizes: tf.Tensor
    # Where each word's tokens start, and then where the last word's end, `[words + 1]`.
    splits: tf.Tensor


class WordModel:
    """This is the base of the models that take each segment of a `Text` as a word."""

    def tokenize_words(self, words: tf.Tensor) -> WordTokens:
        """Returns the tokens of `words`, `[words]`.

        The byte that stands for an added token must become one token, of any id.
        """
        raise NotImplementedError

    def __call__(self, text: Text) -> ModelTokens:
        """Returns the ids, `[tokens]`, their row splits, `[rows + 1]`, and what `spans` takes."""
        return group_by_row(text, self.tokenize_words(text.segments))

    def spans(self, sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the bytes of the text at which tokens start and end. All are `[tokens]`."""
        end = tf.cumsum(sizes)
        return end - sizes, end


def group_by_row(text: Text, tokens: WordTokens) -> ModelTokens:
    """Regroups the tokens of the text's segments by row, and gives added tokens their ids.

    The result holds the ids, `[tokens]`, the row splits, `[rows + 1]`, and the sizes, `[tokens]`.
    """

    def token_at(byte_offsets: tf.Tensor) -> tf.Tensor:
        return tf.gather(tokens.splits, tf.searchsorted(text.bounds, byte_offsets))

    added_at = token_at(text.added_at)
    row_splits = token_at(text.rows)
    return ModelTokens(assign(tokens.ids, added_at, text.added_ids), row_splits, (tokens.sizes,))


class Misses:
    """These are the distinct words that a lookup of whole words lacks, and where each one stood."""

    def __init__(self, words: tf.Tensor, looked_up: tf.Tensor) -> None:
        """`looked_up` holds the token of each of the `words`, or `MISS`. Both are `[words]`."""
        self._positions = positions(tf.equal(looked_up, MISS))
        self.words, self._distinct_index = tf.unique(tf.gather(words, self._positions))

    def fill_in(self, looked_up: tf.Tensor, tokens: tf.Tensor, splits: tf.Tensor) -> Ragged:
        """Replaces each `MISS` in `looked_up`, `[words]`, with that word's tokens.

        `tokens`, `[tokens of misses]`, and `splits`, `[distinct misses + 1]`, are those of
        `self.words`, each of which must have at least one token. Returns the tokens of all the
        words, `[tokens]`, and their splits, `[words + 1]`.
        """
        # Scattering takes less than half the time of gathering.
        tokens, splits = gather_ragged(tokens, splits, self._distinct_index)
        starts = self._positions + splits[:-1] - tf.range(tf.size(self._positions))
        size = tf.size(looked_up) + tf.size(tokens) - tf.size(self._positions)
        targets = spans(starts, starts + lengths_of(splits))
        is_from_miss = scatter(targets, True, size + 1)
        word_splits = positions(~is_from_miss | scatter(starts, True, size + 1))
        from_hits = scatter(word_splits[:-1], looked_up, size)
        from_misses = scatter(targets, tokens, size)
        return choose(is_from_miss[:-1], from_misses, from_hits), word_splits


def tokenize_distinct(
    words: tf.Tensor,
    look_up: Callable[[tf.Tensor], tf.Tensor],
    tokenize: Callable[[tf.Tensor], WordTokens],
) -> WordTokens:
    """Returns the tokens of `words`, `[words]`, and does the work once for each distinct word.

    `look_up` gives each word either its only id or `MISS`. `tokenize` is called on the misses.
    """
    distinct, distinct_index = tf.unique(words)
    looked_up = look_up(distinct)
    missed = positions(tf.equal(looked_up, MISS))
    of_misses = tokenize(tf.gather(distinct, missed))
    # The runs to choose from are one token for each distinct word, then the tokens of each miss.
    indices = tf.range(tf.size(looked_up))
    run_of_distinct = assign(indices, missed, tf.size(looked_up) + tf.range(tf.size(missed)))
    run_of_word = take(run_of_distinct, distinct_index)
    ids, splits = gather_from_two(
        (looked_up, indices), (of_misses.ids, of_misses.splits), run_of_word
    )
    sizes, _ = gather_from_two(
        (tf.strings.length(distinct), indices), (of_misses.sizes, of_misses.splits), run_of_word
    )
    return WordTokens(ids, sizes, splits)


def resolve_unknown(words: tf.Tensor, tokens: WordTokens, rule: Unknown) -> WordTokens:
    """Gives real ids to the `UNKNOWN` tokens of `words`, `[words]`.

    Such tokens may be parts of characters. They are first joined into whole characters, or into
    whole runs if the rule fuses them, so the number of tokens may change.
    """
    joined = tf.strings.reduce_join(words)
    data = to_bytes(joined)
    offsets = splits_of(tokens.sizes)
    is_unknown = tf.equal(tokens.ids, UNKNOWN)
    starts_word = scatter(tokens.splits, True, tf.size(offsets))[:-1]
    joins_previous = is_unknown & previous(is_unknown, False) & ~starts_word
    if not rule.fuses:
        joins_previous &= ~utf8.is_lead(tf.gather(data, offsets[:-1]))
    kept = positions(tf.concat([~joins_previous, [True]], 0))
    ids = tf.gather(tokens.ids, kept[:-1])
    is_unknown = tf.gather(is_unknown, kept[:-1])
    offsets = tf.gather(offsets, kept)
    splits = tf.searchsorted(kept, tokens.splits)
    ids = tf.where(is_unknown, rule.id, ids)
    sizes = lengths_of(offsets)
    if rule.byte_ids is None:
        return WordTokens(ids, sizes, splits)

    # With byte fallback, an unknown token becomes one token for each of its bytes.
    if rule.text:
        is_unknown &= tf.not_equal(cut(joined, offsets), rule.text)
    expanded_splits = splits_of(tf.where(is_unknown, sizes, 1))
    parent = row_of(expanded_splits)
    byte_offsets = tf.range(tf.size(parent)) + tf.gather(offsets - expanded_splits, parent)
    byte_ids = tf.gather(rule.byte_ids, tf.cast(tf.gather(data, byte_offsets), tf.int32))
    is_byte = tf.gather(is_unknown, parent)
    return WordTokens(
        tf.where(is_byte, byte_ids, tf.gather(ids, parent)),
        tf.where(is_byte, 1, tf.gather(sizes, parent)),
        tf.gather(expanded_splits, splits),
    )
