"""Runs BPE with no cache, in stages that each leave less for the next.

Each word is looked up whole. The distinct misses are cut where no merge can cross, and the parts
looked up in turn. The rest are merged side by side in a few rounds, and what needs more
goes to SentencePiece's BPE kernel. Where the misses are few, they go straight to the kernel.

A token travels *packed* in one int64, with its size in bytes above its id. The rounds and the
kernel know it by its *number* instead: its byte, or 256 plus the rank of its merge.
"""

from typing import TypeVar

import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import (
    Ragged,
    choose,
    cut,
    gather_from_two,
    scatter,
    splits_of,
    take,
    to_bytes,
    with_cuts,
)
from tfexport.ops.resources import SentencePieceKernel, StoredArray, Table
from tfexport.tokenizer.alphabet import ALPHABET
from tfexport.tokenizer.characters import ADDED_TOKEN_BYTE
from tfexport.tokenizer.description import WORD_END, Bpe
from tfexport.tokenizer.models.merges import last_merges, sentencepiece_model
from tfexport.tokenizer.models.rounds import MergeRounds
from tfexport.tokenizer.models.safe_cuts import SafeCuts
from tfexport.tokenizer.models.words import (
    MISS,
    Misses,
    WordModel,
    WordTokens,
    group_by_row,
    resolve_unknown,
)
from tfexport.tokenizer.text import ModelTokens, Text

# The kernel merges this many bytes in the time that the other stages take to start.
_FEW_BYTES = 400
# A packed token holds its id in this many low bits.
_ID_BITS = 32

_IntOrTensor = TypeVar("_IntOrTensor", int, tf.Tensor)


class BpeModel(WordModel):
    """This runs a BPE model over bytes."""

    def __init__(self, model: Bpe) -> None:
        ids = dict(model.pieces)
        packed = {piece: _pack(id_, len(piece)) for piece, id_ in ids.items()}
        merges = last_merges(model.merges)
        merged_pieces = [left + right for left, right in merges]
        piece_of_number = [*(bytes([byte]) for byte in range(256)), *merged_pieces]
        self._model = model
        self._kernel = SentencePieceKernel(sentencepiece_model(merged_pieces))
        self._packed_of_number = StoredArray([packed[piece] for piece in piece_of_number], tf.int64)
        self._alphabet = tf.constant([ord(character) for character in ALPHABET])
        self._safe_cuts = SafeCuts(merges)
        self._rounds = MergeRounds(merges)

        table = {piece: packed[piece] for piece in piece_of_number if ids[piece] >= 0}
        table |= {
            piece: _pack(0, len(piece)) for piece in (ADDED_TOKEN_BYTE, ADDED_TOKEN_BYTE + WORD_END)
        }
        # With `ignore_merges`, a word can be a token that no merge forms. A part of a word cannot,
        # so the table marks these tokens by holding them below `MISS`.
        whole_word_only = {
            piece: _mirror(token)
            for piece, token in packed.items()
            if ids[piece] >= 0 and piece not in table
        }
        self._has_whole_word_tokens = model.ignores_merges and bool(whole_word_only)
        if self._has_whole_word_tokens:
            table |= whole_word_only
        self._table = Table(table, MISS, dtype=tf.int64)

    def tokenize_words(self, words: tf.Tensor) -> WordTokens:
        """Returns the tokens of `words`, `[words]`."""
        if not self._model.marks_word_end:
            return _unpack(*self._encode_words(words))
        tokens = _unpack(*self._encode_words(tf.strings.join([words, WORD_END])))
        suffix_sizes = scatter(tokens.splits[1:] - 1, len(WORD_END), tf.size(tokens.ids))
        return tokens._replace(sizes=tokens.sizes - suffix_sizes)

    def tokenize_unsplit(self, text: Text) -> ModelTokens:
        """Returns what a call would, for text that no step has split into words.

        That is the ids, `[tokens]`, their row splits, `[rows + 1]`, and their sizes, `[tokens]`.
        The model must be one for which `only_merges` holds.
        """
        text = text.cut_before(self._safe_cuts(text.content.data))
        return group_by_row(text, _unpack(*self._encode_parts(text.segments)))

    @property
    def only_merges(self) -> bool:
        """Tells whether a word's tokens are just what the merges make of its bytes."""
        model = self._model
        return not (model.marks_word_end or model.unknown or self._has_whole_word_tokens)

    def safe_cuts(self, joined: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
        """Adds to `bounds`, `[words + 1]`, the commonest places where a word may be cut.

        `joined` is the scalar text, and the result holds byte offsets into it, `[parts + 1]`.
        """
        return with_cuts(bounds, self._safe_cuts.by_pairs(to_bytes(joined)))

    def fast_path_ids(self, words: tf.Tensor) -> Ragged:
        """Returns the ids, `[tokens]`, and splits, `[words + 1]`, of `words` in the fewest ops.

        The model must be one for which `only_merges` holds, and no word may be an added token.
        """
        looked_up = self._table.lookup(words)
        is_miss = tf.equal(looked_up, MISS)
        joined, bounds = _join(choose(is_miss, words, tf.zeros_like(words)))
        merged = self._pack_numbers(*self._run_kernel(joined, bounds))
        num_words = tf.size(words)
        indices = tf.range(num_words)
        run_of_word = choose(is_miss, num_words + indices, indices)
        packed, splits = gather_from_two((looked_up, indices), merged, run_of_word)
        return tf.cast(packed, tf.int32), splits

    def _encode_words(self, words: tf.Tensor) -> Ragged:
        """Returns the packed tokens, `[tokens]`, and splits, `[words + 1]`, of `words`."""
        looked_up = self._table.lookup(words)
        if self._has_whole_word_tokens:
            looked_up = tf.maximum(looked_up, _mirror(looked_up))
        misses = Misses(words, looked_up)
        joined, bounds = _join(misses.words)
        packed, splits = tf.cond(
            tf.strings.length(joined) <= _FEW_BYTES,
            lambda: self._pack_numbers(*self._run_kernel(joined, bounds)),
            lambda: self._cut_and_encode(joined, bounds),
        )
        if rule := self._model.unknown:
            ids, sizes, splits = resolve_unknown(misses.words, _unpack(packed, splits), rule)
            packed = _pack(tf.cast(ids, tf.int64), tf.cast(sizes, tf.int64))
        return misses.fill_in(looked_up, packed, splits)

    def _cut_and_encode(self, joined: tf.Tensor, bounds: tf.Tensor) -> Ragged:
        """Cuts the words that `_join` gave at their safe places, and encodes the parts.

        Returns the packed tokens, `[tokens]`, and their splits, `[words + 1]`.
        """
        cuts = with_cuts(bounds, self._safe_cuts(to_bytes(joined)))
        packed, part_splits = self._encode_parts(cut(joined, cuts))
        return packed, tf.gather(part_splits, tf.searchsorted(cuts, bounds))

    def _encode_parts(self, parts: tf.Tensor) -> Ragged:
        """Returns the packed tokens, `[tokens]`, and splits, `[parts + 1]`, of parts of words."""
        looked_up = self._table.lookup(parts)
        if self._has_whole_word_tokens:
            looked_up = tf.maximum(looked_up, MISS)
        misses = Misses(parts, looked_up)
        numbers, splits = self._rounds(misses.words, lambda rest: self._run_kernel(*_join(rest)))
        return misses.fill_in(looked_up, *self._pack_numbers(numbers, splits))

    def _run_kernel(self, joined: tf.Tensor, bounds: tf.Tensor) -> Ragged:
        """Returns the token numbers, `[tokens]`, and splits, `[words + 1]`, of joined words."""
        spelled = tf.gather(self._alphabet, tf.cast(to_bytes(joined), tf.int32))
        return self._kernel.tokenize(utf8.encode(spelled, bounds))

    def _pack_numbers(self, numbers: tf.Tensor, splits: tf.Tensor) -> Ragged:
        """Turns token numbers into packed tokens, both `[tokens]`, and passes `splits` through."""
        return take(self._packed_of_number, numbers), splits


def _join(words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `words` as one scalar string, and their byte offsets in it, `[words + 1]`."""
    return tf.strings.reduce_join(words), splits_of(tf.strings.length(words))


def _pack(id_: _IntOrTensor, size: _IntOrTensor) -> _IntOrTensor:
    """Packs an id, which may be negative, with a size. Tensors are packed elementwise."""
    return size * 2**_ID_BITS + id_ % 2**_ID_BITS


def _mirror(packed: _IntOrTensor) -> _IntOrTensor:
    """Moves a packed token from above `MISS` to below it, or back. Tensors move elementwise."""
    return 2 * MISS - packed


def _unpack(packed: tf.Tensor, splits: tf.Tensor) -> WordTokens:
    """Takes packed tokens, `[tokens]`, apart into ids and sizes. `splits` is `[words + 1]`."""
    sizes = tf.bitwise.right_shift(packed, _ID_BITS)
    return WordTokens(tf.cast(packed, tf.int32), tf.cast(sizes, tf.int32), splits)
