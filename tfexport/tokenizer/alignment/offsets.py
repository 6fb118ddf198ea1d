"""The rule of `groups.py` in NumPy, for two tokenizers that are not in one graph."""

from typing import NamedTuple

import numpy as np


class TokenSpans(NamedTuple):
    """One text's tokens, with byte offsets.

    Offsets never go backwards, but need not tile the text: bytes may be dropped, a token may
    cover none, and several tokens may share one span.
    """

    ids: np.ndarray
    start: np.ndarray
    end: np.ndarray


def group_ends(student: TokenSpans, teacher: TokenSpans) -> np.ndarray:
    """Each group's last byte plus one."""
    sides = student, teacher
    # Tokens left over form one last group.
    reach = max((tokens.end[-1] for tokens in sides if len(tokens.end)), default=-1)
    closes = np.zeros((2, reach + 1), bool)
    for own, tokens in zip(closes, sides, strict=True):
        own[tokens.end[tokens.end > tokens.start]] = True
    closes[:, -1:] = True
    return (closes[0] & closes[1]).nonzero()[0]


def group_bounds(tokens: TokenSpans, end: np.ndarray) -> np.ndarray:
    """Group `g` holds the tokens `bounds[g]:bounds[g + 1]`.

    A token that covers no byte goes with the next group, or failing that the last.
    """
    bounds = np.zeros(len(end) + 1, np.int64)
    bounds[1:] = tokens.start.searchsorted(end)
    bounds[-1] = len(tokens.ids)
    return bounds
