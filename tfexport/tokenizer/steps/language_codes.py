"""Finds the code of a target language, such as `>>fra<<`, with which a text for Marian starts."""

from dataclasses import replace

import tensorflow as tf

from tfexport.ops.ragged import between, distinct
from tfexport.ops.resources import Table
from tfexport.tokenizer.characters import ADDED_TOKEN_BYTE
from tfexport.tokenizer.description import FindLanguageCode, Pattern
from tfexport.tokenizer.steps.matching import Matcher, if_matches
from tfexport.tokenizer.text import Text

_OPENING = ">>"
# An added token's byte is no UTF-8, but it is a segment of its own, and so never inside a match.
_CODE = rf"\A{_OPENING}(?s:.*?)<<"


class LanguageCodeFinder:
    """Runs `FindLanguageCode`: a code that opens a segment becomes an added token."""

    def __init__(self, step: FindLanguageCode) -> None:
        # A table cannot be empty, and no code is.
        self._ids = Table({"": step.unknown_id, **dict(step.codes)}, step.unknown_id)

    def __call__(self, text: Text) -> Text:
        return if_matches(_OPENING, text, self._hide)

    def _hide(self, text: Text) -> Text:
        start, end = Matcher(Pattern(_CODE))(text).spans()
        ids = self._ids.lookup(between(text.content.joined, start, end))
        text = text.split_at(distinct(tf.sort(tf.concat([text.bounds, end], 0))))
        text = text.edit(start, end, ADDED_TOKEN_BYTE)
        return replace(
            text,
            added_at=tf.concat([text.added_at, text.edits[-1].new_start], 0),
            added_ids=tf.concat([text.added_ids, ids], 0),
        )
