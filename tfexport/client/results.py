"""These classes are what `Client` returns for one row.

Each `of` that takes a `row` reads one row of a reply: its tensors by name, without the rows axis
and still padded.
"""

import codecs
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np

from tfexport.format.payloads import Tensors
from tfexport.format.signature_record import Output, Signature


def trim(row: Tensors, name: str, length: str = "length") -> list[Any]:
    """Returns the row's tensor `name`, `[tokens, ...]`, as a list cut to `row[length]` items."""
    return row[name][: row[length]].tolist()


def token_ids_of(row: Tensors) -> list[int]:
    """Returns a row's `token_ids`, `[tokens]`, without padding."""
    return trim(row, "token_ids")


def text_of(value: Any) -> str:
    """Returns one element of a string tensor as a `str`."""
    return bytes(value).decode()


@dataclass(frozen=True)
class Offsets:
    """These are a text's tokens. Token `i` covers `text.encode()[start[i]:end[i]]`."""

    token_ids: list[int]
    start: list[int]
    end: list[int]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `offsets`, whose ids, starts and ends are `[tokens]`."""
        return cls(trim(row, "token_ids"), trim(row, "start"), trim(row, "end"))


@dataclass(frozen=True)
class Alignment:
    """These are two tokenizers' tokens of one text, in groups that cover the same bytes.

    Group `g` holds the tokens at the indices `student_groups[g]` and `teacher_groups[g]`.
    """

    student_ids: list[int]
    teacher_ids: list[int]
    student_groups: list[list[int]]
    teacher_groups: list[list[int]]
    # The byte offset at which each group ends, exclusive.
    group_end: list[int]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads each side's ids and group numbers, `[tokens]`, and `group_end`, `[groups]`."""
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
    """This is the completion of one prompt. `token_ids` are the new tokens alone."""

    completion: str
    token_ids: list[int]
    prompt_length: int
    # Why generation ended, which is "stop" or "length".
    finish_reason: str
    # Whether the option `truncation` has cut the prompt.
    truncated: bool = False

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `generate`, whose `token_ids` are `[tokens]` and the rest scalars."""
        completion, reason = text_of(row["completion"]), text_of(row["finish_reason"])
        ids, was_cut = trim(row, "token_ids"), bool(row.get("truncated"))
        return cls(completion, ids, int(row["prompt_length"]), reason, was_cut)


@dataclass(frozen=True)
class Score:
    """These are the log-probabilities of a text's tokens.

    `logprobs[i]` is log p(token i | what precedes it), and 0 before `scored_from`.
    """

    token_ids: list[int]
    logprobs: list[float]
    scored_from: int

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `score`, whose ids and log-probabilities are `[tokens]`."""
        return cls(trim(row, "token_ids"), trim(row, "logprobs"), int(row["scored_from"]))


@dataclass(frozen=True)
class TopLogprobs(Score):
    """This is a `Score` with `top_ids[i]`, the likeliest tokens at position `i`, best first."""

    top_ids: list[list[int]]
    top_logprobs: list[list[float]]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `top_logprobs`, whose two top tensors are `[tokens, k]`."""
        size, k = row["length"], row["k"]
        # JSON cannot give rows with no tokens their last axis.
        ids: Any = row["top_ids"][:size, :k].tolist() if size else []
        values: Any = row["top_logprobs"][:size, :k].tolist() if size else []
        return cls(**vars(Score.of(row)), top_ids=ids, top_logprobs=values)


@dataclass(frozen=True)
class Embedding:
    """This is the mean of a text's last hidden states, start and end tokens included."""

    embedding: list[float]
    distance_from_unknown: float
    truncated: bool
    # The embedding by the model's own pooling, or None if it has none.
    sentence_embedding: list[float] | None

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `embed`, whose embeddings are `[width]`."""
        return cls(**_embedding_fields(row))


@dataclass(frozen=True)
class TokenEmbeddings(Embedding):
    """This is an `Embedding` with the ids that the model read and the hidden state of each."""

    token_ids: list[int]
    token_embeddings: list[list[float]]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `inspect`, whose `token_embeddings` are `[tokens, width]`."""
        ids, states = trim(row, "token_ids"), trim(row, "token_embeddings")
        return cls(**_embedding_fields(row), token_ids=ids, token_embeddings=states)


def _embedding_fields(row: Tensors) -> dict[str, Any]:
    """Returns the fields of `Embedding`, with None for each that the row lacks."""
    names = (field.name for field in fields(Embedding))
    return {name: row[name].tolist() if name in row else None for name in names}


@dataclass(frozen=True)
class Neighbours:
    """These are each token's nearest entries of the vocabulary, with their cosine similarity."""

    neighbour_ids: list[list[int]]
    similarity: list[list[float]]

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `neighbours`, whose ids and similarities are `[tokens, neighbours]`."""
        return cls(trim(row, "neighbour_ids"), trim(row, "similarity"))


@dataclass(frozen=True)
class Classification:
    """This is the label of a text or a pair, with the scores of all labels."""

    label: str
    label_id: int
    # A regression has only `logits`.
    probabilities: list[float] | None
    logits: list[float]
    truncated: bool

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `classify`, whose logits and probabilities are `[labels]`."""
        return cls(
            label=text_of(row["label"]),
            label_id=int(row["label_id"]),
            probabilities=row["probabilities"].tolist() if "probabilities" in row else None,
            logits=row["logits"].tolist(),
            truncated=bool(row["truncated"]),
        )


@dataclass(frozen=True)
class GroupScores:
    """These are two models' log-probabilities of the same spans of a text, one entry a group."""

    spans: list[str]
    student: list[float]
    teacher: list[float]
    # The first group that both models scored in full.
    scored_from: int

    @classmethod
    def of(cls, text: str, groups: Alignment, student: Score, teacher: Score) -> Self:
        """Sums each model's log-probabilities over its tokens in each group."""

        def sums(score: Score, members: list[list[int]]) -> list[float]:
            return [sum(score.logprobs[index] for index in group) for group in members]

        student_sums = sums(student, groups.student_groups)
        teacher_sums = sums(teacher, groups.teacher_groups)
        data = text.encode()
        # A character that is split between groups shows in the group where it ends.
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        spans = [decode(data[start:end]) for start, end in pairwise([0, *groups.group_end])]
        return cls(spans, student_sums, teacher_sums, max(student.scored_from, teacher.scored_from))


def to_character_offsets(text: Any, offsets: Any) -> Any:
    """Returns byte offsets into UTF-8 `text` as indices of characters, in the same shape.

    An offset inside a character goes to that character's start.
    """
    # As int8, the continuation bytes 0x80 to 0xBF are just those below -0x40.
    is_lead = np.append(np.frombuffer(bytes(text), np.int8) >= -0x40, True)
    return (np.cumsum(is_lead) - 1)[offsets].tolist()


@dataclass(frozen=True)
class Tags:
    """These are the labels of a text's tokens, which the manifest's `token_head` names.

    Token `i` covers `text[start[i]:end[i]]`.
    """

    token_ids: list[int]
    start: list[int]
    end: list[int]
    label_id: list[int]
    probability: list[float]
    truncated: bool

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `tag`, whose ids, offsets, labels and probabilities are `[tokens]`."""
        start, end = (
            to_character_offsets(row["text"], trim(row, name)) for name in ("start", "end")
        )
        return cls(
            token_ids=trim(row, "token_ids"),
            start=start,
            end=end,
            label_id=trim(row, "label_id"),
            probability=trim(row, "probability"),
            truncated=bool(row["truncated"]),
        )


@dataclass(frozen=True)
class Answer:
    """This is the answer to a question: `context[start:end]`, or empty if there is none."""

    answer: str
    start: int
    end: int
    score: float

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `answer` or `answer_document`, whose outputs are scalars."""
        start, end = to_character_offsets(row["text_pair"], [row["start"], row["end"]])
        return cls(text_of(row["answer"]), start, end, float(row["score"]))


@dataclass(frozen=True)
class FilledMasks:
    """These are the five likeliest tokens for each mask of a text, likeliest first."""

    top_ids: list[list[int]]
    pieces: list[list[str]]
    probabilities: list[list[float]]
    truncated: bool

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `fill_mask`, whose ids, pieces and probabilities are `[masks, 5]`."""
        return cls(
            top_ids=trim(row, "top_ids", "mask_count"),
            pieces=[list(map(text_of, pieces)) for pieces in trim(row, "pieces", "mask_count")],
            probabilities=trim(row, "probabilities", "mask_count"),
            truncated=bool(row["truncated"]),
        )


@dataclass(frozen=True)
class Ranked:
    """This is one document of a ranking. `index` is its place among those given."""

    index: int
    score: float
    document: str
    truncated: bool


def to_python(values: Any, dtype: str) -> Any:
    """Returns one row of an output, of any shape, as a Python scalar or nested lists."""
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
        outputs[name] = to_python(values, "string") if output.dtype == "string" else values.tolist()
    return outputs


@dataclass(frozen=True)
class SparseVector:
    """These are the entries of a vector over the vocabulary that are not 0, by ascending id."""

    indices: list[int]
    values: list[float]
    truncated: bool

    @classmethod
    def of(cls, row: Tensors) -> Self:
        """Reads a row of `encode_sparse`, whose indices and values are `[entries]`."""
        return cls(trim(row, "indices"), trim(row, "values"), bool(row["truncated"]))


@dataclass(frozen=True)
class ZeroShot:
    """These are the labels that a caller offered for a text, from the best down."""

    labels: list[str]
    scores: list[float]
    truncated: bool
