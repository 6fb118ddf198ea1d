"""Unigram takes the best-scoring path through each word, in the reference's own arithmetic.

Paths such as `--`, `-` and `-`, `--` tie, and rounding picks the winner. SentencePiece's kernel
in TF-Serving rounds unlike both `tokenizers` and today's `sentencepiece`, so the search is ours.
"""

import numpy as np
import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import cut, lengths_of, positions, row_of, scatter, select, splits_of, take
from tfexport.ops.resources import StoredArray, Table
from tfexport.tokenizer.characters import ADDED_TOKEN_BYTE, CODE_POINTS
from tfexport.tokenizer.description import UNKNOWN, Unigram
from tfexport.tokenizer.models.viterbi import NO_PIECE, Viterbi
from tfexport.tokenizer.models.words import (
    MISS,
    WordModel,
    WordTokens,
    resolve_unknown,
    tokenize_distinct,
)

_VECTOR = tf.TensorShape([None])
# Pieces are numbered in this order: no piece, an unknown character, and then the model's pieces.
_UNKNOWN_PIECE = NO_PIECE + 1
_FIRST_PIECE = NO_PIECE + 2
# From each of these code points on, a character takes one more byte in UTF-8.
_UTF8_THRESHOLDS = (0x80, 0x800, 0x10000)


class UnigramModel(WordModel):
    """This finds the pieces at each character with a trie, and the best path with `Viterbi`."""

    def __init__(self, model: Unigram) -> None:
        self._model = model
        texts, ids, scores = zip(*model.pieces, strict=True)
        piece_of_text = {text: number for number, text in enumerate(texts, _FIRST_PIECE)}
        width = max(map(len, texts))
        self._ids = StoredArray([UNKNOWN, UNKNOWN, *ids])
        self._scores = StoredArray([-np.inf, model.unknown_score, *scores], model.dtype)

        # The trie has a node for each prefix of a piece. An edge's key is a node and a character.
        nodes = {"": 0}
        edges = {}
        # For each node, this holds the longest piece on the way to it.
        longest_piece = [_UNKNOWN_PIECE]
        # For each piece, this holds the pieces that it starts with, by length.
        prefix_pieces = np.full((_FIRST_PIECE + len(texts), width), NO_PIECE, np.int32)
        prefix_pieces[:, 0] = _UNKNOWN_PIECE
        prefixes = {text[: i + 1] for text in texts for i in range(len(text))}
        for node, prefix in enumerate(sorted(prefixes, key=len), 1):
            parent = nodes[prefix[:-1]]
            nodes[prefix] = node
            edges[parent * CODE_POINTS + ord(prefix[-1])] = node
            piece = piece_of_text.get(prefix, longest_piece[parent])
            longest_piece.append(piece)
            if prefix in piece_of_text:
                prefix_pieces[piece] = prefix_pieces[longest_piece[parent]]
                prefix_pieces[piece, len(prefix) - 1] = piece
        self._edges = Table(edges, -1, tf.int64)
        self._longest_piece = StoredArray(longest_piece)
        self._prefix_pieces = StoredArray(prefix_pieces)
        unknown = model.unknown
        self._spelled = Table(dict(unknown.spelled), unknown.id) if unknown.spelled else None

    def tokenize_words(self, words: tf.Tensor) -> WordTokens:
        """Returns the tokens of `words`, `[words]`."""
        return tokenize_distinct(words, _skip_added, self._search)

    def _search(self, words: tf.Tensor) -> WordTokens:
        """Returns the tokens on the best path through each of `words`, `[words]`."""
        code_points, splits = utf8.decode(words)
        word_of_character = row_of(splits)
        longest = self._longest_piece_at(code_points, take(splits[1:], word_of_character))
        # A row of a small table is copied far faster than its scores are looked up one by one.
        present, score_rows = tf.unique(tf.concat([[NO_PIECE], longest], 0))
        scores = take(self._scores, tf.gather(self._prefix_pieces, present))
        search = Viterbi(self._model, scores, score_rows[1:], splits, word_of_character)
        cuts = _backtrack(search.last_lengths(), splits)
        pieces = tf.gather_nd(
            self._prefix_pieces, tf.stack([take(longest, cuts[:-1]), lengths_of(cuts) - 1], 1)
        )
        character_sizes = 1 + sum(tf.cast(code_points >= low, tf.int32) for low in _UTF8_THRESHOLDS)
        sizes = lengths_of(take(splits_of(character_sizes), cuts))
        tokens = WordTokens(take(self._ids, pieces), sizes, tf.searchsorted(cuts, splits))
        tokens = resolve_unknown(words, tokens, self._model.unknown)
        if self._spelled is None:
            return tokens
        texts = cut(tf.strings.reduce_join(words), splits_of(tokens.sizes))
        is_unknown = tf.equal(tokens.ids, self._model.unknown.id)
        return tokens._replace(ids=tf.where(is_unknown, self._spelled.lookup(texts), tokens.ids))

    def _longest_piece_at(self, code_points: tf.Tensor, word_end: tf.Tensor) -> tf.Tensor:
        """Returns the longest piece that starts at each character and ends within its word.

        `word_end` is where each character's word ends. All are `[characters]`.
        """
        num_characters = tf.size(code_points)
        code_points = tf.cast(code_points, tf.int64)

        # `active` holds the characters whose walk down the trie has not yet ended.
        def descend(depth: tf.Tensor, active: tf.Tensor, nodes: tf.Tensor) -> tuple[tf.Tensor, ...]:
            active = select(active, active + depth < take(word_end, active))
            parents = tf.cast(take(nodes, active), tf.int64)
            children = self._edges.lookup(parents * CODE_POINTS + take(code_points, active + depth))
            # Deeper nodes have higher numbers.
            nodes = tf.maximum(nodes, scatter(active, children, num_characters))
            return depth + 1, select(active, children >= 0), nodes

        _, _, nodes = tf.while_loop(
            lambda depth, active, nodes: tf.size(active) > 0,
            descend,
            (0, tf.range(num_characters), tf.zeros([num_characters], tf.int32)),
            shape_invariants=(tf.TensorShape([]), _VECTOR, _VECTOR),
        )
        return take(self._longest_piece, nodes)


def _skip_added(words: tf.Tensor) -> tf.Tensor:
    """Returns a placeholder id for each added token, and `MISS` for other words, `[words]`."""
    return tf.where(tf.equal(words, ADDED_TOKEN_BYTE), 0, MISS)


def _backtrack(last_lengths: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Returns the characters at which tokens start, and then the last one's end, `[tokens + 1]`.

    `last_lengths`, `[characters]`, comes from `Viterbi`, and `splits`, `[words + 1]`, divides it
    into words. The path is followed back from each word's end in hops that double.
    """
    num_places = tf.size(last_lengths) + 1
    back_pointers = tf.range(num_places) - tf.concat([[0], last_lengths], 0)
    max_word_length = tf.reduce_max(lengths_of(splits))

    def hop(span: tf.Tensor, on_path: tf.Tensor, back: tf.Tensor) -> tuple[tf.Tensor, ...]:
        on_path |= scatter(select(back, on_path), True, num_places)
        return span * 2, on_path, take(back, back)

    _, on_path, _ = tf.while_loop(
        lambda span, *_: span < max_word_length,
        hop,
        (1, scatter(splits, True, num_places), back_pointers),
        shape_invariants=(tf.TensorShape([]), _VECTOR, _VECTOR),
    )
    return positions(on_path)
