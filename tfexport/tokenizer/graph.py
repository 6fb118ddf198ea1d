"""A description as stock TensorFlow ops.

The graph holds no mutable state, so any number of threads may run it. Rows must be valid UTF-8:
callers check that first, because they differ in how they report it.
"""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import tensorflow as tf

from tfexport.ops.noinline import noinline_function
from tfexport.ops.ragged import Runs, following, row_of, splits_of
from tfexport.ops.resources import resources_in
from tfexport.tokenizer import description as parts
from tfexport.tokenizer.detokenizer import Detokenizer
from tfexport.tokenizer.fast_path import FastPath
from tfexport.tokenizer.models.bpe import BpeModel
from tfexport.tokenizer.models.sentencepiece import SentencePieceModel
from tfexport.tokenizer.models.unigram import UnigramModel
from tfexport.tokenizer.models.wordpiece import WordPieceModel
from tfexport.tokenizer.shards import in_shards
from tfexport.tokenizer.steps import matching, normalizing
from tfexport.tokenizer.steps.added import AddedFinder
from tfexport.tokenizer.steps.rules import ClassSplitter, RuleSplitter
from tfexport.tokenizer.steps.sentencepiece import SentencePieceNormalizer
from tfexport.tokenizer.text import Edit, Found, Text, Tokens

__all__ = ["GraphTokenizer", "Tokens"]

_COMPILERS: dict[type, Callable[[Any], Any]] = {
    parts.FindAdded: AddedFinder,
    parts.Split: matching.Splitter,
    parts.Replace: matching.Replacer,
    parts.Prefix: matching.Prefixer,
    parts.RuleSplit: RuleSplitter,
    parts.ClassSplit: ClassSplitter,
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
        self,
        description: parts.Description,
        beside: "GraphTokenizer | None" = None,
        turn_markers: Collection[int] = (),
    ) -> None:
        """Compile `description`, sharing the tables of the parts that `beside` has too."""
        self.description, self._turn_markers = description, turn_markers
        self._compiled: dict[object, Any] = dict(beside._compiled) if beside else {}
        self._steps = [self._compile(step) for step in description.steps]
        self._model = self._compile(description.model)
        shares = beside and beside.description.entries == description.entries
        self.detokenizer: Detokenizer = (
            beside.detokenizer if beside and shares else Detokenizer(description)
        )
        # Each is traced when first asked for, and then shared by all who ask.
        self._find = cache(
            lambda within_turn: noinline_function(partial(self._run, within_turn=within_turn))
        )
        self._ids = cache(
            lambda within_turn: noinline_function(partial(self._run_in_shards, within_turn))
        )
        self._tokens = noinline_function(self._encode)

    def _compile(self, part: object) -> Any:
        if (compiled := self._compiled.get(part)) is None:
            compiled = self._compiled[part] = _COMPILERS[type(part)](part)
        return compiled

    @property
    def resources(self) -> list[object]:
        """What a SavedModel must track."""
        compiled = (*self._steps, self._model, self.detokenizer)
        return [resource for part in compiled for resource in resources_in(part)]

    def encode(self, rows: tf.Tensor) -> Tokens:
        """Tokenize `string[B]`. Offsets are into each token's row, in order, and never overlap."""
        return self._tokens(rows)

    def ids(self, rows: tf.Tensor, within_turn: bool = False) -> Runs:
        """Just the ids, with more than one core for a large batch.

        A row `within_turn` of a chat follows a special token, and holds none of its own, nor any
        of the `turn_markers`.
        """
        return self._ids(within_turn)(rows)

    def fast_path(self) -> FastPath | None:
        if not isinstance(self._model, BpeModel) or self.description.template.adds_tokens:
            return None
        return FastPath(self._steps, self._model)

    def _run(self, rows: tf.Tensor, within_turn: bool) -> tuple[Found, tuple[Edit, ...]]:
        text = Text.of(rows)
        for step in self._steps:
            if isinstance(step, AddedFinder):
                text = step.without_special(text, self._turn_markers) if within_turn else step(text)
            elif isinstance(step, matching.Prefixer):
                text = step(text, opens_text=not within_turn)
            else:
                text = step(text)
        if self._has_no_words and isinstance(self._model, BpeModel) and self._model.only_merges:
            return self._model.without_words(text), text.edits
        return self._model(text), text.edits

    @property
    def _has_no_words(self) -> bool:
        """Whether the steps split only at fixed texts, so that a segment is mostly a whole row."""
        return not any(
            isinstance(step, parts.RuleSplit | parts.ClassSplit)
            or (isinstance(step, parts.Split) and not step.pattern.is_literal)
            for step in self.description.steps
        )

    def _run_in_shards(self, within_turn: bool, rows: tf.Tensor) -> Runs:
        find = self._find(within_turn)
        ids, splits = in_shards(lambda shard: find(shard)[0][:2], rows)
        return self._framed(ids, splits)

    def _encode(self, rows: tf.Tensor) -> Tokens:
        (ids, splits, extents), edits = self._find(False)(rows)
        start, end = self._model.spans(*extents)
        for edit in reversed(edits):
            start, end = edit.undo(start, end)
        # Of the tokens that one character became, the last covers it.
        end = tf.minimum(end, following(start, tf.int32.max))
        sizes, row = tf.strings.length(rows), row_of(splits)
        base, size = (tf.gather(part, row) for part in (splits_of(sizes), sizes))
        start, end = (
            self._framed(tf.clip_by_value(at - base, 0, size), splits, 0, sizes[:, None])[0]
            for at in (start, end)
        )
        return Tokens(*self._framed(ids, splits), start, end)

    def _framed(self, values: tf.Tensor, splits: tf.Tensor, *around: Any) -> Runs:
        """With the ids that the tokenizer puts round each row, or with `around` in their place."""
        if not (template := self.description.template).adds_tokens:
            return values, splits
        frame = template.prefix, template.suffix
        first, last = (
            tf.RaggedTensor.from_tensor(
                tf.zeros([tf.size(splits) - 1, len(ids)], tf.int32) + own, row_splits_dtype=tf.int32
            )
            for ids, own in zip(frame, around or frame, strict=True)
        )
        rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        framed = tf.concat([first, rows, last], 1)
        return framed.values, framed.row_splits
