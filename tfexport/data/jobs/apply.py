"""`tfexport apply` for a signature, whose outputs become the records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tfexport.client import arguments
from tfexport.client.api import Client
from tfexport.client.chat import turn_stops
from tfexport.client.results import text_of
from tfexport.client.sender import is_error
from tfexport.data.jobs.job import row_error
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.jobs.unpadding import columns_of
from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row, is_missing
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError, RowError
from tfexport.format import signatures as contract
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.signatures import Input, Tensors

# A tokenizer is fastest on a few hundred kilobytes at once.
_BATCH_ROWS = {"tokenizer": 4096, "model": BATCH_ROWS, "slow_model": BATCH_ROWS}
_SHARD_ROWS = {"tokenizer": 2**15, "model": 2**11, "slow_model": 2**8}


class Applying:
    """Each input comes from a column, or else has one value for all rows."""

    def __init__(
        self,
        target: JobModel,
        signature: str,
        values: Mapping[str, Any],
        columns: Mapping[str, str],
        chat: Mapping[str, Any] | None = None,
    ) -> None:
        """With `chat`, rows are conversations. It holds `system` and the template's arguments."""
        values = dict(values)
        # `encode` gives whole vectors, which `Client` cuts.
        self._dimensions = values.pop("truncate_dim", None) if signature == "encode" else None
        if self._dimensions is not None:
            Client(target.pinned).encode([], truncate_dim=self._dimensions)
        self._manifest = manifest = target.pinned.find_manifest()
        if chat is not None:
            if not (signature.startswith("generate") and manifest and manifest.chat):
                raise InputError("--chat needs generate, and a model with a chat template.")
            signature = "generate_ids" + "_until" * signature.endswith("_until")
        if signature.startswith("generate") and isinstance(stops := values.get("stop"), list):
            if len(stops) > 1 or signature.endswith("_until"):
                signature = signature.removesuffix("_until") + "_until"
            else:
                (values["stop"],) = stops
        target.require(signature)
        self._target, self._signature, self._chat = target, signature, chat
        if signature not in contract.SIGNATURES:
            raise InputError(f"This tfexport does not know the signature {signature}. Upgrade it.")
        self._record = manifest.signature(signature) if manifest else contract.SIGNATURES[signature]
        self._inputs = self._record.inputs
        # A length is worked out from its ids.
        names = [x for x in self._inputs if signature == "predict" or not x.endswith("length")]
        self._first = "text" if "text" in names else names[0]
        others = [name for name in names if name != self._first]
        if unknown := [name for name in (*values, *columns) if name not in others]:
            known = f"Its other inputs are {', '.join(others)}." if others else "Leave it out."
            raise InputError(f"{signature} has no option or further input {unknown[0]}. {known}")
        fixed = self._record.options | values
        self._columns = {x: columns.get(x, x) for x in others if x in columns or x not in fixed}
        self._values = {x: fixed[x] for x in others if x not in self._columns}
        for name, value in self._values.items():
            self._value(name, value, f"--{name.replace('_', '-')}")
        self.shard_rows = _SHARD_ROWS[self._record.work]

    def selection(self, given: Selection) -> Selection:
        if self._first != "text" and self._chat is None:
            given = replace(given, usual=((self._first,), ("input_ids",)))
        return replace(given, others=tuple(self._columns.values()))

    def settings(self) -> dict[str, Any]:
        return {
            "model version": self._target.identity,
            "signature": self._signature,
            "input columns": self._columns,
            "chat": self._chat,
            "option truncate_dim": self._dimensions,
        } | {f"option {name}": value for name, value in self._values.items()}

    def models(self) -> Sequence[JobModel]:
        return [self._target]

    def files(self) -> dict[str, Callable[[], Any]]:
        return {}

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        errors, inputs = {}, []
        for index, row in enumerate(rows):
            try:
                inputs.append(self._inputs_of(row))
            except InputError as error:
                errors[index] = error.message if isinstance(error, RowError) else row_error(error)
                inputs.append(self._refused())
        spread = [name for name in inputs[0] if name in ("text_pair", "teacher_ids", self._first)]
        sizes = np.array([sum(len(own[name]) for name in spread) for own in inputs])
        # Rows of like length share a batch.
        order = np.argsort(sizes, kind="stable")
        table = self._answers([inputs[row] for row in order], sizes[order].tolist())
        table = table.take(np.argsort(order))
        messages = table["error"].to_pylist()
        found = pa.array([errors.get(row, own) for row, own in enumerate(messages)], pa.string())
        return table.set_column(table.num_columns - 1, "error", found)

    def _answers(self, inputs: list[dict[str, Any]], sizes: list[int]) -> pa.Table:
        most = self._manifest.limits.max_rows if self._manifest else BATCH_ROWS
        rows = min(most, _BATCH_ROWS[self._record.work])
        sender = replace(self._target.pinned.sender(), batch_size=rows)
        predictor = self._manifest.predictor if self._manifest else None
        outputs = predictor.outputs if predictor and self._signature == "predict" else {}
        signature, tables = self._signature, []
        inputs = [self._values | row for row in inputs]
        if self._chat is not None:
            signature, inputs = self._ending_turns(inputs)
        for request, reply in sender.replies(
            signature, sizes, lambda x: self._request(signature, inputs[x])
        ):
            if self._chat is not None:
                reply["completion"] = self._as_replies(reply)
            if self._dimensions:
                reply["embedding"] = reply["embedding"][:, : self._dimensions]
            # JSON does not keep an output's type.
            for name, port in outputs.items():
                reply[name] = reply[name].astype(port.dtype.replace("string", "object"))
            tables.append(pa.table(columns_of(self._record, request, reply)))
        return pa.concat_tables(tables)

    def _ending_turns(self, inputs: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
        """Returns the signature and the rows that also stop at the end of the assistant's turn."""
        if not (ends := turn_stops(self._target.pinned.manifest())):
            return self._signature, inputs
        if self._signature == "generate_ids" and not any(row["stop"] for row in inputs):
            return self._signature, [row | {"stop": ends[0]} for row in inputs]
        lists = (row["stop"] if isinstance(row["stop"], list) else [row["stop"]] for row in inputs)
        rows = [row | {"stop": [*own, *ends]} for row, own in zip(inputs, lists, strict=True)]
        return "generate_ids_until", rows

    def _as_replies(self, reply: Tensors) -> np.ndarray:
        speller = self._target.pinned.streamer.speller
        rows = zip(
            reply["completion"], contract.trimmed(reply["token_ids"], reply["length"]), strict=True
        )
        return contract.strings([speller.as_reply(text_of(text), ids) for text, ids in rows])

    def _request(self, signature: str, rows: list[dict[str, Any]]) -> Tensors:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if self._signature == "predict":
            return contract.tensors_of(self._inputs, columns)
        first = columns.pop(self._first)
        if "teacher_ids" in columns:
            first = list(zip(first, columns.pop("teacher_ids"), strict=True))
        return contract.request(signature, first, **columns)

    def _inputs_of(self, row: Row) -> dict[str, Any]:
        if row.error:
            raise InputError(row.error)
        if self._chat is not None:
            first: Any = self._prompt(row)
        elif self._first == "text":
            first = cells.text_in(row)
        else:
            first = self._value(self._first, next(iter(row.main.values())), row.where)
        for column in self._columns.values():
            if is_missing(row.others[column]):
                raise InputError(f"{row.where} has no {column!r}. Give every row that column.")
        others = {x: self._value(x, row.others[own], row.where) for x, own in self._columns.items()}
        return {self._first: first} | others

    def _prompt(self, row: Row) -> list[int]:
        given, ((column, value),) = dict(self._chat or {}), row.main.items()
        messages = cells.conversation_of(value, column, row.where)
        messages = messages or [{"role": "user", "content": cells.text_in(row)}]
        if (system := given.pop("system", None)) is not None:
            messages = [{"role": "system", "content": system}, *messages]
        try:
            return self._target.pinned.prompter.prompt(messages, given)
        except InputError as error:
            raise error if is_error(error) else InputError(f"{row.where}: {error}") from None

    def _value(self, name: str, value: Any, where: str) -> Any:
        spec = self._inputs[name]
        if spec.dtype == "string" and spec.rank == 1:
            return cells.text_of(value, name, where)
        if isinstance(value, str) and spec.dtype != "string":
            # Every cell of a CSV file is text.
            try:
                value = cells.parsed(value, name, where)
            except InputError:
                hint = " Make ids with `tfexport apply … tokenize`." * name.endswith("_ids")
                raise InputError(f"{where} has text where {name} takes numbers.{hint}") from None
        try:
            if self._signature == "predict":
                return arguments.model_inputs({name: spec}, {name: [value]}, 1)[name][0].tolist()
            if name.endswith("_ids"):
                return arguments.id_lists([value])[0]
            value = [value] if spec.rank == 2 and isinstance(value, str) else value
            return arguments.per_row(self._signature, {name: [value]}, 1)[name][0]
        except (InputError, TypeError):
            kind = f"{'a list of ' * (spec.rank > 1)}{spec.dtype}"
            raise InputError(f"{where} has a {name} that is not {kind}. Correct it.") from None

    def _refused(self) -> dict[str, Any]:
        """Inputs that every signature refuses, which gives a bad row the outputs of one."""

        def placeholder(spec: Input) -> Any:
            return np.zeros(spec.shape, spec.dtype).tolist() if spec.rank == 1 or spec.shape else []

        others = {
            name: "" if self._inputs[name].dtype == "string" else placeholder(self._inputs[name])
            for name in self._columns
        }
        return {self._first: b"\xff" if self._first == "text" else [-1]} | others
