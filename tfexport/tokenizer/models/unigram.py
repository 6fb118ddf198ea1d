"""Unigram: the best-scoring path through each word, in the reference's own arithmetic.

Paths such as `--`, `-` and `-`, `--` tie, and rounding picks the winner. SentencePiece's kernel
in TF-Serving rounds unlike both `tokenizers` and today's `sentencepiece`, so the search is ours.
"""

import numpy as np
import tensorflow as tf

from tfexport.ops import utf8
from tfexport.ops.ragged import lengths_of, positions, row_of, scatter, select, splits_of, take
from tfexport.ops.resources import Stored, Table
from tfexport.tokenizer.characters import ADDED, CODE_POINTS
from tfexport.tokenizer.description import UNKNOWN, Unigram
from tfexport.tokenizer.models.viterbi import NO_PIECE, Search
from tfexport.tokenizer.models.words import MISS, Pieces, WordModel, each_once, settle_unknown

_VECTOR = tf.TensorShape([None])
# Pieces are numbered from 2: 0 stands for no piece, and 1 for an unknown character.
_UNKNOWN = NO_PIECE + 1


class UnigramModel(WordModel):
    def __init__(self, model: Unigram) -> None:
        self._model = model
        texts, ids, scores = zip(*model.pieces, strict=True)
        number = {text: i for i, text in enumerate(texts, 2)}
        width = max(map(len, texts))
        self._ids = Stored([UNKNOWN, UNKNOWN, *ids])
        self._scores = Stored([-np.inf, model.unknown_score, *scores], model.dtype)

        # A trie of characters, and for each node the longest piece on the way to it.
        nodes, edges, longest = {"": 0}, {}, [_UNKNOWN]
        # For each piece, the pieces that it starts with, by length.
        prefixes = np.full((len(texts) + 2, width), NO_PIECE, np.int32)
        prefixes[:, 0] = _UNKNOWN
        for prefix in sorted({text[: i + 1] for text in texts for i in range(len(text))}, key=len):
            parent = nodes[prefix[:-1]]
            nodes[prefix] = edges[parent * CODE_POINTS + ord(prefix[-1])] = len(nodes)
            longest.append(piece := number.get(prefix, longest[parent]))
            if prefix in number:
                prefixes[piece] = prefixes[longest[parent]]
                prefixes[piece, len(prefix) - 1] = piece
        self._edges = Table(edges, -1, tf.int64)
        self._longest, self._prefixes = Stored(longest), Stored(prefixes)

    def pieces(self, words: tf.Tensor) -> Pieces:
        return each_once(words, lambda own: tf.where(tf.equal(own, ADDED), 0, MISS), self._search)

    def _search(self, words: tf.Tensor) -> Pieces:
        points, splits = utf8.decode(words)
        word = row_of(splits)
        longest = self._longest_at(points, take(splits[1:], word))
        # A row of a small table is copied far faster than its scores are looked up one by one.
        present, row = tf.unique(tf.concat([[NO_PIECE], longest], 0))
        scores = take(self._scores, tf.gather(self._prefixes, present))
        cuts = _path(Search(self._model, scores, row[1:], splits, word).last_lengths(), splits)
        piece = tf.gather_nd(
            self._prefixes, tf.stack([take(longest, cuts[:-1]), lengths_of(cuts) - 1], 1)
        )
        sizes = 1 + sum(tf.cast(points >= low, tf.int32) for low in (0x80, 0x800, 0x10000))
        sizes = lengths_of(take(splits_of(sizes), cuts))
        pieces = Pieces(take(self._ids, piece), sizes, tf.searchsorted(cuts, splits))
        return settle_unknown(words, pieces, self._model.unknown)

    def _longest_at(self, points: tf.Tensor, word_end: tf.Tensor) -> tf.Tensor:
        """The longest piece that starts at each character."""
        count, points = tf.size(points), tf.cast(points, tf.int64)

        def descend(depth: tf.Tensor, alive: tf.Tensor, nodes: tf.Tensor) -> tuple[tf.Tensor, ...]:
            alive = select(alive, alive + depth < take(word_end, alive))
            parents = tf.cast(take(nodes, alive), tf.int64)
            found = self._edges.lookup(parents * CODE_POINTS + take(points, alive + depth))
            # Deeper nodes have higher numbers.
            nodes = tf.maximum(nodes, scatter(alive, found, count))
            return depth + 1, select(alive, found >= 0), nodes

        *_, nodes = tf.while_loop(
            lambda _, alive, __: tf.size(alive) > 0,
            descend,
            (0, tf.range(count), tf.zeros([count], tf.int32)),
            shape_invariants=(tf.TensorShape([]), _VECTOR, _VECTOR),
        )
        return take(self._longest, nodes)


def _path(last_length: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """The tokens' splits, found by going back from each word's end in doubling hops."""
    places = tf.size(last_length) + 1
    back = tf.range(places) - tf.concat([[0], last_length], 0)
    longest = tf.reduce_max(lengths_of(splits))

    def hop(span: tf.Tensor, on_path: tf.Tensor, back: tf.Tensor) -> tuple[tf.Tensor, ...]:
        on_path |= scatter(select(back, on_path), True, places)
        return span * 2, on_path, take(back, back)

    _, on_path, _ = tf.while_loop(
        lambda span, *_: span < longest,
        hop,
        (1, scatter(splits, True, places), back),
        shape_invariants=(tf.TensorShape([]), _VECTOR, _VECTOR),
    )
    return positions(on_path)
