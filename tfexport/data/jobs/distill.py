"""Runs `tfexport distill`, which records both models' tokens and the teacher's distributions."""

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
from tfexport.data.jobs.masking import MaskedTokens, StudentTeacherPair
from tfexport.data.jobs.rendering import Rendered, Renderer, end_id_of, example_of
from tfexport.data.readers.rows import Row
from tfexport.data.readers.selection import CHAT_COLUMNS, Selection, normalized_name
from tfexport.errors import InputError
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.options import check_count
from tfexport.format.payloads import Tensors
from tfexport.format.signatures import MAX_TOP_K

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
# With no --column, the examples come from the first of these sets of columns that a table has.
_DEFAULT_COLUMNS = (
    CHAT_COLUMNS[:1],
    ("prompt", "completion"),
    ("text",),
    *((name,) for name in CHAT_COLUMNS[1:]),
)
_BYTE_FALLBACK = re.compile("<0x..>")

# This maps each id to its piece, and to the bytes that the piece stands for.
_Vocabulary = Mapping[int, tuple[str, bytes]]


class DistillWork:
    """This is the `Work` that aligns two models' tokens, and has the teacher score its own."""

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
        student_manifest = student.pinned.manifest()
        teacher_manifest = teacher.pinned.manifest()
        assert student_manifest.tokenizer and teacher_manifest.tokenizer and teacher_manifest.model
        max_top_k = min(MAX_TOP_K, teacher_manifest.tokenizer.vocabulary_size)
        check_count("--top-k", top_k, most=max_top_k)
        self._teacher_window = teacher_manifest.model.context_window
        self._models = (student, teacher)
        self._top_k = top_k
        self._template_arguments = dict(template_arguments or {})
        self._completion_column = completion_column
        # `selection` sets this to the user's --column.
        self._prompt_column: str | None = None
        if student_manifest.tokenizer.prefix is None:
            raise InputError(
                f"{student.name} does not name its start and end tokens. Export it again."
            )
        chats = [
            manifest.chat for manifest in (student_manifest, teacher_manifest) if manifest.chat
        ]
        for name in self._template_arguments:
            if not any(ChatTemplate(chat).takes(name) for chat in chats):
                raise InputError(f"Neither side's chat template takes {name}. Leave it out.")
        self._renderers = [
            Renderer(model.pinned.manifest(), _end_piece(model), self._template_arguments)
            for model in self._models
        ]

    def selection(self, requested: Selection) -> Selection:
        self._prompt_column = requested.column
        selection = replace(requested, default_columns=_DEFAULT_COLUMNS, optional=("tools",))
        holds_whole_examples = normalized_name(requested.column or "text") in (
            "text",
            *CHAT_COLUMNS,
        )
        if holds_whole_examples and not self._completion_column:
            return selection
        # Any other --column holds prompts, or whole examples if the table has no completions.
        prompt = requested.column or "prompt"
        pair = (prompt, self._completion_column or "completion")
        needed = pair if self._completion_column else (prompt,)
        return replace(selection, column=None, default_columns=(pair, needed), others=needed)

    def settings(self) -> dict[str, Any]:
        student, teacher = self._models
        versions = {"student version": student.identity, "teacher version": teacher.identity}
        options = {"top k": self._top_k, "template arguments": self._template_arguments}
        columns = {
            "prompt column": self._prompt_column,
            "completion column": self._completion_column,
        }
        return versions | options | columns

    def models(self) -> Sequence[JobModel]:
        return self._models

    def files(self) -> dict[str, Callable[[], Any]]:
        return {"_vocabulary_map.json": lambda: vocabulary_map(*self._models)}

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        """Returns one record for each row, with the columns of `_SCHEMA`."""
        # Each step passes on its good rows by their index, and adds the rest to `errors`.
        errors: dict[int, str] = {}
        rendered = self._render(rows, errors)
        pairs = self._align(rendered, errors)
        records = self._score(pairs, errors)
        empty = dict.fromkeys(_SCHEMA.names, ()) | {"group_count": 0}
        for index, error in errors.items():
            records[index] = empty | {"error": error}
        return pa.Table.from_pylist([records[index] for index in range(len(rows))], _SCHEMA)

    def _render(self, rows: Sequence[Row], errors: dict[int, str]) -> dict[int, list[Rendered]]:
        """Returns each row as the student's text and the teacher's."""
        rendered = {}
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
        return rendered

    def _align(
        self, rendered: dict[int, list[Rendered]], errors: dict[int, str]
    ) -> dict[int, StudentTeacherPair]:
        """Tokenizes each row's two texts, and returns their tokens with masks and groups."""
        offsets_by_side = []
        for side, model in enumerate(self._models):
            texts = [renderings[side].text for renderings in rendered.values()]
            sender = model.pinned.sender(returns_errors=True)
            offsets_by_side.append(sender.each(Offsets.of, "offsets", texts))
        pairs = {}
        for (index, renderings), *offsets in zip(rendered.items(), *offsets_by_side, strict=True):
            if failure := next(filter(is_error, offsets), None):
                errors[index] = failure.message
                continue
            pair = StudentTeacherPair(*map(MaskedTokens, renderings, offsets))
            size = len(pair.teacher.ids)
            if size > self._teacher_window:
                errors[index] = (
                    f"prompt_too_long: the row has {size} of the teacher's tokens, and its window "
                    f"is {self._teacher_window}; split the row"
                )
            else:
                pairs[index] = pair.align()
        return pairs

    def _score(
        self, pairs: dict[int, StudentTeacherPair], errors: dict[int, str]
    ) -> dict[int, dict[str, Any]]:
        """Sends the teacher its tokens, and returns each row's record."""
        _, teacher = self._models
        # Rows of like length share a batch.
        order = sorted(pairs, key=lambda index: len(pairs[index].teacher.ids))
        ids = [pairs[index].teacher.ids.tolist() for index in order]
        sender = teacher.pinned.sender(returns_errors=True)
        scored: list[Any] = sender.each(dict, "top_logprobs", ids, k=self._top_k)
        records = {}
        for index, scores in zip(order, scored, strict=True):
            if is_error(scores):
                errors[index] = scores.message
            else:
                records[index] = _record(pairs[index], scores)
        return records


def _record(pair: StudentTeacherPair, scores: Tensors) -> dict[str, Any]:
    """Returns one row's record, in which the teacher's scores are zero outside its mask.

    `scores` has `logprobs`, `[padded tokens]`, and `top_ids` and `top_logprobs`, each
    `[padded tokens, k]`.
    """
    record: dict[str, Any] = {"group_count": pair.group_count, "error": ""}
    for role, side in zip(_ROLES, pair.sides, strict=True):
        record |= {f"{role}_ids": side.ids, f"{role}_mask": side.mask, f"{role}_group": side.group}
    is_reply = pair.teacher.mask > 0
    for name in ("logprobs", "top_ids", "top_logprobs"):
        # Zeros take next to no room in a file.
        values = np.array(scores[name][: len(is_reply)])
        values[~is_reply] = 0
        record[f"teacher_{name}"] = list(values) if values.ndim > 1 else values
    return record


def _end_piece(target: JobModel) -> str:
    """Returns the text that tokenizes to the model's end token, or "" if its piece does not."""
    if (end_id := end_id_of(target.pinned.manifest())) is None:
        return ""
    client = Client(target.pinned)
    ((piece,),) = client.pieces([[end_id]])
    return piece if client.tokenize([piece]) == [[end_id]] else ""


def vocabulary_map(student: JobModel, teacher: JobModel) -> dict[str, list[int]]:
    """Returns, for each id of each model, the other's id that stands for the same bytes, or -1."""
    student_vocabulary = read_vocabulary(Client(student.pinned), student.name)
    teacher_vocabulary = read_vocabulary(Client(teacher.pinned), teacher.name)
    return {
        "student_to_teacher": _map_ids(student_vocabulary, teacher_vocabulary),
        "teacher_to_student": _map_ids(teacher_vocabulary, student_vocabulary),
    }


def _map_ids(source: _Vocabulary, target: _Vocabulary) -> list[int]:
    """Returns, for each id up to the last of `source`, the id of its bytes in `target`, or -1."""

    def preference(token_id: int) -> tuple[bool, int]:
        # Of two entries with the same bytes, a tokenizer prefers the one that is no byte fallback.
        piece, _ = target[token_id]
        return bool(_BYTE_FALLBACK.fullmatch(piece)), token_id

    id_by_bytes: dict[bytes, int] = {}
    for token_id in sorted(target, key=preference):
        _, data = target[token_id]
        if data:
            id_by_bytes.setdefault(data, token_id)
    mapped = {token_id: id_by_bytes.get(data, -1) for token_id, (_, data) in source.items()}
    return [mapped.get(token_id, -1) for token_id in range(max(source) + 1)]
