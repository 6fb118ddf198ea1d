"""BPE with no cache, in steps that each leave less for the next.

Each word is looked up whole. The distinct misses are cut where no merge can cross, and the parts
looked up in turn. The rest are merged side by side in a few rounds, and what needs more
goes to SentencePiece's BPE kernel. Where the misses are few, they go straight to the kernel.

A token travels as one int64, with its size in bytes above its id.
"""

from typing import Any

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import (
    Runs,
    choose,
    cut,
    from_either,
    scatter,
    splits_of,
    take,
    to_bytes,
    with_cuts,
)
from tfexport.ops.resources import Kernel, Stored, Table
from tfexport.tokenizer.alphabet import ALPHABET
from tfexport.tokenizer.characters import ADDED
from tfexport.tokenizer.description import WORD_END, Bpe
from tfexport.tokenizer.models.merges import last_merges, sentencepiece_model
from tfexport.tokenizer.models.rounds import Rounds
from tfexport.tokenizer.models.safe_cuts import SafeCuts
from tfexport.tokenizer.models.words import (
    MISS,
    Misses,
    Pieces,
    WordModel,
    found_in,
    settle_unknown,
)
from tfexport.tokenizer.text import Found, Text

# The kernel merges this many bytes in the time that the other steps take to start.
_FEW_BYTES = 400
_ID_BITS = 32


class BpeModel(WordModel):
    def __init__(self, model: Bpe) -> None:
        self._model, ids = model, dict(model.pieces)
        tokens = {piece: _packed(id_, len(piece)) for piece, id_ in ids.items()}
        merges = last_merges(model.merges)
        merged = [left + right for left, right in merges]
        pieces = [*(bytes([byte]) for byte in range(256)), *merged]
        self._kernel = Kernel(sentencepiece_model(merged))
        self._tokens = Stored([tokens[piece] for piece in pieces], tf.int64)
        self._alphabet = tf.constant([ord(character) for character in ALPHABET])
        self._safe_cuts, self._rounds = SafeCuts(merges), Rounds(merges)

        formed = {piece: tokens[piece] for piece in pieces if ids[piece] >= 0}
        formed |= {piece: _packed(0, len(piece)) for piece in (ADDED, ADDED + WORD_END)}
        # With `ignore_merges`, a word can be a token that no merge forms. A part of one cannot.
        others = {p: _flipped(t) for p, t in tokens.items() if ids[p] >= 0 and p not in formed}
        self._has_unformed = model.ignores_merges and bool(others)
        self._table = Table(formed | (others if self._has_unformed else {}), MISS, dtype=tf.int64)

    def pieces(self, words: tf.Tensor) -> Pieces:
        if not self._model.marks_word_end:
            return _unpacked(*self._encode(words))
        pieces = _unpacked(*self._encode(tf.strings.join([words, WORD_END])))
        marks = scatter(pieces.splits[1:] - 1, len(WORD_END), tf.size(pieces.ids))
        return pieces._replace(sizes=pieces.sizes - marks)

    def without_words(self, text: Text) -> Found:
        """The same as a call, for a model that `only_merges` and text that no step has split."""
        text = text.cut_before(self._safe_cuts(text.content.data))
        return found_in(text, _unpacked(*self._of_parts(text.segments)))

    @property
    def only_merges(self) -> bool:
        """Whether a word's tokens are just what the merges make of its bytes."""
        return not (self._model.marks_word_end or self._model.unknown or self._has_unformed)

    def safe_cuts(self, joined: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
        """`bounds`, and the commonest other places where a word may be cut."""
        return with_cuts(bounds, self._safe_cuts.by_pairs(to_bytes(joined)))

    def ids_of_few(self, words: tf.Tensor) -> Runs:
        """In the fewest ops, for a model that `only_merges` and words that are no added token."""
        whole = self._table.lookup(words)
        is_miss = tf.equal(whole, MISS)
        missed = _joined(choose(is_miss, words, tf.zeros_like(words)))
        merged = self._tokens_of(*self._by_kernel(*missed))
        each = tf.range(count := tf.size(words))
        which = choose(is_miss, count + each, each)
        tokens, splits = from_either((whole, each), merged, which)
        return tf.cast(tokens, tf.int32), splits

    def _encode(self, words: tf.Tensor) -> Runs:
        whole = self._table.lookup(words)
        if self._has_unformed:
            whole = tf.maximum(whole, _flipped(whole))
        misses = Misses(words, whole)
        joined, bounds = _joined(misses.words)
        tokens, splits = tf.cond(
            tf.strings.length(joined) <= _FEW_BYTES,
            lambda: self._tokens_of(*self._by_kernel(joined, bounds)),
            lambda: self._in_parts(joined, bounds),
        )
        if rule := self._model.unknown:
            ids, sizes, splits = settle_unknown(misses.words, _unpacked(tokens, splits), rule)
            tokens = _packed(tf.cast(ids, tf.int64), tf.cast(sizes, tf.int64))
        return misses.filled(whole, tokens, splits)

    def _in_parts(self, joined: tf.Tensor, bounds: tf.Tensor) -> Runs:
        cuts = with_cuts(bounds, self._safe_cuts(to_bytes(joined)))
        tokens, splits = self._of_parts(cut(joined, cuts))
        return tokens, tf.gather(splits, tf.searchsorted(cuts, bounds))

    def _of_parts(self, parts: tf.Tensor) -> Runs:
        whole = self._table.lookup(parts)
        misses = Misses(parts, whole := tf.maximum(whole, MISS) if self._has_unformed else whole)
        return misses.filled(whole, *self._tokens_of(*self._merge(misses.words)))

    def _merge(self, words: tf.Tensor) -> Runs:
        return self._rounds(words, lambda rest: self._by_kernel(*_joined(rest)))

    def _by_kernel(self, joined: tf.Tensor, bounds: tf.Tensor) -> Runs:
        spelled = tf.gather(self._alphabet, tf.cast(to_bytes(joined), tf.int32))
        return self._kernel.tokenize(utf8.encode(spelled, bounds))

    def _tokens_of(self, numbers: tf.Tensor, splits: tf.Tensor) -> Runs:
        """The rounds and the kernel number a token by its byte, or by the rank of its merge."""
        return take(self._tokens, numbers), splits


def _joined(words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.strings.reduce_join(words), splits_of(tf.strings.length(words))


def _packed(id_: Any, size: Any) -> Any:
    return size * 2**_ID_BITS + id_ % 2**_ID_BITS


def _flipped(token: Any) -> Any:
    """From above `MISS` to below it, or back."""
    return 2 * MISS - token


def _unpacked(tokens: tf.Tensor, splits: tf.Tensor) -> Pieces:
    sizes = tf.bitwise.right_shift(tokens, _ID_BITS)
    return Pieces(tf.cast(tokens, tf.int32), tf.cast(sizes, tf.int32), splits)
