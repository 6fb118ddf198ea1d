"""Marks the student's and the teacher's tokens that are replies, and puts them in groups.

A group is a run of tokens on each side, and both runs spell the same bytes.
"""

from typing import Self

import numpy as np

from tfexport.client.results import Offsets
from tfexport.data.jobs.rendering import Rendered, Reply, common_prefix_length
from tfexport.tokenizer.alignment.offsets import TokenSpans, group_bounds, group_ends

_NO_GROUP = -1


class MaskedTokens:
    """These are one model's tokens of an example.

    `ids`, `mask` and `group` are each `[tokens]`. The mask is 1 for a token that is to be learned,
    and the group is -1 for a token in no group. The `StudentTeacherPair` fills both in.
    """

    def __init__(self, rendered: Rendered, tokens: Offsets) -> None:
        self.text_bytes = rendered.text.encode()
        self.replies = rendered.replies
        self.ids = np.array([*rendered.prefix, *tokens.token_ids, *rendered.suffix], np.int32)
        # The prefix lies before the text, and the suffix covers one byte just past it.
        size = len(self.text_bytes)
        before, after = len(rendered.prefix), len(rendered.suffix)
        self._start = np.array([-1] * before + tokens.start + [size] * after, np.int64)
        self._end = np.array([-1] * before + tokens.end + [size + 1] * after, np.int64)
        self.mask = np.zeros(len(self.ids), np.int32)
        self.group = np.full(len(self.ids), _NO_GROUP, np.int32)

    def covering(self, start: int, end: int) -> np.ndarray:
        """Returns the indices of the tokens with a byte in this span, `[covering tokens]`.

        A token that straddles the span's edge counts, and so does an empty one inside it.
        """
        if start >= end:
            return np.zeros(0, int)
        reaches_start = (self._end > start) | (self._start >= start)
        return np.flatnonzero(reaches_start & (self._start < end))

    def closing(self, reply: Reply) -> np.ndarray:
        """Returns the index of the token that ends the reply's turn, as an array of one or none."""
        if reply.closing is None:
            return np.zeros(0, int)
        return self.covering(reply.closing, reply.closing + 1)[-1:]

    def spans(self, indices: np.ndarray, start: int, end: int) -> TokenSpans:
        """Returns the tokens at `indices`, `[n]`, with offsets clipped and relative to a span."""
        return TokenSpans(
            self.ids[indices],
            np.clip(self._start[indices], start, end) - start,
            np.clip(self._end[indices], start, end) - start,
        )


class StudentTeacherPair:
    """These are the student's and the teacher's tokens of one example, as `sides` in that order."""

    def __init__(self, student: MaskedTokens, teacher: MaskedTokens) -> None:
        self.student, self.teacher = student, teacher
        self.sides = (student, teacher)
        self.group_count = 0

    def align(self) -> Self:
        """Fills in the mask and the groups of both sides, and returns this pair."""
        for replies in zip(self.student.replies, self.teacher.replies, strict=True):
            for side, reply in zip(self.sides, replies, strict=True):
                if reply:
                    side.mask[side.covering(reply.start, reply.end)] = 1
                    side.mask[side.closing(reply)] = 1
            student_reply, teacher_reply = replies
            if student_reply and teacher_reply:
                self._group_texts(student_reply, teacher_reply)
                self._group_closings(student_reply, teacher_reply)
        # Nothing predicts a first token, so its whole group goes.
        if any(side.group[:1] == 0 for side in self.sides):
            self.group_count -= 1
            for side in self.sides:
                side.mask[side.group == 0] = 0
                side.group = np.maximum(side.group - 1, _NO_GROUP)
        for side in self.sides:
            side.mask[:1] = 0
        return self

    def _group_texts(self, student_reply: Reply, teacher_reply: Reply) -> None:
        """Groups the tokens of the text that both sides' renderings of one reply have."""
        replies = (student_reply, teacher_reply)
        texts = [
            side.text_bytes[reply.start : reply.end]
            for side, reply in zip(self.sides, replies, strict=True)
        ]
        shared = _shared_text(*texts)
        indices, spans = [], []
        for side, reply, text in zip(self.sides, replies, texts, strict=True):
            start = reply.start + text.rfind(shared)
            end = start + len(shared)
            covering = side.covering(start, end)
            if not len(covering):
                return
            indices.append(covering)
            spans.append(side.spans(covering, start, end))
        ends = group_ends(*spans)
        self._add_groups(indices, [np.diff(group_bounds(tokens, ends)) for tokens in spans])

    def _group_closings(self, student_reply: Reply, teacher_reply: Reply) -> None:
        """Makes a group of the two tokens that end a turn, if both exist and are in no group."""
        closings = [self.student.closing(student_reply), self.teacher.closing(teacher_reply)]
        for side, closing in zip(self.sides, closings, strict=True):
            if not len(closing) or side.group[closing[0]] != _NO_GROUP:
                return
        self._add_groups(closings, [np.ones(1, int), np.ones(1, int)])

    def _add_groups(self, indices: list[np.ndarray], sizes: list[np.ndarray]) -> None:
        """Numbers new groups, given each side's tokens, `[n]`, and group sizes, `[groups]`."""
        for side, side_indices, side_sizes in zip(self.sides, indices, sizes, strict=True):
            groups = np.repeat(np.arange(len(side_sizes)), side_sizes)
            side.group[side_indices] = self.group_count + groups
        self.group_count += len(sizes[0])


def _shared_text(student_text: bytes, teacher_text: bytes) -> bytes:
    """Returns the shorter text if the longer holds it, and otherwise their common suffix.

    They can differ, since a template may trim a reply, or leave out its reasoning.
    """
    short, long = sorted((student_text, teacher_text), key=len)
    if short in long:
        return short
    short = short.rstrip()
    suffix_length = common_prefix_length(short[::-1], long.rstrip()[::-1])
    return short[len(short) - suffix_length :]
