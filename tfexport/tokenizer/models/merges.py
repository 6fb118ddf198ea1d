"""Turns BPE merges into a SentencePiece model that gives the same tokens.

BPE merges the adjacent *pair* of lowest rank; SentencePiece merges the pair whose *result* has
the best score. Whenever BPE forms a token, the bytes inside it have merged just as they would
alone. So BPE only ever forms tokens that encode to themselves, each through the last merge of
that encoding. Keeping just those tokens, each scored by that merge, makes the two agree.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tfexport.tokenizer.alphabet import ALPHABET, spell
from tfexport.tokenizer.sentencepiece_proto import BPE_MODEL, UNKNOWN_PIECE, ModelProto

# This is the rank of a pair that has no merge. It is above every real rank.
_NO_MERGE = 1 << 60
_BYTES = [bytes([byte]) for byte in range(256)]


class Merge(NamedTuple):
    """A merge joins two adjacent pieces into one."""

    left: bytes
    right: bytes


def last_merges(merges: Sequence[tuple[bytes, bytes]]) -> list[Merge]:
    """Returns the merge that forms each piece that encodes to itself, in the order of rank."""
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    pieces = {left + right for left, right in merges}
    last_ranks = {_last_rank(piece, ranks) for piece in pieces}
    return [Merge(*merges[rank]) for rank in sorted(last_ranks - {_NO_MERGE})]


def _last_rank(piece: bytes, ranks: Mapping[tuple[bytes, bytes], int]) -> int:
    """Runs BPE on `piece`. Returns its last merge's rank, or `_NO_MERGE` if it stays in parts."""
    parts = [_BYTES[byte] for byte in piece]
    pair_ranks = [ranks.get(pair, _NO_MERGE) for pair in pairwise(parts)]
    lowest = _NO_MERGE
    while pair_ranks:
        lowest = min(pair_ranks)
        if lowest == _NO_MERGE:
            break
        index = pair_ranks.index(lowest)
        parts[index] += parts.pop(index + 1)
        del pair_ranks[index]
        if index < len(pair_ranks):
            pair_ranks[index] = ranks.get((parts[index], parts[index + 1]), _NO_MERGE)
        if index > 0:
            pair_ranks[index - 1] = ranks.get((parts[index - 1], parts[index]), _NO_MERGE)
    return lowest


def sentencepiece_model(pieces: Iterable[bytes]) -> bytes:
    """Returns a serialized model whose ids are the 256 bytes, `pieces`, and an unused unknown."""
    model = ModelProto()
    model.trainer_spec.model_type = BPE_MODEL
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = False
    model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.escape_whitespaces = False
    for character in ALPHABET:
        model.pieces.add(piece=character, score=0)
    for rank, piece in enumerate(pieces):
        model.pieces.add(piece=spell(piece), score=-rank)
    # The name is outside the alphabet, so no entry can have it.
    model.pieces.add(piece="⁇", type=UNKNOWN_PIECE)
    return model.SerializeToString()
