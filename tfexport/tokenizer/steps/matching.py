"""Finds a pattern in each segment, and splits or replaces there.

RE2's Unicode version is the server's, and its large classes are slow. So it runs over one ASCII
symbol for each character, looked up in a table that the reference's own engine filled.
"""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tfexport.ops.ragged import (
    cut,
    distinct,
    following,
    positions,
    previous,
    select,
    to_bytes,
    to_string,
)
from tfexport.tokenizer.alphabet import ALPHABET
from tfexport.tokenizer.characters import ADDED_TOKEN_BYTE, CODE_POINTS, CodePointTable
from tfexport.tokenizer.description import Pattern, Prefix, Replace, Split
from tfexport.tokenizer.text import Text, TextStep

# These bytes mark a segment's bound, a match's start and its end. No valid UTF-8 holds them.
_BOUND, _OPEN, _CLOSE = 0xFD, 0xFE, 0xFF


@dataclass(frozen=True)
class Marks:
    """Lists in order where segments start, and where matches open and close."""

    # Each mark's position in bytes or in characters, `[marks]`.
    at: tf.Tensor
    # Each mark's byte, `_BOUND`, `_OPEN` or `_CLOSE`, `[marks]`.
    kind: tf.Tensor
    # Each character's byte offset, `[characters + 1]`, or None if `at` counts bytes.
    offsets: tf.Tensor | None

    def are(self, kind: int) -> tf.Tensor:
        """Tells whether each mark is of this kind, `[marks]`."""
        return tf.equal(self.kind, kind)

    def in_bytes(self, at: tf.Tensor) -> tf.Tensor:
        """Returns positions such as those of `self.at` as byte offsets, in the same shape."""
        return at if self.offsets is None else tf.gather(self.offsets, at)

    def spans(self, is_start: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the byte offsets of the chosen marks and of the next ones, both `[spans]`.

        `is_start`, `[marks]`, chooses them. By default, the spans are the matches.
        """
        index = positions(self.are(_OPEN) if is_start is None else is_start)
        start, end = (self.in_bytes(tf.gather(self.at, index + i)) for i in (0, 1))
        return start, end


class Matcher:
    """Finds the matches of a `Pattern` within each segment of a text."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        if pattern.symbols:
            starts, symbols = zip(*pattern.symbols, strict=True)
            table = np.repeat(np.array(symbols, np.uint8), np.diff([*starts, CODE_POINTS]))
            if pattern.on_bytes:
                table = table[[ord(character) for character in ALPHABET]]
                table[ADDED_TOKEN_BYTE[0]] = 0
                self._of_byte = tf.constant(table)
            else:
                self._of_character = CodePointTable(table)

    def __call__(self, text: Text) -> Marks:
        content = text.content
        offsets = None
        if not self._pattern.symbols:
            segments = text.segments
        elif self._pattern.on_bytes:
            symbols = tf.gather(self._of_byte, tf.cast(content.data, tf.int32))
            segments = cut(to_string(symbols), text.bounds)
        else:
            offsets = content.starts
            bounds = tf.searchsorted(offsets, text.bounds)
            segments = cut(to_string(self._of_character(content)), bounds)
        # No op returns the positions of matches, so marks are written round them and then located.
        rewrite = bytes([_OPEN, *rb"\0", _CLOSE])
        bound = bytes([_BOUND])
        marked = tf.strings.regex_replace(segments, self._pattern.expression, rewrite)
        joined = tf.strings.reduce_join(marked, separator=bound)
        data = to_bytes(tf.strings.join([bound, joined, bound]))
        mark_indices = positions(data >= _BOUND)
        return Marks(
            mark_indices - tf.range(tf.size(mark_indices)), tf.gather(data, mark_indices), offsets
        )


def if_matches(literals: str, text: Text, step: TextStep) -> Text:
    """Applies `step` only if the text matches `literals`, an RE2 choice of fixed texts.

    Such a match is quick to rule out.
    """
    rest = tf.strings.regex_replace(text.content.joined, literals, "", replace_global=False)
    return text.only_if(tf.strings.length(rest) < text.content.size, step)


class Splitter:
    """Runs `Split`: cuts segments at a pattern's matches, as its behavior says."""

    def __init__(self, split: Split) -> None:
        self._matcher = Matcher(split.pattern)
        self._behavior = split.behavior
        # A text must match the trigger for this step to change it. None if that is not known.
        has_trigger = split.pattern.is_literal and split.behavior != "kept"
        self.trigger = split.pattern.expression if has_trigger else None

    def __call__(self, text: Text) -> Text:
        return if_matches(self.trigger, text, self._split) if self.trigger else self._split(text)

    def _split(self, text: Text) -> Text:
        marks = self._matcher(text)
        at = marks.at
        opens, closes = marks.are(_OPEN), marks.are(_CLOSE)
        # Whether each mark is the last of those at its position.
        is_last = tf.not_equal(at, following(at, -1))
        if self._behavior == "with-previous":
            at = select(at, ~opens)
        elif self._behavior == "with-next":
            at = select(at, ~closes)
        elif self._behavior == "contiguous":
            touches = closes & following(opens, False) & ~is_last
            at = select(at, ~touches & ~previous(touches, False))
        text = text.split_at(marks.in_bytes(distinct(at)))
        if self._behavior == "removed":
            return text.edit(*marks.spans(), "")
        if self._behavior == "kept":
            start, end = marks.spans(tf.concat([(is_last & ~opens)[:-1], [False]], 0))
            is_text = tf.not_equal(tf.gather(text.content.data, start), ADDED_TOKEN_BYTE[0])
            return text.edit(select(start, is_text), select(end, is_text), "")
        return text


class Replacer:
    """Runs `Replace`: puts a fixed text in place of each match."""

    def __init__(self, step: Replace) -> None:
        self._matcher = Matcher(step.pattern)
        self._content = step.content
        self._literal = step.pattern.expression if step.pattern.is_literal else None

    def __call__(self, text: Text) -> Text:
        return if_matches(self._literal, text, self._edit) if self._literal else self._edit(text)

    def _edit(self, text: Text) -> Text:
        return text.edit(*self._matcher(text).spans(), self._content)


class Prefixer:
    """Runs `Prefix`: puts a fixed text before rows or segments."""

    def __init__(self, step: Prefix) -> None:
        self._step = step

    def __call__(self, text: Text, opens_text: bool = True) -> Text:
        """Adds the prefix. `opens_text` is false for rows that continue an earlier text."""
        if self._step.where == "opening" and not opens_text:
            return text
        prefix = self._step.text.encode()
        if self._step.where == "row":
            # Empty rows get one too, and no offset tells them from their neighbours.
            rows = text.rows + tf.range(tf.size(text.rows)) * len(prefix)
            text = text.edit(text.rows[:-1], text.rows[:-1], prefix)
            return replace(text, rows=rows, bounds=rows)
        starts = (distinct(text.rows) if self._step.where == "opening" else text.bounds)[:-1]
        wanted = tf.not_equal(tf.gather(text.content.data, starts), ADDED_TOKEN_BYTE[0])
        if self._step.unless_present:
            sizes = tf.fill(tf.shape(starts), len(prefix))
            wanted &= tf.not_equal(tf.strings.substr(text.content.joined, starts, sizes), prefix)
        starts = select(starts, wanted)
        return text.edit(starts, starts, prefix)
