"""Applies the rule of `groups.py` in NumPy, for two tokenizers that are not in one graph."""

from typing import NamedTuple

import numpy as np


class TokenSpans(NamedTuple):
    """Holds one text's tokens with their byte offsets. Each array is `[tokens]`.

    Offsets never go backwards, but need not tile the text: bytes may be dropped, a token may
    cover none, and several tokens may share one span.
    """

    ids: np.ndarray
    start: np.ndarray
    end: np.ndarray


def group_ends(student: TokenSpans, teacher: TokenSpans) -> np.ndarray:
    """Returns the byte offset at which each group ends, `[groups]`."""
    sides = student, teacher
    # Tokens left over form one last group.
    last_end = max((tokens.end[-1] for tokens in sides if len(tokens.end)), default=-1)
    is_end = np.zeros((2, last_end + 1), bool)
    for side_ends, tokens in zip(is_end, sides, strict=True):
        side_ends[tokens.end[tokens.end > tokens.start]] = True
    is_end[:, -1:] = True
    return (is_end[0] & is_end[1]).nonzero()[0]


def group_bounds(tokens: TokenSpans, end: np.ndarray) -> np.ndarray:
    """Returns `bounds`, `[groups + 1]`, where group `g` has tokens `bounds[g]:bounds[g + 1]`.

    `end` is the result of `group_ends`. A token that covers no byte goes with the next group, or
    failing that the last.
    """
    bounds = np.zeros(len(end) + 1, np.int64)
    bounds[1:] = tokens.start.searchsorted(end)
    bounds[-1] = len(tokens.ids)
    return bounds
