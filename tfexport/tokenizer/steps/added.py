"""Finds added tokens, and leaves a byte in the place of each that no later step touches."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import tensorflow as tf

from tfexport.ops.ragged import between, distinct, following, previous, select
from tfexport.ops.resources import Table
from tfexport.tokenizer.characters import ADDED
from tfexport.tokenizer.description import AddedToken, FindAdded, Pattern
from tfexport.tokenizer.re2 import any_of, escaped
from tfexport.tokenizer.steps.matching import Matcher, if_found
from tfexport.tokenizer.text import Text


class AddedFinder:
    def __init__(self, step: FindAdded) -> None:
        self._step, tokens = step, step.tokens
        self._index = Table({token.text: i for i, token in enumerate(tokens)}, -1)
        self.trigger = _choice(tokens)

    def __call__(self, text: Text) -> Text:
        return self._find(text, self.trigger)

    def without_special(self, text: Text, other_ids: Collection[int]) -> Text:
        """Leaves the special tokens, and those with `other_ids`, as plain text."""
        kept = (t for t in self._step.tokens if not t.special and t.id not in other_ids)
        return self._find(text, _choice(kept))

    def _find(self, text: Text, choice: str) -> Text:
        if not choice:
            return text
        matcher = Matcher(Pattern(choice))
        return if_found(choice, text, lambda text: self._hide(text, *matcher(text).spans()))

    def _hide(self, text: Text, start: tf.Tensor, end: tf.Tensor) -> Text:
        tokens = self._step.tokens
        index = self._index.lookup(between(text.content.joined, start, end))
        if any(token.single_word for token in tokens):
            alone = ~self._has("single_word", index) | ~self._touches_word(text, start, end)
            start, end, index = (select(values, alone) for values in (start, end, index))
        if any(token.lstrip or token.rstrip for token in tokens):
            start, end = self._with_white_space(text, start, end, index)

        text = text.split_at(distinct(tf.sort(tf.concat([text.bounds, start, end], 0))))
        text = text.edit(start, end, ADDED)
        ids = tf.gather([token.id for token in tokens], index)
        return replace(
            text,
            added_at=tf.concat([text.added_at, text.edits[-1].new_start], 0),
            added_ids=tf.concat([text.added_ids, ids], 0),
        )

    def _has(self, flag: str, index: tf.Tensor) -> tf.Tensor:
        return tf.gather([getattr(token, flag) for token in self._step.tokens], index)

    def _touches_word(self, text: Text, start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        low, high = _segment_of(text, start)
        before = between(text.content.joined, tf.maximum(low, start - 4), start)
        after = between(text.content.joined, end, tf.minimum(high, end + 4))
        word, matches = any_of(self._step.word), tf.strings.regex_full_match
        return matches(before, rf"\C*{word}") | matches(after, rf"{word}\C*")

    def _with_white_space(
        self, text: Text, start: tf.Tensor, end: tf.Tensor, index: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        low, high = _segment_of(text, start)
        white = any_of(self._step.white)

        def taken(low: tf.Tensor, high: tf.Tensor, pattern: str, flag: str) -> tf.Tensor:
            rest = tf.strings.regex_replace(between(text.content.joined, low, high), pattern, "")
            return tf.where(self._has(flag, index), high - low - tf.strings.length(rest), 0)

        limit = tf.minimum(high, following(start, tf.int32.max))
        end += taken(end, limit, rf"\A{white}+", "rstrip")
        limit = tf.maximum(low, previous(end, 0))
        return start - taken(limit, start, rf"{white}+\z", "lstrip"), end


def _choice(tokens: Iterable[AddedToken]) -> str:
    # RE2 takes the first alternative that matches, so a token goes before its own prefixes.
    return "|".join(map(escaped, sorted((token.text for token in tokens), reverse=True)))


def _segment_of(text: Text, offsets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    after = tf.searchsorted(text.bounds, offsets, side="right")
    return tf.gather(text.bounds, after - 1), tf.gather(text.bounds, after)
