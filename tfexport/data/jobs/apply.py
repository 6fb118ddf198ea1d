"""Runs `tfexport apply` for a signature, whose outputs become the records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tfexport.client import arguments
from tfexport.client.api import Client
from tfexport.client.chat import end_of_turn_stops
from tfexport.client.generation import as_json
from tfexport.client.sender import is_error
from tfexport.data.jobs.job import row_error
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.jobs.unpadding import columns_of
from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row, is_missing
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError, RowError
from tfexport.format import payloads
from tfexport.format.generation_options import OPTIONS
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.payloads import Tensors
from tfexport.format.signature_record import Input
from tfexport.format.signatures import OPEN_FORMS, SIGNATURES

# These give the rows of a request and of a shard, for each kind of `Signature.work`. A tokenizer is
# fastest on a few hundred kilobytes at once.
_BATCH_ROWS = {"tokenizer": 4096, "model": BATCH_ROWS, "slow_model": BATCH_ROWS}
_SHARD_ROWS = {"tokenizer": 2**15, "model": 2**11, "slow_model": 2**8}


# Every signature refuses a text that is not UTF-8, and an id below zero.
_INVALID_TEXT, _INVALID_ID = b"\xff", -1

# This holds one row's value for each input, by the input's name.
RowInputs = dict[str, Any]


class SignatureWork:
    """This is the `Work` that sends each row to one signature.

    Each input comes from a column, or else has one value for all rows.
    """

    def __init__(
        self,
        target: JobModel,
        signature: str,
        values: Mapping[str, Any],
        columns: Mapping[str, str],
        chat: Mapping[str, Any] | None = None,
    ) -> None:
        """`values` gives inputs one value for all rows, and `columns` names the columns of others.

        With `chat`, rows are conversations. It holds `system` and the template's arguments.
        """
        values = dict(values)
        # `encode` gives whole vectors, which `Client` cuts.
        self._truncate_dim = values.pop("truncate_dim", None) if signature == "encode" else None
        if self._truncate_dim is not None:
            Client(target.pinned).encode([], truncate_dim=self._truncate_dim)
        self._manifest = manifest = target.pinned.find_manifest()
        if chat is not None:
            if not (signature.startswith("generate") and manifest and manifest.chat):
                raise InputError("--chat needs generate, and a model with a chat template.")
            signature = "generate_ids_until" if signature.endswith("_until") else "generate_ids"
        if signature.startswith("generate") and isinstance(stops := values.get("stop"), list):
            if len(stops) > 1 or signature.endswith("_until"):
                signature = signature.removesuffix("_until") + "_until"
            else:
                (values["stop"],) = stops
        # As `Client` does, this calls `complete` where it can, for the checkpoint's settings.
        self._open_form = OPEN_FORMS.get(signature)
        if self._open_form not in target.pinned.signatures():
            self._open_form = None
        # These options are not among the signature's own inputs.
        self._more_options = {}
        if self._open_form:
            more = (values.keys() & OPTIONS.keys()) - SIGNATURES[signature].inputs.keys()
            self._more_options = {name: values.pop(name) for name in sorted(more)}
        target.require(self._open_form or signature)
        self._target = target
        self._signature = signature
        self._chat = chat
        if signature not in SIGNATURES:
            raise InputError(f"This tfexport does not know the signature {signature}. Upgrade it.")
        self._declaration = manifest.signature(signature) if manifest else SIGNATURES[signature]
        self._inputs = self._declaration.inputs
        # A length is worked out from its ids.
        names = [x for x in self._inputs if signature == "predict" or not x.endswith("length")]
        self._main_input = "text" if "text" in names else names[0]
        others = [name for name in names if name != self._main_input]
        if unknown := [name for name in (*values, *columns) if name not in others]:
            fix = f"Its other inputs are {', '.join(others)}." if others else "Leave it out."
            raise InputError(f"{signature} has no option or further input {unknown[0]}. {fix}")
        fixed = self._declaration.options | values
        self._columns = {
            name: columns.get(name, name) for name in others if name in columns or name not in fixed
        }
        if self._open_form:
            # The checkpoint has the defaults of the other options.
            fixed = {name: fixed[name] for name in ("stop", "seed")} | values
        self._values = {x: fixed[x] for x in others if x in fixed and x not in self._columns}
        for name, value in self._values.items():
            self._checked_value(name, value, f"--{name.replace('_', '-')}")
        self.shard_rows = _SHARD_ROWS[self._declaration.work]

    def selection(self, requested: Selection) -> Selection:
        if self._main_input != "text" and self._chat is None:
            requested = replace(requested, default_columns=((self._main_input,), ("input_ids",)))
        return replace(requested, others=tuple(self._columns.values()))

    def settings(self) -> dict[str, Any]:
        return {
            "model version": self._target.identity,
            "signature": self._signature,
            "input columns": self._columns,
            "chat": self._chat,
            "option truncate_dim": self._truncate_dim,
        } | {f"option {name}": value for name, value in self._all_values.items()}

    @property
    def _all_values(self) -> RowInputs:
        return self._values | self._more_options

    def models(self) -> Sequence[JobModel]:
        return [self._target]

    def files(self) -> dict[str, Callable[[], Any]]:
        return {}

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        """Returns one record for each row, with the signature's outputs as its columns."""
        errors: dict[int, str] = {}
        inputs: list[RowInputs] = []
        for index, row in enumerate(rows):
            try:
                inputs.append(self._inputs_of(row))
            except InputError as error:
                errors[index] = error.message if isinstance(error, RowError) else row_error(error)
                inputs.append(self._invalid_inputs())
        sized = [
            name for name in inputs[0] if name in ("text_pair", "teacher_ids", self._main_input)
        ]
        sizes = np.array([sum(len(row_inputs[name]) for name in sized) for row_inputs in inputs])
        # Rows of like length share a batch.
        order = np.argsort(sizes, kind="stable")
        table = self._send([inputs[index] for index in order], sizes[order].tolist())
        table = table.take(np.argsort(order))
        # A row that was sent with invalid inputs gets its real error in place of the model's.
        model_errors = table["error"].to_pylist()
        messages = [errors.get(index, message) for index, message in enumerate(model_errors)]
        return table.set_column(table.num_columns - 1, "error", pa.array(messages, pa.string()))

    def _send(self, inputs: list[RowInputs], sizes: list[int]) -> pa.Table:
        """Sends the rows in batches, and returns their outputs in the same order."""
        max_rows = self._manifest.limits.max_rows if self._manifest else BATCH_ROWS
        batch_size = min(max_rows, _BATCH_ROWS[self._declaration.work])
        sender = replace(self._target.pinned.sender(), batch_size=batch_size)
        predictor = self._manifest.predictor if self._manifest else None
        outputs = predictor.outputs if predictor and self._signature == "predict" else {}
        signature = self._signature
        inputs = [self._all_values | row for row in inputs]
        if self._chat is not None:
            signature, inputs = self._with_turn_stops(inputs)
        if self._open_form:
            signature, inputs = self._open_form, list(map(self._with_json_options, inputs))
        tables = []
        for request, reply in sender.replies(
            signature, sizes, lambda batch: self._request(signature, inputs[batch])
        ):
            if self._chat is not None and not self._chat.get("continue_final_message"):
                reply["completion"] = self._message_texts(reply)
            if self._truncate_dim:
                reply["embedding"] = reply["embedding"][:, : self._truncate_dim]
            # JSON does not keep an output's type.
            for name, port in outputs.items():
                reply[name] = reply[name].astype(port.dtype.replace("string", "object"))
            tables.append(pa.table(columns_of(self._declaration, request, reply)))
        return pa.concat_tables(tables)

    def _with_json_options(self, row: RowInputs) -> RowInputs:
        """Returns one row's inputs for `complete` or `complete_ids`."""
        options = {name: value for name, value in row.items() if name != self._main_input}
        return {self._main_input: row[self._main_input], "options": as_json(options)}

    def _with_turn_stops(self, inputs: list[RowInputs]) -> tuple[str, list[RowInputs]]:
        """Returns the signature and the rows that also stop at the end of the assistant's turn."""
        if not (turn_ends := end_of_turn_stops(self._target.pinned.manifest())):
            return self._signature, inputs
        if self._signature == "generate_ids" and not any(row["stop"] for row in inputs):
            return self._signature, [row | {"stop": turn_ends[0]} for row in inputs]
        rows = []
        for row in inputs:
            stops = row["stop"] if isinstance(row["stop"], list) else [row["stop"]]
            rows.append(row | {"stop": [*stops, *turn_ends]})
        return "generate_ids_until", rows

    def _message_texts(self, reply: Tensors) -> np.ndarray:
        """Returns each completion as the text of the assistant's message, `[rows]`."""
        token_decoder = self._target.pinned.streamer.token_decoder
        rows = zip(
            reply["completion"], payloads.trimmed(reply["token_ids"], reply["length"]), strict=True
        )
        return payloads.strings(
            [token_decoder.as_reply(bytes(text).decode(), ids) for text, ids in rows]
        )

    def _request(self, signature: str, rows: list[RowInputs]) -> Tensors:
        """Returns the signature's input tensors for one batch, each `[rows, …]`."""
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if self._signature == "predict":
            return payloads.tensors_of(self._inputs, columns)
        main_column = columns.pop(self._main_input)
        if "teacher_ids" in columns:
            main_column = list(zip(main_column, columns.pop("teacher_ids"), strict=True))
        return payloads.request(signature, main_column, **columns)

    def _inputs_of(self, row: Row) -> RowInputs:
        """Returns the inputs that come from the row's cells, or raises the row's error."""
        if row.error:
            raise InputError(row.error)
        if self._chat is not None:
            main_value: Any = self._prompt(row)
        elif self._main_input == "text":
            main_value = cells.text_of_row(row)
        else:
            main_value = self._checked_value(
                self._main_input, next(iter(row.main.values())), row.where
            )
        for column in self._columns.values():
            if is_missing(row.others[column]):
                raise InputError(f"{row.where} has no {column!r}. Give every row that column.")
        others = {
            name: self._checked_value(name, row.others[column], row.where)
            for name, column in self._columns.items()
        }
        return {self._main_input: main_value} | others

    def _prompt(self, row: Row) -> list[int]:
        """Returns the ids of the row's conversation. A plain text is one message from the user."""
        template_arguments = dict(self._chat or {})
        ((column, value),) = row.main.items()
        messages = cells.conversation_of(value, column, row.where)
        messages = messages or [{"role": "user", "content": cells.text_of_row(row)}]
        if (system := template_arguments.pop("system", None)) is not None:
            messages = [{"role": "system", "content": system}, *messages]
        try:
            return self._target.pinned.prompter.prompt(messages, template_arguments)
        except InputError as error:
            if is_error(error):
                raise error from None
            raise InputError(f"{row.where}: {error}") from None

    def _checked_value(self, name: str, value: Any, where: str) -> Any:
        """Returns one row's `value` as the input `name` takes it. Errors cite `where`."""
        spec = self._inputs[name]
        if spec.dtype == "string" and spec.rank == 1:
            return cells.text_of_cell(value, name, where)
        if isinstance(value, str) and spec.dtype != "string":
            # Every cell of a CSV file is text.
            try:
                value = cells.parse_cell(value, name, where)
            except InputError:
                fix = "Make ids with `tfexport apply … tokenize`." if name.endswith("_ids") else ""
                raise InputError(f"{where} has text where {name} takes numbers.", fix) from None
        try:
            if self._signature == "predict":
                return arguments.model_inputs({name: spec}, {name: [value]}, 1)[name][0].tolist()
            if name.endswith("_ids"):
                return arguments.id_lists([value])[0]
            value = [value] if spec.rank == 2 and isinstance(value, str) else value
            return arguments.per_row(self._signature, {name: [value]}, 1)[name][0]
        except (InputError, TypeError):
            kind = f"a list of {spec.dtype}" if spec.rank > 1 else spec.dtype
            raise InputError(f"{where} has a {name} that is not {kind}. Correct it.") from None

    def _invalid_inputs(self) -> RowInputs:
        """Returns inputs that every signature refuses, so that a bad row gets a record too."""
        main_value = _INVALID_TEXT if self._main_input == "text" else [_INVALID_ID]
        others = {name: _placeholder(self._inputs[name]) for name in self._columns}
        return {self._main_input: main_value} | others


def _placeholder(spec: Input) -> Any:
    """Returns one row's empty value for an input: no text, zeros or an empty list."""
    if spec.dtype == "string":
        return ""
    if spec.rank == 1 or spec.shape:
        return np.zeros(spec.shape, spec.dtype).tolist()
    return []
