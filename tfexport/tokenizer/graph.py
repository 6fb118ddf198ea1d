"""A description as stock TensorFlow ops.

The graph holds no mutable state, so any number of threads may run it. Rows must be valid UTF-8:
callers check that first, because they differ in how they report it.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfexport.tokenizer import description as parts
from tfexport.tokenizer.flat import following, lengths_of, row_of
from tfexport.tokenizer.models.bpe import BpeModel
from tfexport.tokenizer.models.sentencepiece import SentencePieceModel
from tfexport.tokenizer.models.unigram import UnigramModel
from tfexport.tokenizer.models.wordpiece import WordPieceModel
from tfexport.tokenizer.resources import resources_in
from tfexport.tokenizer.spelling import Spelling
from tfexport.tokenizer.steps import matching, normalizing
from tfexport.tokenizer.steps.added import AddedFinder
from tfexport.tokenizer.steps.rules import RuleSplitter
from tfexport.tokenizer.steps.sentencepiece import SentencePieceNormalizer
from tfexport.tokenizer.text import Text, Tokens

__all__ = ["GraphTokenizer", "Tokens"]

_COMPILERS: dict[type, Callable[[Any], Any]] = {
    parts.FindAdded: AddedFinder,
    parts.Split: matching.Splitter,
    parts.Replace: matching.Replacer,
    parts.Prefix: matching.Prefixer,
    parts.RuleSplit: RuleSplitter,
    parts.MapCharacters: normalizing.CharacterMapper,
    parts.Normalize: normalizing.Normalizer,
    parts.Charsmap: normalizing.CharsmapMapper,
    parts.DropBytes: normalizing.ByteDropper,
    parts.SentencePieceNormalize: SentencePieceNormalizer,
    parts.Bpe: BpeModel,
    parts.WordPiece: WordPieceModel,
    parts.Unigram: UnigramModel,
    parts.SentencePiece: SentencePieceModel,
}


class GraphTokenizer:
    def __init__(
        self, description: parts.Description, beside: "GraphTokenizer | None" = None
    ) -> None:
        """Compile `description`, sharing the tables of the parts that `beside` has too."""
        self.description = description
        self._compiled: dict[object, Any] = dict(beside._compiled) if beside else {}
        self._steps = [self._compile(step) for step in description.steps]
        self._model = self._compile(description.model)
        shares = beside and beside.description.entries == description.entries
        self.spelling: Spelling = beside.spelling if beside and shares else Spelling(description)
        self._traced = tf.function(self._encode, autograph=False)

    def _compile(self, part: object) -> Any:
        if (compiled := self._compiled.get(part)) is None:
            compiled = self._compiled[part] = _COMPILERS[type(part)](part)
        return compiled

    @property
    def resources(self) -> list[object]:
        """What a SavedModel must track."""
        compiled = (*self._steps, self._model, self.spelling)
        return [resource for part in compiled for resource in resources_in(part)]

    def encode(self, rows: tf.Tensor, parse_special: bool = True) -> Tokens:
        """Tokenize `string[B]`. Offsets are into each token's row, in order, and never overlap.

        Without `parse_special`, a row is plain text that follows a special token, as in a chat.
        The runtime prunes the offsets where they go unused.
        """
        tokens = self._traced.get_concrete_function(tf.TensorSpec([None], tf.string), parse_special)
        return tokens(rows)

    def _encode(self, rows: tf.Tensor, parse_special: bool) -> Tokens:
        text = original = Text.of(rows)
        for step in self._steps:
            looks_at_special = isinstance(step, AddedFinder | matching.Prefixer)
            text = step(text, parse_special) if looks_at_special else step(text)
        ids, splits, start, end = self._model(text)
        start, end = text.origin(start, end)
        # Of the tokens that one character became, the last covers it.
        end = tf.minimum(end, following(start, tf.int32.max))
        row = row_of(splits)
        base, size = (tf.gather(part, row) for part in (original.rows, lengths_of(original.rows)))
        tokens = Tokens(ids, splits, *(tf.clip_by_value(at - base, 0, size) for at in (start, end)))
        before, after = self.description.frame
        return _framed(tokens, before, after, tf.strings.length(rows)) if before + after else tokens


def _framed(
    tokens: Tokens, before: tuple[int, ...], after: tuple[int, ...], size: tf.Tensor
) -> Tokens:
    def joined(values: tf.Tensor, first: tf.Tensor, last: tf.Tensor) -> tf.RaggedTensor:
        rows = tf.RaggedTensor.from_row_splits(values, tokens.splits, validate=False)
        ends = (tf.RaggedTensor.from_tensor(x, row_splits_dtype=tf.int32) for x in (first, last))
        return tf.concat([next(ends), rows, next(ends)], 1)

    first, last = (tf.zeros([tf.size(size), len(ids)], tf.int32) for ids in (before, after))
    ids = joined(tokens.ids, first + before, last + after)
    start, end = (joined(at, first, last + size[:, None]).values for at in tokens[2:])
    return Tokens(ids.values, ids.row_splits, start, end)
