"""A description as stock TensorFlow ops.

The graph holds no mutable state, so any number of threads may run it. Rows must be valid UTF-8:
callers check that first, because they differ in how they report it.
"""

from typing import NamedTuple

import tensorflow as tf

from tfexport.tokenizer.description import Description
from tfexport.tokenizer.flat import assign, positions, row_of, spans, splits_of, to_bytes
from tfexport.tokenizer.merging import Merger
from tfexport.tokenizer.segments import segment
from tfexport.tokenizer.spelling import Spelling
from tfexport.tokenizer.splitting import Splitter


class Tokens(NamedTuple):
    """All rows' tokens end to end. `start` and `end` are byte offsets into each token's row."""

    ids: tf.Tensor
    splits: tf.Tensor
    start: tf.Tensor
    end: tf.Tensor


class GraphTokenizer:
    def __init__(self, description: Description, beside: "GraphTokenizer | None" = None) -> None:
        """Compile `description`, sharing the tables of `beside` if the vocabularies are equal."""
        self.description = description
        self._splitter = Splitter(description.splits)
        self._merger: Merger
        self.spelling: Spelling
        if beside and beside.description.vocabulary == description.vocabulary:
            self._merger, self.spelling = beside._merger, beside.spelling
        else:
            self._merger = Merger(description.vocabulary)
            self.spelling = Spelling(description.vocabulary)
        self._traced = tf.function(self._encode, autograph=False)

    @property
    def resources(self) -> list[object]:
        """What a SavedModel must track."""
        return self._merger.resources

    def encode(self, rows: tf.Tensor, parse_special: bool = True) -> Tokens:
        """Tokenize `string[B]`. The runtime prunes the offsets where they go unused."""
        tokens = self._traced.get_concrete_function(tf.TensorSpec([None], tf.string), parse_special)
        return tokens(rows)

    def _encode(self, rows: tf.Tensor, parse_special: bool) -> Tokens:
        segments = segment(rows, self.description, parse_special)
        joined = tf.strings.reduce_join(segments.text)
        data = to_bytes(joined)
        size = tf.size(data)
        bounds = splits_of(tf.strings.length(segments.text))
        row_bounds = tf.gather(bounds, tf.searchsorted(segments.row, tf.range(tf.size(rows) + 1)))
        added = positions(segments.is_added)
        added_start, added_end = tf.gather(bounds, added), tf.gather(bounds, added + 1)

        cuts = assign(tf.zeros([size + 1], tf.bool), bounds, True)[:-1]
        cuts = self._splitter(data, cuts, rows, row_bounds) | self._merger.safe_cuts(data)
        starts = positions(assign(cuts, spans(added_start + 1, added_end), False))
        lengths = tf.concat([starts, [size]], 0)[1:] - starts
        ids, word_splits = self._merger(
            tf.strings.substr(joined, starts, lengths), tf.searchsorted(starts, added_start)
        )
        splits = tf.gather(word_splits, tf.searchsorted(starts, row_bounds))

        # The id of a missing byte spells nothing, but covers one byte.
        covered = tf.maximum(self.spelling.lengths(ids), 1)
        end = tf.cumsum(covered)
        start = end - covered
        if (kept := self._merger.kept(data)) is not None:
            remaining = positions(assign(kept, spans(added_start, added_end), True))
            start, end = tf.gather(remaining, start), tf.gather(remaining, end - 1) + 1
        if self.description.prefix_space != "none":
            inserted = tf.gather(bounds, positions(segments.is_prefixed))
            start, end, row_bounds = (
                offset - tf.searchsorted(inserted, offset) for offset in (start, end, row_bounds)
            )
        base = tf.gather(row_bounds, row_of(splits))
        return Tokens(ids, splits, start - base, end - base)
