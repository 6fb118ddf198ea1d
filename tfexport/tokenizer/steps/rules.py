"""Splits that find where words start by comparing each character with its neighbours.

GPT-2's pattern is faster this way than in RE2, and KerasHub's rules are not one pattern at all.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfexport.tokenizer.characters import CODE_POINTS, CodePointTable
from tfexport.tokenizer.description import RuleSplit
from tfexport.tokenizer.flat import assign, cut, following, positions, previous, scatter
from tfexport.tokenizer.text import Text

OTHER, LETTER, NUMBER, WHITE = range(4)


@dataclass(frozen=True)
class Neighbours:
    """The batch as characters. `lead` is each one's first byte; `first` marks the cuts so far."""

    lead: tf.Tensor
    kind: tf.Tensor
    first: tf.Tensor
    # The rows as strings, and where they start among the characters.
    rows: tf.Tensor
    row_splits: tf.Tensor

    def equal(self, character: str) -> tf.Tensor:
        return tf.equal(self.lead, ord(character))

    def before(self, mask: tf.Tensor) -> tf.Tensor:
        """Whether `mask` holds for the character before each one, with no cut between them."""
        return previous(mask, False) & ~self.first

    def after(self, mask: tf.Tensor) -> tf.Tensor:
        return following(mask & ~self.first, False)


class RuleSplitter:
    def __init__(self, split: RuleSplit) -> None:
        kinds = np.full(CODE_POINTS, OTHER, np.uint8)
        for kind, ranges in enumerate((split.letters, split.numbers, split.spaces), LETTER):
            for low, high in ranges:
                kinds[low : high + 1] = kind
        self._kinds = CodePointTable(kinds)
        self._rule = {"gpt2": _gpt2, "keras": _keras}[split.rule]

    def __call__(self, text: Text) -> Text:
        content = text.content
        starts = content.starts
        first = scatter(tf.searchsorted(starts, text.bounds), True, tf.size(starts))[:-1]
        rows, row_splits = cut(content.joined, text.rows), tf.searchsorted(starts, text.rows)
        first |= self._rule(Neighbours(content.lead, self._kinds(content), first, rows, row_splits))
        return text.split_at(tf.gather(starts, positions(tf.concat([first, [True]], 0))))


def _runs(text: Neighbours, white: tf.Tensor, space: tf.Tensor) -> tf.Tensor:
    """What GPT-2 and KerasHub share: runs of one class, a leading space, and contractions."""
    after_space = text.before(space)
    cuts = tf.not_equal(text.kind, previous(text.kind, OTHER)) & (white | ~after_space)

    # An apostrophe starts a contraction only where it starts a word.
    quotes = positions(text.equal("'") & (cuts | text.first))
    joined = tf.concat([tf.where(text.first, tf.constant(0, tf.uint8), text.lead), [0, 0]], 0)
    one, two = (tf.cast(tf.gather(joined, quotes + i), tf.int32)[:, None] for i in (1, 2))
    short = tf.reduce_any(tf.equal(one, list(b"stmd")), 1)
    long = tf.reduce_any(tf.equal(one, list(b"rvl")) & tf.equal(two, list(b"eel")), 1)
    found = positions(short | long)
    ends = tf.gather(quotes + tf.where(long, 3, 2), found)
    cuts = assign(tf.concat([cuts, [True]], 0), ends, True)[:-1]
    return assign(cuts, tf.gather(quotes, found) + 1, False)


def _gpt2(text: Neighbours) -> tf.Tensor:
    white = tf.equal(text.kind, WHITE)
    # `\s+(?!\S)` leaves the last white space of a run for the word that follows.
    return _runs(text, white, text.equal(" ")) | (white & text.after(~white))


def _keras(text: Neighbours) -> tf.Tensor:
    """The net effect of KerasHub's two substitutions and two splits (`checks/naive.py`)."""
    white, space, newline = tf.equal(text.kind, WHITE), text.equal(" "), text.equal("\n")
    starts, ends = text.row_splits[:-1], text.row_splits[1:]
    nowhere = tf.zeros_like(white)

    # A run of white space loses its last character, unless that is a newline or the row ends
    # in the sequence that KerasHub wrote where it meant a class.
    size = tf.strings.length(text.rows)
    ending = tf.strings.substr(text.rows, tf.maximum(size - 12, 0), size)
    spared = tf.strings.regex_full_match(ending, r"\s\x{a0}\x{2009}\x{202f}\x{3000}")
    spared = assign(nowhere, tf.gather(ends, positions(spared)) - 1, True)
    cuts = white & ~text.after(white) & ~newline & ~spared
    # So does a run of punctuation that ends in a vertical tab, which RE2's \s lacks.
    cuts |= text.equal("\v") & ~text.after(tf.equal(text.kind, OTHER))

    # Where a row ends in spaces, two or more white characters before them end a run too.
    solid = tf.concat([[0], tf.cumsum(tf.cast(~space, tf.int32))], 0)
    last_solid = tf.searchsorted(solid, tf.gather(solid, ends)) - 1
    trails = positions((last_solid >= starts) & (last_solid < ends - 1))
    closes = assign(nowhere, tf.gather(last_solid, trails), True) & white & text.before(white)
    return _runs(text, white, space) | cuts | (closes & ~newline) | previous(closes, False)
