"""What `Client` returns for one row."""

import codecs
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np

from tfexport.format.signature_record import Output, Signature
from tfexport.format.signatures import Tensors


def trim(row: Tensors, name: str, length: str = "length") -> list[Any]:
    return row[name][: row[length]].tolist()


def token_ids_of(row: Tensors) -> list[int]:
    return trim(row, "token_ids")


def text_of(value: Any) -> str:
    return bytes(value).decode()


@dataclass(frozen=True)
class Offsets:
    """Token `i` covers `text.encode()[start[i]:end[i]]`."""

    token_ids: list[int]
    start: list[int]
    end: list[int]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        return cls(trim(row, "token_ids"), trim(row, "start"), trim(row, "end"))


@dataclass(frozen=True)
class Alignment:
    """Group `g` holds the tokens at `student_groups[g]` and `teacher_groups[g]`."""

    student_ids: list[int]
    teacher_ids: list[int]
    student_groups: list[list[int]]
    teacher_groups: list[list[int]]
    # Each group's last byte plus one.
    group_end: list[int]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        ids, groups = [], []
        for side in ("student", "teacher"):
            members: list[list[int]] = [[] for _ in range(row["group_count"])]
            for index, group in enumerate(trim(row, f"{side}_group", f"{side}_length")):
                if group >= 0:
                    members[group].append(index)
            ids.append(trim(row, f"{side}_ids", f"{side}_length"))
            groups.append(members)
        return cls(ids[0], ids[1], groups[0], groups[1], trim(row, "group_end", "group_count"))


@dataclass(frozen=True)
class Generation:
    completion: str
    token_ids: list[int]
    prompt_length: int
    # "stop" or "length"
    finish_reason: str

    @classmethod
    def of(cls, row: Tensors) -> Self:
        completion, reason = text_of(row["completion"]), text_of(row["finish_reason"])
        return cls(completion, trim(row, "token_ids"), int(row["prompt_length"]), reason)


@dataclass(frozen=True)
class Score:
    """`logprobs[i]` is log p(token i | what precedes it), and 0 before `scored_from`."""

    token_ids: list[int]
    logprobs: list[float]
    scored_from: int

    @classmethod
    def of(cls, row: Tensors) -> Self:
        return cls(trim(row, "token_ids"), trim(row, "logprobs"), int(row["scored_from"]))


@dataclass(frozen=True)
class TopLogprobs(Score):
    """`top_ids[i]` are the likeliest tokens at place `i`, likeliest first."""

    top_ids: list[list[int]]
    top_logprobs: list[list[float]]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        size, k = row["length"], row["k"]
        # JSON cannot give rows with no tokens their last axis.
        ids: Any = row["top_ids"][:size, :k].tolist() if size else []
        values: Any = row["top_logprobs"][:size, :k].tolist() if size else []
        return cls(**vars(Score.of(row)), top_ids=ids, top_logprobs=values)


@dataclass(frozen=True)
class Embedding:
    """The mean of the last hidden state over a text's tokens, start and end tokens included."""

    embedding: list[float]
    distance_from_unknown: float
    truncated: bool
    # With the model's own pooling, if it has one.
    sentence_embedding: list[float] | None

    @classmethod
    def of(cls, row: Tensors) -> Self:
        return cls(**_floats(row))


@dataclass(frozen=True)
class TokenEmbeddings(Embedding):
    token_ids: list[int]
    token_embeddings: list[list[float]]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        ids, states = trim(row, "token_ids"), trim(row, "token_embeddings")
        return cls(**_floats(row), token_ids=ids, token_embeddings=states)


def _floats(row: Tensors) -> dict[str, Any]:
    names = (field.name for field in fields(Embedding))
    return {name: row[name].tolist() if name in row else None for name in names}


@dataclass(frozen=True)
class Neighbours:
    """For each token, the nearest entries of the vocabulary and their cosine similarity to it."""

    neighbour_ids: list[list[int]]
    similarity: list[list[float]]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        return cls(trim(row, "neighbour_ids"), trim(row, "similarity"))


@dataclass(frozen=True)
class Classification:
    label: str
    label_id: int
    # A regression has only `logits`.
    probabilities: list[float] | None
    logits: list[float]
    truncated: bool

    @classmethod
    def of(cls, row: Tensors) -> Self:
        chances = row["probabilities"].tolist() if "probabilities" in row else None
        label, is_cut = text_of(row["label"]), bool(row["truncated"])
        return cls(label, int(row["label_id"]), chances, row["logits"].tolist(), is_cut)


@dataclass(frozen=True)
class GroupScores:
    """Two models' log-probabilities of the same spans of a text, one entry a group."""

    spans: list[str]
    student: list[float]
    teacher: list[float]
    # The first group that both models scored in full.
    scored_from: int

    @classmethod
    def of(cls, text: str, groups: Alignment, student: Score, teacher: Score) -> Self:
        sides = (student, groups.student_groups), (teacher, groups.teacher_groups)
        sums = [[sum(s.logprobs[i] for i in group) for group in members] for s, members in sides]
        data, starts = text.encode(), [0, *groups.group_end]
        # A character that is split between groups shows in the group where it ends.
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        spans = [decode(data[start:end]) for start, end in pairwise(starts)]
        return cls(spans, sums[0], sums[1], max(student.scored_from, teacher.scored_from))


def in_characters(text: Any, offsets: Any) -> Any:
    """Byte offsets as indices of the decoded text. One inside a character goes to its start."""
    is_lead = np.append(np.frombuffer(bytes(text), np.int8) >= -0x40, True)
    return (np.cumsum(is_lead) - 1)[offsets].tolist()


@dataclass(frozen=True)
class Tags:
    """Token `i` covers `text[start[i]:end[i]]`. The manifest's `token_head` names the labels."""

    token_ids: list[int]
    start: list[int]
    end: list[int]
    label_id: list[int]
    probability: list[float]
    truncated: bool

    @classmethod
    def of(cls, row: Tensors) -> Self:
        start, end = (in_characters(row["text"], trim(row, name)) for name in ("start", "end"))
        found = trim(row, "label_id"), trim(row, "probability")
        return cls(trim(row, "token_ids"), start, end, *found, bool(row["truncated"]))


@dataclass(frozen=True)
class Answer:
    """`answer` is `context[start:end]`, and empty for no answer."""

    answer: str
    start: int
    end: int
    score: float

    @classmethod
    def of(cls, row: Tensors) -> Self:
        start, end = in_characters(row["text_pair"], [row["start"], row["end"]])
        return cls(text_of(row["answer"]), start, end, float(row["score"]))


@dataclass(frozen=True)
class FilledMasks:
    """For each mask of a text, its five likeliest tokens, likeliest first."""

    top_ids: list[list[int]]
    pieces: list[list[str]]
    probabilities: list[list[float]]
    truncated: bool

    @classmethod
    def of(cls, row: Tensors) -> Self:
        ids, pieces, chances = (trim(row, field.name, "mask_count") for field in fields(cls)[:3])
        return cls(ids, [list(map(text_of, x)) for x in pieces], chances, bool(row["truncated"]))


@dataclass(frozen=True)
class Ranked:
    """`index` is the document's place among those given."""

    index: int
    score: float
    document: str
    truncated: bool


def plain(values: Any, dtype: str) -> Any:
    """One row of an output, as Python's own values."""
    if dtype == "string":
        return np.vectorize(text_of, [object])(np.array(values, object)).tolist()
    return np.asarray(values, dtype).tolist()


def unpadded(record: Signature, row: Tensors) -> dict[str, Any]:
    """Returns a row's outputs as Python's own values, with no padding. `row` has its inputs too."""
    outputs = {}
    for name in sorted(row):
        if name == "error" or (name in record.inputs and name not in record.outputs):
            continue
        values = np.asarray(row[name], object if isinstance(row[name], bytes) else None)
        output = record.outputs.get(name, Output("string" if values.dtype == object else ""))
        sizes = [None if length is None else row[length] for length in output.lengths]
        # JSON cannot give a row with no tokens its later axes.
        values = values[tuple(slice(size) for size in sizes[: values.ndim])] if sizes else values
        outputs[name] = plain(values, "string") if output.dtype == "string" else values.tolist()
    return outputs
