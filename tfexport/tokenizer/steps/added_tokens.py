"""Finds added tokens, and leaves a byte in the place of each that no later step touches."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import between, distinct, following, previous, select
from tfexport.ops.resources import Table
from tfexport.tokenizer.characters import ADDED_TOKEN_BYTE
from tfexport.tokenizer.description import AddedToken, FindAdded, Pattern
from tfexport.tokenizer.re2_syntax import any_of, escaped
from tfexport.tokenizer.steps.matching import Matcher, if_matches
from tfexport.tokenizer.text import Text


class AddedFinder:
    """Runs `FindAdded`: makes each added token a segment of the one byte `ADDED_TOKEN_BYTE`."""

    def __init__(self, step: FindAdded) -> None:
        self._step = step
        self._index = Table({token.text: i for i, token in enumerate(step.tokens)}, -1)
        # A text must match this expression for the step to change it.
        self.trigger = _any_token(step.tokens)

    def __call__(self, text: Text) -> Text:
        return self._find(text, self.trigger)

    def without_special(self, text: Text, other_ids: Collection[int]) -> Text:
        """Runs the step, but leaves special tokens and those with `other_ids` as plain text."""
        kept = (t for t in self._step.tokens if not t.special and t.id not in other_ids)
        return self._find(text, _any_token(kept))

    def _find(self, text: Text, expression: str) -> Text:
        if not expression:
            return text
        matcher = Matcher(Pattern(expression))
        return if_matches(expression, text, lambda text: self._hide(text, *matcher(text).spans()))

    def _hide(self, text: Text, start: tf.Tensor, end: tf.Tensor) -> Text:
        """Replaces the matches from `start` to `end`, both `[matches]`, and records their ids."""
        tokens = self._step.tokens
        index = self._index.lookup(between(text.content.joined, start, end))
        if any(token.single_word for token in tokens):
            is_allowed = ~self._flag("single_word", index) | ~self._touches_word(text, start, end)
            start, end, index = (select(values, is_allowed) for values in (start, end, index))
        if any(token.lstrip or token.rstrip for token in tokens):
            start, end = self._with_white_space(text, start, end, index)

        text = text.split_at(distinct(tf.sort(tf.concat([text.bounds, start, end], 0))))
        text = text.edit(start, end, ADDED_TOKEN_BYTE)
        ids = tf.gather([token.id for token in tokens], index)
        return replace(
            text,
            added_at=tf.concat([text.added_at, text.edits[-1].new_start], 0),
            added_ids=tf.concat([text.added_ids, ids], 0),
        )

    def _flag(self, flag: str, index: tf.Tensor) -> tf.Tensor:
        """Returns the field `flag` of the added tokens with these indices, `[matches]`."""
        return tf.gather([getattr(token, flag) for token in self._step.tokens], index)

    def _touches_word(self, text: Text, start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        """Tells whether a word character is next to each match in its segment, `[matches]`."""
        segment_start, segment_end = _segment_of(text, start)
        before = between(
            text.content.joined, tf.maximum(segment_start, start - utf8.MAX_CHARACTER_BYTES), start
        )
        after = between(
            text.content.joined, end, tf.minimum(segment_end, end + utf8.MAX_CHARACTER_BYTES)
        )
        word = any_of(self._step.word)
        matches = tf.strings.regex_full_match
        return matches(before, rf"\C*{word}") | matches(after, rf"{word}\C*")

    def _with_white_space(
        self, text: Text, start: tf.Tensor, end: tf.Tensor, index: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `start` and `end`, `[matches]`, widened as `lstrip` and `rstrip` ask."""
        segment_start, segment_end = _segment_of(text, start)
        white = any_of(self._step.white)

        def stripped_bytes(low: tf.Tensor, high: tf.Tensor, pattern: str, flag: str) -> tf.Tensor:
            rest = tf.strings.regex_replace(between(text.content.joined, low, high), pattern, "")
            return tf.where(self._flag(flag, index), high - low - tf.strings.length(rest), 0)

        limit = tf.minimum(segment_end, following(start, tf.int32.max))
        end += stripped_bytes(end, limit, rf"\A{white}+", "rstrip")
        limit = tf.maximum(segment_start, previous(end, 0))
        return start - stripped_bytes(limit, start, rf"{white}+\z", "lstrip"), end


def _any_token(tokens: Iterable[AddedToken]) -> str:
    """Returns an RE2 expression that matches the longest of `tokens` at a position."""
    # RE2 takes the first alternative that matches, so a token goes before its own prefixes.
    return "|".join(map(escaped, sorted((token.text for token in tokens), reverse=True)))


def _segment_of(text: Text, offsets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the start and end of the segment that holds each of `offsets`. All are `[n]`."""
    after = tf.searchsorted(text.bounds, offsets, side="right")
    return tf.gather(text.bounds, after - 1), tf.gather(text.bounds, after)
