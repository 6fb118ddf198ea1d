"""`tfexport distill`: a student's tokens beside a teacher's, with the teacher's distributions."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tfexport.client.api import Client
from tfexport.client.results import Offsets
from tfexport.client.sender import is_error
from tfexport.client.vocabulary import read_vocabulary
from tfexport.data.jobs.job import row_error
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.jobs.masking import MaskedTokens, Pair
from tfexport.data.jobs.rendering import Renderer, end_id_of, example_of
from tfexport.data.readers.rows import Row
from tfexport.data.readers.selection import CHAT_COLUMNS, Selection, folded
from tfexport.errors import InputError
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.options import check_count
from tfexport.format.signatures import MOST_TOP_K, Tensors

_ROLES = ("student", "teacher")
_INTS, _FLOATS = pa.list_(pa.int32()), pa.list_(pa.float32())
_SCHEMA = pa.schema(
    {
        **{f"{role}_{name}": _INTS for role in _ROLES for name in ("ids", "mask", "group")},
        "group_count": pa.int32(),
        "teacher_logprobs": _FLOATS,
        "teacher_top_ids": pa.list_(_INTS),
        "teacher_top_logprobs": pa.list_(_FLOATS),
        "error": pa.string(),
    }
)
_USUAL = (CHAT_COLUMNS[:1], ("prompt", "completion"), ("text",), *zip(CHAT_COLUMNS[1:]))


class Distilling:
    shard_rows = 256

    def __init__(
        self,
        student: JobModel,
        teacher: JobModel,
        top_k: int,
        completion_column: str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        student.require("offsets", "Export it without --cache track.")
        teacher.require(
            "top_logprobs", "Export a language model that has no encoder, with this release."
        )
        manifests = student.pinned.manifest(), teacher.pinned.manifest()
        assert manifests[0].tokenizer and manifests[1].tokenizer and manifests[1].model
        check_count("--top-k", top_k, most=min(MOST_TOP_K, manifests[1].tokenizer.vocabulary_size))
        self._window = manifests[1].model.context_window
        self._targets, self._top_k = (student, teacher), top_k
        self._completion_column, self._arguments = completion_column, dict(template_arguments or {})
        self._column: str | None = None
        if manifests[0].tokenizer.prefix is None:
            raise InputError(
                f"{student.name} does not name its start and end tokens. Export it again."
            )
        chats = [manifest.chat for manifest in manifests if manifest.chat]
        for name in self._arguments:
            if not any(ChatTemplate(chat).takes(name) for chat in chats):
                raise InputError(f"Neither side's chat template takes {name}. Leave it out.")
        self._renderers = [
            Renderer(x.pinned.manifest(), _end_piece(x), self._arguments) for x in self._targets
        ]

    def selection(self, given: Selection) -> Selection:
        self._column, completion = given.column, self._completion_column
        given = replace(given, usual=_USUAL, optional=("tools",))
        if not completion and folded(given.column or "text") in ("text", *CHAT_COLUMNS):
            return given
        pair = prompt, _ = given.column or "prompt", completion or "completion"
        needed = pair if completion else (prompt,)
        return replace(given, column=None, usual=(pair, needed), others=needed)

    def settings(self) -> dict[str, Any]:
        versions = {f"{r} version": x.identity for r, x in zip(_ROLES, self._targets, strict=True)}
        options = {"top k": self._top_k, "template arguments": self._arguments}
        columns = {"prompt column": self._column, "completion column": self._completion_column}
        return versions | options | columns

    def models(self) -> Sequence[JobModel]:
        return self._targets

    def files(self) -> dict[str, Callable[[], Any]]:
        return {"_vocabulary_map.json": lambda: vocabulary_map(*self._targets)}

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        errors, rendered = {}, {}
        for index, row in enumerate(rows):
            try:
                example = example_of(row)
            except InputError as error:
                errors[index] = row_error(error)
                continue
            try:
                rendered[index] = [render(example) for render in self._renderers]
            except InputError as error:
                errors[index] = row_error(f"{row.where}: {error}")
        senders = [x.pinned.sender(returns_errors=True) for x in self._targets]
        tokens = [
            sender.each(Offsets.of, "offsets", [both[side].text for both in rendered.values()])
            for side, sender in enumerate(senders)
        ]
        pairs, window = {}, self._window
        for (index, both), *own in zip(rendered.items(), *tokens, strict=True):
            if failed := next(filter(is_error, own), None):
                errors[index] = failed.message
            elif (size := len((pair := Pair(*map(MaskedTokens, both, own))).sides[1].ids)) > window:
                errors[index] = (
                    f"prompt_too_long: the row has {size} of the teacher's tokens, and its window "
                    f"is {window}; split the row"
                )
            else:
                pairs[index] = pair.aligned()
        # Rows of like length share a batch.
        order = sorted(pairs, key=lambda index: len(pairs[index].sides[1].ids))
        ids = [pairs[index].sides[1].ids.tolist() for index in order]
        records = {}
        scored: list[Any] = senders[1].each(dict, "top_logprobs", ids, k=self._top_k)
        for index, scores in zip(order, scored, strict=True):
            if is_error(scores):
                errors[index] = scores.message
            else:
                records[index] = _record(pairs[index], scores)
        empty = dict.fromkeys(_SCHEMA.names, ()) | {"group_count": 0}
        found = [records.get(i) or empty | {"error": errors[i]} for i in range(len(rows))]
        return pa.Table.from_pylist(found, _SCHEMA)


def _record(pair: Pair, scores: Tensors) -> dict[str, Any]:
    record: dict[str, Any] = {"group_count": pair.group_count, "error": ""}
    for role, side in zip(_ROLES, pair.sides, strict=True):
        record |= {f"{role}_ids": side.ids, f"{role}_mask": side.mask, f"{role}_group": side.group}
    is_reply = pair.sides[1].mask > 0
    for name in ("logprobs", "top_ids", "top_logprobs"):
        # Zeros take next to no room in a file.
        values = np.array(scores[name][: len(is_reply)])
        values[~is_reply] = 0
        record[f"teacher_{name}"] = list(values) if values.ndim > 1 else values
    return record


def _end_piece(target: JobModel) -> str:
    if (end_id := end_id_of(target.pinned.manifest())) is None:
        return ""
    client = Client(target.pinned)
    ((piece,),) = client.pieces([[end_id]])
    return piece if client.tokenize([piece]) == [[end_id]] else ""


def vocabulary_map(student: JobModel, teacher: JobModel) -> dict[str, list[int]]:
    """For each id, the other side's that stands for the same bytes, or -1."""
    sides = [read_vocabulary(Client(x.pinned), x.name) for x in (student, teacher)]

    def mapped(own: Mapping[int, tuple[str, bytes]], other: Mapping[int, tuple[str, bytes]]) -> Any:
        # Of two entries with the same bytes, a tokenizer prefers the one that is no byte fallback.
        ranked = sorted(other, key=lambda x: (bool(re.fullmatch("<0x..>", other[x][0])), x))
        by_bytes = {other[id_][1]: id_ for id_ in ranked[::-1] if other[id_][1]}
        return [by_bytes.get(own[id_][1], -1) if id_ in own else -1 for id_ in range(max(own) + 1)]

    return {"student_to_teacher": mapped(*sides), "teacher_to_student": mapped(*sides[::-1])}
