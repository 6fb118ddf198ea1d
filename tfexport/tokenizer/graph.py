"""Compiles a description into stock TensorFlow ops.

The graph holds no mutable state, so any number of threads may run it. Rows must be valid UTF-8:
callers check that first, because they differ in how they report it.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import cast

import tensorflow as tf

from tfexport.ops.noinline import noinline_function
from tfexport.ops.ragged import Ragged, following, row_of, splits_of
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
from tfexport.tokenizer.steps.added_tokens import AddedFinder
from tfexport.tokenizer.steps.language_codes import LanguageCodeFinder
from tfexport.tokenizer.steps.rules import ClassSplitter, RuleSplitter
from tfexport.tokenizer.steps.sentencepiece import SentencePieceNormalizer
from tfexport.tokenizer.text import Edit, ModelTokens, Text, TextStep, Tokens

__all__ = ["GraphTokenizer", "Tokens"]

_CompiledModel = BpeModel | WordPieceModel | UnigramModel | SentencePieceModel
_Compiled = TextStep | _CompiledModel

# The class that builds the ops for each kind of step or model in a description.
_COMPILERS: dict[type, Callable[..., _Compiled]] = {
    parts.FindAdded: AddedFinder,
    parts.FindLanguageCode: LanguageCodeFinder,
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
    """Tokenizes batches of strings in the graph, as its `description` says."""

    def __init__(
        self,
        description: parts.Description,
        share_with: "GraphTokenizer | None" = None,
        turn_markers: Collection[int] = (),
    ) -> None:
        """Compiles `description`, and reuses the tables of any part that `share_with` has too.

        `turn_markers` are the ids of added tokens that `ids` must not find within a chat turn.
        """
        self.description = description
        self._turn_markers = turn_markers
        self._compiled: dict[parts.Step | parts.Model, _Compiled] = (
            dict(share_with._compiled) if share_with else {}
        )
        self._steps = [cast(TextStep, self._compile(step)) for step in description.steps]
        self._model = cast(_CompiledModel, self._compile(description.model))
        self.detokenizer: Detokenizer
        if share_with and share_with.description.entries == description.entries:
            self.detokenizer = share_with.detokenizer
        else:
            self.detokenizer = Detokenizer(description)
        # Each function is traced when it is first called, and then shared by all its callers.
        self._run_function = cache(
            lambda within_turn: noinline_function(partial(self._run, within_turn=within_turn))
        )
        self._ids_function = cache(
            lambda within_turn: noinline_function(partial(self._run_in_shards, within_turn))
        )
        self._encode_function = noinline_function(self._encode)

    def _compile(self, part: parts.Step | parts.Model) -> _Compiled:
        if (compiled := self._compiled.get(part)) is None:
            compiled = self._compiled[part] = _COMPILERS[type(part)](part)
        return compiled

    @property
    def resources(self) -> list[object]:
        """Returns the variables, tables and kernels that a SavedModel must track."""
        compiled = (*self._steps, self._model, self.detokenizer)
        return [resource for part in compiled for resource in resources_in(part)]

    def encode(self, rows: tf.Tensor) -> Tokens:
        """Returns the tokens of the strings `rows`, `[rows]`, with their offsets.

        Offsets count bytes within each token's row. They are in order, and never overlap.
        """
        return self._encode_function(rows)

    def ids(self, rows: tf.Tensor, within_turn: bool = False) -> Ragged:
        """Returns the ids, `[tokens]`, and splits, `[rows + 1]`, of the strings `rows`, `[rows]`.

        A large batch uses more than one core. A row `within_turn` of a chat follows a special
        token, and holds none of its own, nor any of the `turn_markers`.
        """
        return self._ids_function(within_turn)(rows)

    def fast_path(self) -> FastPath | None:
        """Returns the shortcut for short requests, or None if this tokenizer has none."""
        if not isinstance(self._model, BpeModel) or self.description.template.adds_tokens:
            return None
        return FastPath(self._steps, self._model)

    def _run(self, rows: tf.Tensor, within_turn: bool) -> tuple[ModelTokens, tuple[Edit, ...]]:
        """Runs the steps and the model on `rows`, `[rows]`. Returns the tokens and the edits."""
        text = Text.of(rows)
        for step in self._steps:
            if isinstance(step, AddedFinder):
                text = step.without_special(text, self._turn_markers) if within_turn else step(text)
            elif isinstance(step, matching.Prefixer):
                text = step(text, opens_text=not within_turn)
            else:
                text = step(text)
        if self._has_no_words and isinstance(self._model, BpeModel) and self._model.only_merges:
            return self._model.tokenize_unsplit(text), text.edits
        return self._model(text), text.edits

    @property
    def _has_no_words(self) -> bool:
        """Tells whether steps split only at fixed texts, so that most segments are whole rows."""
        return not any(
            isinstance(step, parts.RuleSplit | parts.ClassSplit)
            or (isinstance(step, parts.Split) and not step.pattern.is_literal)
            for step in self.description.steps
        )

    def _run_in_shards(self, within_turn: bool, rows: tf.Tensor) -> Ragged:
        """Builds the body of `ids`."""
        run = self._run_function(within_turn)

        def ids_of(shard: tf.Tensor) -> Ragged:
            tokens, _ = run(shard)
            return tokens.ids, tokens.splits

        ids, splits = in_shards(ids_of, rows)
        return self._with_special_tokens(ids, splits)

    def _encode(self, rows: tf.Tensor) -> Tokens:
        """Builds the body of `encode`."""
        (ids, splits, extents), edits = self._run_function(False)(rows)
        start, end = self._model.spans(*extents)
        for edit in reversed(edits):
            start, end = edit.undo(start, end)
        # Of the tokens that one character became, the last covers it.
        end = tf.minimum(end, following(start, tf.int32.max))
        sizes = tf.strings.length(rows)
        row = row_of(splits)
        row_start = tf.gather(splits_of(sizes), row)
        row_size = tf.gather(sizes, row)

        def within_row(offsets: tf.Tensor) -> tf.Tensor:
            offsets = tf.clip_by_value(offsets - row_start, 0, row_size)
            # Special tokens cover no byte. They stand at the row's start or at its end.
            offsets, _ = self._framed(offsets, splits, 0, sizes[:, None])
            return offsets

        start, end = within_row(start), within_row(end)
        return Tokens(*self._with_special_tokens(ids, splits), start, end)

    def _with_special_tokens(self, ids: tf.Tensor, splits: tf.Tensor) -> Ragged:
        """Returns ragged rows of ids with those that the tokenizer itself puts round each."""
        template = self.description.template
        return self._framed(ids, splits, template.prefix, template.suffix)

    def _framed(
        self,
        values: tf.Tensor,
        splits: tf.Tensor,
        before: Sequence[int] | int,
        after: Sequence[int] | tf.Tensor,
    ) -> Ragged:
        """Returns ragged rows with a value for each token of the template's prefix and suffix.

        `before` broadcasts to `[rows, prefix]`, and `after` to `[rows, suffix]`.
        """
        template = self.description.template
        if not template.adds_tokens:
            return values, splits

        def in_every_row(fill: Sequence[int] | int | tf.Tensor, width: int) -> tf.RaggedTensor:
            dense = tf.zeros([tf.size(splits) - 1, width], tf.int32) + fill
            return tf.RaggedTensor.from_tensor(dense, row_splits_dtype=tf.int32)

        prefix = in_every_row(before, len(template.prefix))
        suffix = in_every_row(after, len(template.suffix))
        rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        framed = tf.concat([prefix, rows, suffix], 1)
        return framed.values, framed.row_splits
