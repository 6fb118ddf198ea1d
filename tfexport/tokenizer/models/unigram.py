"""Unigram: the best-scoring path through each word, in the reference's own arithmetic.

Paths such as `--`, `-` and `-`, `--` tie, and rounding picks the winner. SentencePiece's kernel
in TF-Serving rounds unlike both `tokenizers` and today's `sentencepiece`, so the search is here:
one step for each character of the longest word, with all words side by side.
"""

import numpy as np
import tensorflow as tf

from tfexport.tokenizer import utf8
from tfexport.tokenizer.characters import ADDED, CODE_POINTS
from tfexport.tokenizer.description import UNKNOWN, Unigram
from tfexport.tokenizer.flat import (
    lengths_of,
    positions,
    row_of,
    scatter,
    select,
    splits_of,
)
from tfexport.tokenizer.models.words import MISS, Pieces, WordModel, settle_unknown, whole_or_else
from tfexport.tokenizer.resources import Stored, Table

_VECTOR = tf.TensorShape([None])
# Pieces are numbered from 2: 0 stands for no piece, and 1 for an unknown character.
_NONE, _UNKNOWN = 0, 1


class UnigramModel(WordModel):
    def __init__(self, model: Unigram) -> None:
        self._model = model
        texts, ids, scores = zip(*model.pieces, strict=True)
        number = {text: i for i, text in enumerate(texts, 2)}
        self._width = max(map(len, texts))
        self._ids = Stored([UNKNOWN, UNKNOWN, *ids])
        self._scores = Stored([-np.inf, model.unknown_score, *scores], model.dtype)

        # A trie of characters, and for each node the longest piece on the way to it.
        nodes, edges, longest = {"": 0}, {}, [_UNKNOWN]
        # For each piece, the pieces that it starts with, by length.
        prefixes = np.full((len(texts) + 2, self._width), _NONE, np.int32)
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
        return whole_or_else(words, tf.where(tf.equal(words, ADDED), 0, MISS), self._search)

    def _search(self, words: tf.Tensor) -> Pieces:
        points, splits = utf8.decode(words)
        word = row_of(splits)
        longest = self._longest_at(points, tf.gather(splits[1:], word))
        last_length = self._last_lengths(longest, splits, word)
        cuts = _path(last_length, splits)
        piece = tf.gather_nd(
            self._prefixes, tf.stack([tf.gather(longest, cuts[:-1]), lengths_of(cuts) - 1], 1)
        )
        sizes = 1 + sum(tf.cast(points >= low, tf.int32) for low in (0x80, 0x800, 0x10000))
        sizes = lengths_of(tf.gather(splits_of(sizes), cuts))
        pieces = Pieces(tf.gather(self._ids, piece), sizes, tf.searchsorted(cuts, splits))
        return settle_unknown(words, pieces, self._model.unknown)

    def _longest_at(self, points: tf.Tensor, word_end: tf.Tensor) -> tf.Tensor:
        """The longest piece that starts at each character."""
        count, points = tf.size(points), tf.cast(points, tf.int64)

        def descend(depth: tf.Tensor, alive: tf.Tensor, nodes: tf.Tensor) -> tuple[tf.Tensor, ...]:
            alive = select(alive, alive + depth < tf.gather(word_end, alive))
            parents = tf.cast(tf.gather(nodes, alive), tf.int64)
            found = self._edges.lookup(parents * CODE_POINTS + tf.gather(points, alive + depth))
            # Deeper nodes have higher numbers.
            nodes = tf.maximum(nodes, scatter(alive, found, count))
            return depth + 1, select(alive, found >= 0), nodes

        *_, nodes = tf.while_loop(
            lambda _, alive, __: tf.size(alive) > 0,
            descend,
            (0, tf.range(count), tf.zeros([count], tf.int32)),
            shape_invariants=(tf.TensorShape([]), _VECTOR, _VECTOR),
        )
        return tf.gather(self._longest, nodes)

    def _last_lengths(self, longest: tf.Tensor, splits: tf.Tensor, word: tf.Tensor) -> tf.Tensor:
        """For each character, the length of the last piece on the best path that ends with it."""
        # With the longest word first, those still going are always the first few.
        lengths = lengths_of(splits)
        order = tf.argsort(lengths, direction="DESCENDING")
        steps = tf.maximum(tf.reduce_max(lengths), 0)
        going = tf.searchsorted(-tf.gather(lengths, order), -tf.range(steps))
        turns = splits_of(going)
        step_of = tf.range(tf.size(word)) - tf.gather(splits, word)
        slot = tf.gather(turns, step_of) + tf.gather(tf.math.invert_permutation(order), word)
        longest = tf.reshape(scatter(slot, longest, tf.size(slot)), [-1])
        reach, reset_at = tf.range(1, self._width + 1), self._model.reset_at
        prefixes, piece_scores = map(tf.convert_to_tensor, (self._prefixes, self._scores))
        nothing = tf.constant(-np.inf, self._model.dtype)

        # `best` holds the scores from here on; `came`, the last length of those past here.
        def advance(
            step: tf.Tensor, best: tf.Tensor, came: tf.Tensor, chosen: tf.TensorArray
        ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.TensorArray]:
            count = going[step]
            own = tf.slice(longest, [turns[step]], [count])
            here, ahead = best[:count, :1], best[:count, 1:]
            if reset_at:
                shift = tf.where(tf.abs(here) > reset_at, here, 0.0)
                here, ahead = here - shift, ahead - shift
            scores = here + tf.gather(piece_scores, tf.gather(prefixes, own))
            ahead = tf.pad(ahead, [[0, 0], [0, 1]], constant_values=nothing)
            came = tf.where(scores > ahead, reach, tf.pad(came[:count, 1:], [[0, 0], [0, 1]]))
            return step + 1, tf.maximum(scores, ahead), came, chosen.write(step, came[:, 0])

        came = tf.zeros([tf.size(order), self._width], tf.int32)
        best = tf.where(came + reach > 1, nothing, tf.zeros_like(nothing))
        chosen = tf.TensorArray(tf.int32, steps + 1, infer_shape=False, element_shape=_VECTOR)
        matrix = tf.TensorShape([None, self._width])
        *_, chosen = tf.while_loop(
            lambda step, *_: step < steps,
            advance,
            (0, best, came, chosen),
            shape_invariants=(tf.TensorShape([]), matrix, matrix, tf.TensorShape(None)),
            parallel_iterations=1,
        )
        return tf.gather(chosen.write(steps, tf.zeros([0], tf.int32)).concat(), slot)


def _path(last_length: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """The tokens' splits, found by going back from each word's end in doubling hops."""
    places = tf.size(last_length) + 1
    back = tf.range(places) - tf.concat([[0], last_length], 0)
    longest = tf.reduce_max(lengths_of(splits))

    def hop(span: tf.Tensor, on_path: tf.Tensor, back: tf.Tensor) -> tuple[tf.Tensor, ...]:
        on_path |= scatter(select(back, on_path), True, places)
        return span * 2, on_path, tf.gather(back, back)

    _, on_path, _ = tf.while_loop(
        lambda span, *_: span < longest,
        hop,
        (1, scatter(splits, True, places), back),
        shape_invariants=(tf.TensorShape([]), _VECTOR, _VECTOR),
    )
    return positions(on_path)
