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

_NO_MERGE = 1 << 60
_BYTES = [bytes([byte]) for byte in range(256)]


class Merge(NamedTuple):
    left: bytes
    right: bytes


def last_merges(merges: Sequence[tuple[bytes, bytes]]) -> list[Merge]:
    """For each piece that encodes to itself, the merge that forms it, from first to last."""
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    last = {_last_rank(piece, ranks) for piece in {left + right for left, right in merges}}
    return [Merge(*merges[rank]) for rank in sorted(last - {_NO_MERGE})]


def _last_rank(piece: bytes, ranks: Mapping[tuple[bytes, bytes], int]) -> int:
    parts, best = [_BYTES[byte] for byte in piece], _NO_MERGE
    pending = [ranks.get(pair, _NO_MERGE) for pair in pairwise(parts)]
    while pending and (best := min(pending)) != _NO_MERGE:
        at = pending.index(best)
        parts[at] += parts.pop(at + 1)
        del pending[at]
        if at < len(pending):
            pending[at] = ranks.get((parts[at], parts[at + 1]), _NO_MERGE)
        if at:
            pending[at - 1] = ranks.get((parts[at - 1], parts[at]), _NO_MERGE)
    return best


def sentencepiece_model(pieces: Iterable[bytes]) -> bytes:
    """A model whose ids are: the 256 bytes, then `pieces` in order, then an unused unknown."""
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
