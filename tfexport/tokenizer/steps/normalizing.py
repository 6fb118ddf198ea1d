"""These steps change characters. Each edits just the places that change."""

import numpy as np
import tensorflow as tf
import tensorflow_text as tf_text

from tfexport.ops import utf8
from tfexport.ops.ragged import (
    Ragged,
    assign,
    between,
    following,
    gather_ragged,
    positions,
    previous,
    scatter,
    select,
    spans,
    splits_of,
)
from tfexport.ops.resources import StoredArray, Table
from tfexport.tokenizer.characters import CODE_POINTS, CodePointTable
from tfexport.tokenizer.description import (
    SHORT_GRAPHEME,
    Charsmap,
    DropBytes,
    MapCharacters,
    Normalize,
    Ranges,
)
from tfexport.tokenizer.re2_syntax import any_of
from tfexport.tokenizer.steps.matching import Matcher
from tfexport.tokenizer.text import Text

# `Normalizer` gives each code point these flags. The first says that it changes even when alone.
_CHANGES = 1
# The character may be reordered or composed with what precedes it, as a combining mark may.
_ATTACHES = 2
# The character is a composite, or the first character of one's decomposition.
_IS_BASE = 4
# The character is a mark that neither changes nor composes. It can only move past other marks.
_ONLY_MOVES = 8
# The rank of every combining mark is below this.
_RANK_LIMIT = 256


def _table(values: dict[int, int], dtype: type = np.int32) -> CodePointTable:
    """Returns a table of these values by code point, with 0 for all others."""
    table: np.ndarray = np.zeros(CODE_POINTS, dtype)
    table[list(values)] = list(values.values())
    return CodePointTable(table)


def _ranges_where(mask: np.ndarray) -> Ranges:
    """Returns the ranges of code points for which `mask`, `[CODE_POINTS]`, is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False))
    return tuple((start, end - 1) for start, end in edges.reshape(-1, 2).tolist())


def _replaced(text: Text, index: tf.Tensor, strings: tf.Tensor, last: tf.Tensor | None) -> Text:
    """Replaces each character whose `index` is not 0 with `strings[index - 1]`.

    `index` and `last` are `[characters]`. If there is `last`, it gives the last character that each
    replacement covers.
    """
    first = positions(index > 0)
    starts = text.content.starts
    last = first if last is None else tf.gather(last, first)
    new = tf.gather(strings, tf.gather(index, first) - 1)
    return text.edit(tf.gather(starts, first), tf.gather(starts, last + 1), new)


class CharacterMapper:
    """Runs `MapCharacters`: replaces single characters by table."""

    def __init__(self, step: MapCharacters) -> None:
        replacements = dict.fromkeys(new for _, new in step.changes)
        index = {new: i for i, new in enumerate(replacements, 1)}
        self._index = _table({point: index[new] for point, new in step.changes})
        self._strings = StoredArray(list(index), tf.string)

    def __call__(self, text: Text) -> Text:
        return _replaced(text, self._index(text.content), self._strings, None)


class CharsmapMapper:
    """Runs `Charsmap`: replaces short graphemes whole, and all else character by character."""

    def __init__(self, step: Charsmap) -> None:
        index = {old: i for i, (old, _) in enumerate(step.replacements, 1)}
        self._of_character = _table({ord(old): i for old, i in index.items() if len(old) == 1})
        self._of_prefix = Table(index, 0)
        self._strings = StoredArray([new for _, new in step.replacements], tf.string)
        self._graphemes = Matcher(step.graphemes)

    def __call__(self, text: Text) -> Text:
        content = text.content
        start, end = self._graphemes(text).spans()
        start, end = (select(at, end - start <= SHORT_GRAPHEME) for at in (start, end))
        # A short grapheme becomes whatever its shortest listed prefix does, and loses the rest.
        grapheme_index = tf.zeros_like(start)
        for size in range(SHORT_GRAPHEME, 0, -1):
            prefix = between(content.joined, start, tf.minimum(start + size, end))
            prefix_index = self._of_prefix.lookup(prefix)
            grapheme_index = tf.where(prefix_index > 0, prefix_index, grapheme_index)
        first, past = (
            tf.searchsorted(content.starts, select(at, grapheme_index > 0)) for at in (start, end)
        )
        index = assign(self._of_character(content), spans(first, past), 0)
        index = assign(index, first, select(grapheme_index, grapheme_index > 0))
        last = assign(tf.range(tf.size(index)), first, past - 1)
        return _replaced(text, index, self._strings, last)


class Normalizer:
    """Runs `Normalize` on the clusters that may change: a character, and all that attach to it.

    ICU only composes. It may know a newer Unicode than the reference, so it sees no character that
    the reference leaves alone. And its own ordering of marks takes quadratic time.
    """

    def __init__(self, step: Normalize) -> None:
        decomposed = dict(step.decompositions)
        ranks = dict(step.ranks)
        self._composes = step.composites is not None
        composites = step.composites or ()
        composing = {ord(part) for point in composites for part in decomposed[point][1:]}
        attaching = ranks.keys() | composing
        attaching |= {point for point, parts in decomposed.items() if ord(parts[0]) in attaching}
        flags = np.zeros(CODE_POINTS, np.uint8)
        flags[list(decomposed.keys() - set(composites))] |= _CHANGES
        flags[list(attaching)] |= _ATTACHES
        flags[list(ranks.keys() - composing - decomposed.keys())] |= _ONLY_MOVES
        bases = [ord(decomposed[point][0]) for point in composites]
        flags[[*composites, *bases]] |= _IS_BASE
        # A text must match this expression for the step to change it.
        self.trigger = any_of(_ranges_where((flags & (_CHANGES | _ATTACHES)) > 0))
        self._flags = CodePointTable(flags)
        self._ranks = _table(ranks)
        # The decompositions are ragged rows. Row 0 is a placeholder for characters that have none.
        self._index = _table({point: i for i, point in enumerate(decomposed, 1)})
        self._parts = tf.constant([0, *map(ord, "".join(decomposed.values()))])
        self._part_splits = splits_of(tf.constant([1, *map(len, decomposed.values())]))

    def __call__(self, text: Text) -> Text:
        flags = self._flags.of_points(text.content.non_ascii[1])
        may_change = tf.reduce_any(tf.bitwise.bitwise_and(flags, _CHANGES | _ATTACHES) > 0)
        return text.only_if(may_change, lambda text: self._normalized(text, flags))

    def _normalized(self, text: Text, flags: tf.Tensor) -> Text:
        """Returns the normalized text. `flags`, `[non_ascii]`, are its non-ASCII characters'."""
        start, end = self._clusters(text, flags)
        old = between(text.content.joined, start, end)
        points, splits = self._decomposed(*utf8.decode(old))
        new = utf8.encode(self._ordered(points, splits), splits)
        if self._composes:
            new = tf_text.normalize_utf8(new, "NFC")
        differs = tf.not_equal(old, new)
        edits = [select(part, differs) for part in (start, end, new)]
        # Text that stays the same keeps its decoded characters for the next step.
        return text.only_if(tf.reduce_any(differs), lambda text: text.edit(*edits))

    def _clusters(self, text: Text, flags: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the byte offsets at which the clusters start and end, both `[clusters]`."""
        changes, attaches, may_be_base, only_moves = (
            tf.bitwise.bitwise_and(flags, flag) > 0
            for flag in (_CHANGES, _ATTACHES, _IS_BASE, _ONLY_MOVES)
        )
        # Most of Thai's and Arabic's marks stand alone, and so have no other mark to move past.
        attaches &= ~only_moves | previous(changes | attaches, False) | following(attaches, False)
        # A base that is not right before its mark becomes a cluster of its own, and stays the same.
        members = positions(changes | attaches | (may_be_base & following(attaches, False)))
        start, points, attaches = (
            tf.gather(x, members) for x in (*text.content.non_ascii, attaches)
        )
        end = start + utf8.size_in_bytes(points)

        # Nothing attaches across the start of a segment.
        attaches &= tf.not_equal(tf.gather(text.bounds, tf.searchsorted(text.bounds, start)), start)
        continues = attaches & tf.equal(start, previous(end, -1))
        # An ASCII base is not among the members, so the cluster grows by a byte to take it in.
        follows_ascii = tf.gather(text.content.data, tf.maximum(start - 1, 0)) < utf8.ASCII_END
        start -= tf.cast(attaches & follows_ascii & self._composes, tf.int32)
        return select(start, ~continues), select(end, ~following(continues, False))

    def _decomposed(self, points: tf.Tensor, splits: tf.Tensor) -> Ragged:
        """Returns ragged rows of code points, a row a cluster, with each character decomposed."""
        index = self._index.of_points(points)
        parts, part_splits = gather_ragged(self._parts, self._part_splits, index)
        undecomposed = positions(tf.equal(index, 0))
        parts = assign(parts, tf.gather(part_splits, undecomposed), tf.gather(points, undecomposed))
        return parts, tf.gather(part_splits, splits)

    def _ordered(self, points: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        """Returns `points`, `[characters]`, with each run of combining marks in canonical order."""
        rank = self._ranks.of_points(points)
        starts_run = tf.equal(rank, 0) | scatter(splits[:-1], True, tf.size(points))
        marks = positions(rank > 0)
        key = tf.cumsum(tf.cast(starts_run, tf.int64)) * _RANK_LIMIT + tf.cast(rank, tf.int64)
        order = tf.argsort(tf.gather(key, marks), stable=True)
        return assign(points, marks, tf.gather(points, tf.gather(marks, order)))


class ByteDropper:
    """Runs `DropBytes`: removes certain bytes wherever they stand."""

    def __init__(self, step: DropBytes) -> None:
        self._is_dropped = tf.constant([byte in step.dropped for byte in range(256)])

    def __call__(self, text: Text) -> Text:
        at = positions(tf.gather(self._is_dropped, tf.cast(text.content.data, tf.int32)))
        return text.edit(at, at + 1, "")
