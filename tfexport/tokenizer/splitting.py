"""The second stage: find where words start, by comparing each character with its neighbours.

RE2 has no lookahead, and its Unicode version is the server's. Class tables have neither fault.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfexport.tokenizer.description import Split
from tfexport.tokenizer.flat import assign, following, positions, previous

OTHER, LETTER, NUMBER, WHITE = range(4)
_BLOCK = 128


@dataclass(frozen=True)
class Characters:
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


class Splitter:
    """Runs a description's split rules, each within the words of the one before."""

    def __init__(self, splits: tuple[Split, ...]) -> None:
        self._rules = [(_RULES[split.rule], _ClassTable(split)) for split in splits]

    def __call__(
        self, data: tf.Tensor, cuts: tf.Tensor, rows: tf.Tensor, row_splits: tf.Tensor
    ) -> tf.Tensor:
        """Add to `cuts`, which marks the bytes that start a word."""
        if not self._rules:
            return cuts
        is_lead = tf.not_equal(tf.bitwise.bitwise_and(data, 0xC0), 0x80)
        starts = positions(is_lead)
        lead = tf.gather(data, starts)
        wide = positions(lead >= 0x80)
        wide_points = _code_points(data, tf.gather(starts, wide))
        first = tf.gather(cuts, starts)
        row_splits = tf.searchsorted(starts, row_splits)
        for rule, table in self._rules:
            kind = table(lead, wide, wide_points)
            first |= rule(Characters(lead, kind, first, rows, row_splits))
        return is_lead & tf.gather(first, tf.cumsum(tf.cast(is_lead, tf.int32)) - 1)


class _ClassTable:
    """The class of every code point, in two levels so that equal blocks are stored once."""

    def __init__(self, split: Split) -> None:
        kinds = np.full(0x110000, OTHER, np.uint8)
        for kind, ranges in enumerate((split.letters, split.numbers, split.spaces), LETTER):
            for low, high in ranges:
                kinds[low : high + 1] = kind
        blocks, index = np.unique(kinds.reshape(-1, _BLOCK), axis=0, return_inverse=True)
        self._bytes = tf.constant(kinds[:256])
        self._kinds = tf.constant(blocks.ravel())
        self._block_start = tf.constant(index.ravel() * _BLOCK, tf.int32)

    def __call__(self, lead: tf.Tensor, wide: tf.Tensor, wide_points: tf.Tensor) -> tf.Tensor:
        block = tf.gather(self._block_start, tf.bitwise.right_shift(wide_points, 7))
        wide_kinds = tf.gather(self._kinds, block + tf.bitwise.bitwise_and(wide_points, _BLOCK - 1))
        return assign(tf.gather(self._bytes, tf.cast(lead, tf.int32)), wide, wide_kinds)


def _code_points(data: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """Decode the characters of two to four bytes that begin at `starts`."""
    padded = tf.concat([data, tf.zeros([2], tf.uint8)], 0)
    lead, *rest = (tf.cast(tf.gather(padded, starts + i), tf.int32) for i in range(4))
    b, c, d = (tf.bitwise.bitwise_and(byte, 0x3F) for byte in rest)
    two = (lead - 0xC0) * 64 + b
    three = (two - 0x800) * 64 + c
    four = (three - 0x10000) * 64 + d
    return tf.where(lead < 0xE0, two, tf.where(lead < 0xF0, three, four))


def _runs(text: Characters, white: tf.Tensor, space: tf.Tensor) -> tf.Tensor:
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


def _gpt2(text: Characters) -> tf.Tensor:
    white = tf.equal(text.kind, WHITE)
    # `\s+(?!\S)` leaves the last white space of a run for the word that follows.
    return _runs(text, white, text.equal(" ")) | (white & text.after(~white))


def _keras(text: Characters) -> tf.Tensor:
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


def _number_runs(text: Characters) -> tf.Tensor:
    return tf.not_equal(text.kind, previous(text.kind, OTHER))


def _each_number(text: Characters) -> tf.Tensor:
    return _number_runs(text) | tf.equal(text.kind, NUMBER)


_RULES: dict[str, Callable[[Characters], tf.Tensor]] = {
    "gpt2": _gpt2,
    "keras": _keras,
    "number-runs": _number_runs,
    "each-number": _each_number,
}
