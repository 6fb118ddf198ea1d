"""BPE with no cache, in steps that each leave less for the next.

Each distinct word is looked up whole. The misses are cut where no merge can cross, and the parts
looked up in turn. The rest are merged side by side in a few rounds, and the few that need more
go to SentencePiece's BPE kernel.
"""

import tensorflow as tf

from tfexport.tokenizer import utf8
from tfexport.tokenizer.alphabet import ALPHABET
from tfexport.tokenizer.characters import ADDED
from tfexport.tokenizer.description import WORD_END, Bpe
from tfexport.tokenizer.flat import (
    assign,
    cut,
    gather_runs,
    positions,
    scatter,
    splits_of,
    to_bytes,
)
from tfexport.tokenizer.models.merges import last_merges, sentencepiece_model
from tfexport.tokenizer.models.rounds import Rounds
from tfexport.tokenizer.models.safe_cuts import SafeCuts
from tfexport.tokenizer.models.words import MISS, Pieces, WordModel, settle_unknown, whole_or_else
from tfexport.tokenizer.resources import Kernel, Stored, Table


class BpeModel(WordModel):
    def __init__(self, model: Bpe) -> None:
        self._model, ids = model, dict(model.pieces)
        merges = last_merges(model.merges)
        merged = [left + right for left, right in merges]
        pieces = [*(bytes([byte]) for byte in range(256)), *merged]
        self._kernel = Kernel(sentencepiece_model(merged))
        self._ids = Stored([ids[piece] for piece in pieces])
        self._sizes = Stored([len(piece) for piece in pieces])
        self._alphabet = tf.constant([ord(character) for character in ALPHABET])
        self._safe_cuts, self._rounds = SafeCuts(merges), Rounds(merges)

        formed = {piece: ids[piece] for piece in pieces if ids[piece] >= 0}
        self._formed = Table(formed | {ADDED: 0, ADDED + WORD_END: 0}, MISS)
        others = {piece: id_ for piece, id_ in ids.items() if id_ >= 0 and piece not in formed}
        self._never_formed = None
        if model.ignores_merges and others:
            self._never_formed = Table(others, MISS)

    def pieces(self, words: tf.Tensor) -> Pieces:
        if not self._model.marks_word_end:
            return whole_or_else(words, self._look_up, self._in_parts)
        pieces = whole_or_else(tf.strings.join([words, WORD_END]), self._look_up, self._in_parts)
        marks = scatter(pieces.splits[1:] - 1, len(WORD_END), tf.size(pieces.ids))
        return pieces._replace(sizes=pieces.sizes - marks)

    def _look_up(self, words: tf.Tensor) -> tf.Tensor:
        ids = self._formed.lookup(words)
        if self._never_formed is None:
            return ids
        return tf.maximum(ids, self._never_formed.lookup(words))

    def _in_parts(self, words: tf.Tensor) -> Pieces:
        joined, bounds = tf.strings.reduce_join(words), splits_of(tf.strings.length(words))
        is_safe = tf.concat([self._safe_cuts(to_bytes(joined)), [True]], 0)
        cuts = positions(is_safe | scatter(bounds, True, tf.size(is_safe)))
        pieces = whole_or_else(cut(joined, cuts), self._formed.lookup, self._merge)
        pieces = pieces._replace(splits=tf.gather(pieces.splits, tf.searchsorted(cuts, bounds)))
        return settle_unknown(words, pieces, self._model.unknown) if self._model.unknown else pieces

    def _merge(self, words: tf.Tensor) -> Pieces:
        numbers, splits, unfinished = self._rounds(words)
        rest = tf.gather(words, unfinished)
        codes = tf.cast(to_bytes(tf.strings.reduce_join(rest)), tf.int32)
        spelled = utf8.encode(tf.gather(self._alphabet, codes), splits_of(tf.strings.length(rest)))
        merged, merged_splits = self._kernel.tokenize(spelled)

        count = tf.size(words)
        numbers, splits = gather_runs(
            tf.concat([numbers, merged], 0),
            tf.concat([splits[:-1], tf.size(numbers) + merged_splits], 0),
            assign(tf.range(count), unfinished, count + tf.range(tf.size(rest))),
        )
        return Pieces(tf.gather(self._ids, numbers), tf.gather(self._sizes, numbers), splits)
