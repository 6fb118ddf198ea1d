"""Reads an export's whole vocabulary through its signatures."""

from itertools import pairwise

import numpy as np

from tfexport.client.api import Client
from tfexport.errors import RowError
from tfexport.progress import log, step

_IDS_A_REQUEST = 8192
# Each unused id costs about two requests to find.
_MAX_UNUSED_IDS = 4096


def read_vocabulary(client: Client, name: str) -> dict[int, tuple[str, bytes]]:
    """Returns each id's piece and the bytes that it stands for. `client` must raise its errors."""
    step(f"Reading the vocabulary of {name}")
    tokenizer = client.model.manifest_with("pieces").tokenizer
    assert tokenizer
    pieces = _all_pieces(client, tokenizer.vocabulary_size)
    if len(pieces) < tokenizer.vocabulary_size:
        log.warning("The ids of %s are so sparse that some are left out.", name)
    return _with_bytes(client, pieces)


def _all_pieces(client: Client, size: int) -> dict[int, str]:
    pieces: dict[int, str] = {}
    start = 0
    while len(pieces) < size and start - len(pieces) < _MAX_UNUSED_IDS:
        ids = range(start, start + min(size - len(pieces), _IDS_A_REQUEST))
        pieces |= _pieces(client, ids)
        start = ids.stop
    return pieces


def _pieces(client: Client, ids: range) -> dict[int, str]:
    """Returns the piece of each used id. One unused id fails a row, which is then halved."""
    try:
        return dict(zip(ids, client.pieces([ids])[0], strict=True))
    except RowError as error:
        if error.code != "invalid_id":
            raise
    half = len(ids) // 2
    if not half:
        return {}
    return _pieces(client, ids[:half]) | _pieces(client, ids[half:])


def _separated(ids: list[int], separator: int) -> list[int]:
    """Returns `ids` with `separator` before, between and after them."""
    row = [separator]
    for id_ in ids:
        row += (id_, separator)
    return row


def _with_bytes(client: Client, pieces: dict[int, str]) -> dict[int, tuple[str, bytes]]:
    """Returns each id's piece and bytes, from a few long rows rather than a row for each.

    The ids are spelled twice, with one letter between them and with another. The two texts
    differ just at those letters, whatever bytes the ids stand for.
    """
    letter_ids = [i for i, p in pieces.items() if len(p) == 1 and p.isascii() and p.isalnum()][:2]
    ids = list(pieces)
    if len(letter_ids) < 2:
        spelled = client.detokenize_bytes([[id_] for id_ in ids])
    else:
        # WordPiece puts a space before each letter but the first.
        once, twice = client.detokenize_bytes([letter_ids[:1], letter_ids[:1] * 2])
        gap = len(twice) - len(once) - 1
        spelled = []
        for start in range(0, len(ids), _IDS_A_REQUEST):
            part = ids[start : start + _IDS_A_REQUEST]
            rows = [_separated(part, letter_id) for letter_id in letter_ids]
            first, second = client.detokenize_bytes(rows)
            separators = np.flatnonzero(
                np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8)
            )
            spelled += [
                first[left + 1 : right - gap] for left, right in pairwise(separators.tolist())
            ]
    return {id_: (pieces[id_], data) for id_, data in zip(ids, spelled, strict=True)}
