"""An export's whole vocabulary, read through its signatures."""

from itertools import pairwise

import numpy as np

from tfexport.client.api import Client
from tfexport.errors import RowError
from tfexport.progress import log, step

_IDS_A_REQUEST = 8192
# Each unused id costs about two requests to find.
_MOST_UNUSED_IDS = 4096


def read_vocabulary(client: Client, name: str) -> dict[int, tuple[str, bytes]]:
    """For each id, its entry and the bytes that it stands for. The client must raise its errors."""
    step(f"Reading the vocabulary of {name}")
    tokenizer = client.model.manifest_with("pieces").tokenizer
    assert tokenizer
    pieces = _all_pieces(client, size := tokenizer.vocabulary_size)
    if len(pieces) < size:
        log.warning("The ids of %s are so sparse that some are left out.", name)
    return _entries(client, pieces)


def _all_pieces(client: Client, size: int) -> dict[int, str]:
    pieces: dict[int, str] = {}
    start = 0
    while len(pieces) < size and start - len(pieces) < _MOST_UNUSED_IDS:
        ids = range(start, start + min(size - len(pieces), _IDS_A_REQUEST))
        pieces |= _pieces(client, ids)
        start = ids.stop
    return pieces


def _pieces(client: Client, ids: range) -> dict[int, str]:
    """One unused id fails its whole row, so a row that fails is halved."""
    try:
        return dict(zip(ids, client.pieces([ids])[0], strict=True))
    except RowError as error:
        if error.code != "invalid_id":
            raise
    half = len(ids) // 2
    return _pieces(client, ids[:half]) | _pieces(client, ids[half:]) if half else {}


def _entries(client: Client, pieces: dict[int, str]) -> dict[int, tuple[str, bytes]]:
    """Each id's bytes, in a few long rows rather than a row for each.

    The ids are spelled twice, with one letter between them and with another. The two texts
    differ just at those letters, whatever bytes the ids stand for.
    """
    letters = [i for i, p in pieces.items() if len(p) == 1 and p.isascii() and p.isalnum()][:2]
    ids = list(pieces)
    if len(letters) < 2:
        spelled = client.detokenize_bytes([[id_] for id_ in ids])
    else:
        # WordPiece puts a space before each letter but the first.
        once, twice = client.detokenize_bytes([letters[:1], letters[:1] * 2])
        gap, spelled = len(twice) - len(once) - 1, []
        for start in range(0, len(ids), _IDS_A_REQUEST):
            part = ids[start : start + _IDS_A_REQUEST]
            rows = [[letter, *(i for id_ in part for i in (id_, letter))] for letter in letters]
            one, other = client.detokenize_bytes(rows)
            marks = np.flatnonzero(np.frombuffer(one, np.uint8) != np.frombuffer(other, np.uint8))
            spelled += [one[left + 1 : right - gap] for left, right in pairwise(marks.tolist())]
    return {id_: (pieces[id_], data) for id_, data in zip(ids, spelled, strict=True)}
