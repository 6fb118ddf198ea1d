"""Turns BPE merges into a SentencePiece model that gives the same tokens.

BPE merges the adjacent *pair* of lowest rank; SentencePiece merges the pair whose *result* has
the best score. Whenever BPE forms a token, the bytes inside it have merged just as they would
alone. So BPE only ever forms tokens that encode to themselves, each through the last merge of
that encoding. Keeping just those tokens, each scored by that merge, makes the two agree.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from tfexport.tokenizer.alphabet import ALPHABET, unspell
from tfexport.tokenizer.sentencepiece_proto import BPE_MODEL, UNKNOWN_PIECE, ModelProto

_NO_MERGE = 1 << 60


def reachable_pieces(merges: Sequence[tuple[str, str]]) -> dict[str, int]:
    """The merged pieces that encode to themselves, each with the rank of its last merge."""
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    results = (piece for piece in dict.fromkeys(map("".join, merges)) if unspell(piece))
    scored = ((piece, _last_rank(piece, ranks)) for piece in results)
    return {piece: rank for piece, rank in scored if rank != _NO_MERGE}


def _last_rank(piece: str, ranks: Mapping[tuple[str, str], int]) -> int:
    parts, best = list(piece), _NO_MERGE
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


def sentencepiece_model(pieces: Mapping[str, int]) -> bytes:
    """A model whose ids are: the 256 bytes, then `pieces` in order, then an unused unknown."""
    model = ModelProto()
    model.trainer_spec.model_type = BPE_MODEL
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = False
    model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.escape_whitespaces = False
    for character in ALPHABET:
        model.pieces.add(piece=character, score=0)
    for piece, rank in pieces.items():
        model.pieces.add(piece=piece, score=-rank)
    # The name is outside the alphabet, so no entry can have it.
    model.pieces.add(piece="⁇", type=UNKNOWN_PIECE)
    return model.SerializeToString()
