"""Which tokens of the student and the teacher are the replies, and how they group."""

from typing import Self

import numpy as np

from tfexport.client.results import Offsets
from tfexport.data.jobs.rendering import Rendered, Reply, common_length
from tfexport.tokenizer.alignment.offsets import TokenSpans, group_bounds, group_ends


class MaskedTokens:
    """One model's tokens of an example, with the mask and the group of each."""

    def __init__(self, rendered: Rendered, tokens: Offsets) -> None:
        self.data, self.replies = rendered.text.encode(), rendered.replies
        before, after, size = len(rendered.prefix), len(rendered.suffix), len(self.data)
        self.ids = np.array([*rendered.prefix, *tokens.token_ids, *rendered.suffix], np.int32)
        self._start = np.array([-1] * before + tokens.start + [size] * after, np.int64)
        self._end = np.array([-1] * before + tokens.end + [size + 1] * after, np.int64)
        self.mask = np.zeros(len(self.ids), np.int32)
        self.group = np.full(len(self.ids), -1, np.int32)

    def covering(self, start: int, end: int) -> np.ndarray:
        """The tokens with a byte in this span. One that straddles its edge counts."""
        inside = (self._end > start) | (self._start >= start)
        return np.flatnonzero(inside & (self._start < end)) if start < end else np.zeros(0, int)

    def closing(self, reply: Reply) -> np.ndarray:
        if reply.closing is None:
            return np.zeros(0, int)
        return self.covering(reply.closing, reply.closing + 1)[-1:]

    def spans(self, at: np.ndarray, start: int, end: int) -> TokenSpans:
        offsets = (np.clip(x[at], start, end) - start for x in (self._start, self._end))
        return TokenSpans(self.ids[at], *offsets)


class Pair:
    def __init__(self, student: MaskedTokens, teacher: MaskedTokens) -> None:
        self.sides, self.group_count = (student, teacher), 0

    def aligned(self) -> Self:
        student, teacher = self.sides
        for replies in zip(student.replies, teacher.replies, strict=True):
            for side, reply in zip(self.sides, replies, strict=True):
                if reply:
                    side.mask[side.covering(reply.start, reply.end)] = 1
                    side.mask[side.closing(reply)] = 1
            if replies[0] and replies[1]:
                self._group(replies[0], replies[1])
        # Nothing predicts a first token, so its whole group goes.
        if any(side.group[:1] == 0 for side in self.sides):
            self.group_count -= 1
            for side in self.sides:
                side.mask[side.group == 0] = 0
                side.group = np.maximum(side.group - 1, -1)
        for side in self.sides:
            side.mask[:1] = 0
        return self

    def _group(self, *replies: Reply) -> None:
        pairs = list(zip(self.sides, replies, strict=True))
        texts = [side.data[reply.start : reply.end] for side, reply in pairs]
        shared = _shared(*texts)
        starts = [reply.start + x.rfind(shared) for reply, x in zip(replies, texts, strict=True)]
        places = [
            x.covering(at, at + len(shared)) for x, at in zip(self.sides, starts, strict=True)
        ]
        if all(map(len, places)):
            found = zip(self.sides, places, starts, strict=True)
            spans = [side.spans(own, at, at + len(shared)) for side, own, at in found]
            ends = group_ends(*spans)
            self._add(places, [np.diff(group_bounds(own, ends)) for own in spans])
        closings = [side.closing(reply) for side, reply in pairs]
        if all(
            len(x) and side.group[x[0]] < 0 for side, x in zip(self.sides, closings, strict=True)
        ):
            self._add(closings, [np.ones(1, int)] * 2)

    def _add(self, places: list[np.ndarray], sizes: list[np.ndarray]) -> None:
        for side, own, size in zip(self.sides, places, sizes, strict=True):
            side.group[own] = self.group_count + np.repeat(np.arange(len(size)), size)
        self.group_count += len(sizes[0])


def _shared(one: bytes, other: bytes) -> bytes:
    """A template may trim a reply, or leave out its reasoning."""
    short, long = sorted((one, other), key=len)
    if short in long:
        return short
    short = short.rstrip()
    return short[len(short) - common_length(short[::-1], long.rstrip()[::-1]) :]
