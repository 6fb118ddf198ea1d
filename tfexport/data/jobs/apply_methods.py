"""Runs `tfexport apply` for the methods of `Client` that do more than send one signature."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import pyarrow as pa

from tfexport.client.api import Client
from tfexport.client.method_options import options_of
from tfexport.client.sender import is_error
from tfexport.data.jobs.job import row_error
from tfexport.data.jobs.job_model import JobModel
from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row, is_missing
from tfexport.data.readers.selection import Selection, normalized_name
from tfexport.errors import InputError

_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int32(), pa.float32(), pa.bool_()
_SPAN = {"start": _INT, "end": _INT}


def _list_of_structs(**fields: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct(fields))


class Method(NamedTuple):
    """This says what a method of `Client` needs, and how its results become records."""

    # The export must have this signature.
    signature: str
    # These are the columns of the records, apart from `error`.
    columns: dict[str, pa.DataType]
    # This turns one row's result into the values of those columns.
    to_record: Callable[[Any], dict[str, Any]] = asdict
    # A second input may go by any of these names. The first is also its default column.
    second_input_names: tuple[str, ...] = ()


METHODS = {
    "answer": Method(
        "answer_document",
        {"answer": _TEXT, **_SPAN, "score": _FLOAT},
        second_input_names=("text_pair",),
    ),
    "tag": Method(
        "tag",
        dict.fromkeys(("token_ids", "start", "end", "label_id"), pa.list_(_INT))
        | {"probability": pa.list_(_FLOAT), "length": _INT, "truncated": _BOOL},
        lambda tags: asdict(tags) | {"length": len(tags.token_ids)},
    ),
    "entities": Method(
        "tag_document",
        {"entities": _list_of_structs(label=_TEXT, text=_TEXT, **_SPAN, score=_FLOAT)},
        lambda entities: {"entities": list(map(asdict, entities))},
    ),
    "chunks": Method(
        "offsets",
        {"chunks": _list_of_structs(**_SPAN)},
        lambda spans: {"chunks": [span._asdict() for span in spans]},
    ),
    "zero_shot": Method(
        "classify_pair",
        {"labels": pa.list_(_TEXT), "scores": pa.list_(_FLOAT), "truncated": _BOOL},
    ),
    "rerank": Method(
        "classify_pair",
        {
            "ranking": _list_of_structs(index=_INT, score=_FLOAT, document=_TEXT, truncated=_BOOL),
            "truncated": _BOOL,
        },
        lambda ranking: {
            "ranking": list(map(asdict, ranking)),
            "truncated": any(document.truncated for document in ranking),
        },
        second_input_names=("documents", "text_pair"),
    ),
}


class MethodWork:
    """This is the `Work` that gives for each row what one of the `METHODS` of `Client` gives."""

    shard_rows = 2**11

    def __init__(
        self, target: JobModel, name: str, values: Mapping[str, Any], columns: Mapping[str, str]
    ) -> None:
        """`values` hold for all rows, and `columns` name the column of the second input."""
        method = METHODS[name]
        options = options_of(name)
        second_names = method.second_input_names
        target.require(method.signature)
        unknown = [key for key in values if key not in (*options, *second_names)]
        unknown += [key for key in columns if key not in second_names]
        if unknown:
            flags = [f"--{option.replace('_', '-')}" for option in options]
            if second_names:
                flags.append(f"--input-column {second_names[0]}=COLUMN")
            fix = f"It takes {' and '.join(flags)}." if flags else "Leave it out."
            raise InputError(f"{name} has no option or further input {unknown[0]}. {fix}")
        self._target = target
        self._name = name
        self._options = {key: value for key, value in values.items() if key in options}
        # The second input is one value for all rows, or else comes from a column.
        self._second_value = next((values[key] for key in second_names if key in values), None)
        default_column = second_names[0] if second_names and self._second_value is None else None
        self._second_column = next(iter(columns.values()), default_column)
        # With no rows, the method only checks its options.
        if name != "rerank":
            self._results([], [])

    def selection(self, requested: Selection) -> Selection:
        defaults = requested.default_columns
        if main_column := {"answer": "question", "rerank": "query"}.get(self._name):
            # Only the column `text` is preferred to it.
            defaults = (*defaults[:1], (main_column,), *defaults[1:])
        # One column cannot be both inputs, unless the user says so.
        second = (normalized_name(self._second_column or ""),)
        defaults = tuple(names for names in defaults if names != second)
        return replace(
            requested,
            default_columns=defaults,
            others=(self._second_column,) if self._second_column else (),
        )

    def settings(self) -> dict[str, Any]:
        return {
            "model version": self._target.identity,
            "method": self._name,
            "input column": self._second_column,
            "second input": self._second_value,
        } | {f"option {name}": value for name, value in self._options.items()}

    def models(self) -> Sequence[JobModel]:
        return [self._target]

    def files(self) -> dict[str, Callable[[], Any]]:
        return {}

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        """Returns one record for each row, with the columns of the method."""
        method = METHODS[self._name]
        texts: dict[int, str] = {}
        second_inputs: dict[int, str | list[str]] = {}
        records: dict[int, dict[str, Any]] = {}
        for index, row in enumerate(rows):
            try:
                # Both are read before either is stored, so that a bad row is in neither.
                texts[index], second_inputs[index] = cells.text_of_row(row), self._second_input(row)
            except InputError as error:
                records[index] = {"error": row_error(error)}
        # Rows of like length share a batch.
        order = sorted(texts, key=lambda index: len(texts[index]) + len(second_inputs[index]))
        results = self._results([texts[i] for i in order], [second_inputs[i] for i in order])
        for index, result in zip(order, results, strict=True):
            if is_error(result):
                records[index] = {"error": result.message}
            else:
                records[index] = method.to_record(result)
        empty = {name: _empty_value(kind) for name, kind in method.columns.items()} | {"error": ""}
        schema = pa.schema(method.columns | {"error": _TEXT})
        return pa.Table.from_pylist([empty | records[i] for i in range(len(rows))], schema)

    def _second_input(self, row: Row) -> str | list[str]:
        """Returns a question's context or a query's documents, and nothing for other methods."""
        if not METHODS[self._name].second_input_names:
            return ""
        name = self._second_column or ""
        value = row.others[name] if name else self._second_value
        if is_missing(value):
            raise InputError(f"{row.where} has no {name!r}. Give every row that column.")
        if self._name == "answer":
            return cells.text_of_cell(value, name, row.where)
        # In a CSV file, a list is written in brackets.
        if isinstance(value, str) and re.match(r"""\s*\[\s*("|'|\]\s*$)""", value):
            value = cells.parse_cell(value, name, row.where)
        documents = value if isinstance(value, list) else [value]
        return [cells.text_of_cell(document, name, row.where) for document in documents]

    def _results(self, texts: list[str], second_inputs: list[Any]) -> list[Any]:
        """Calls the method, and returns each row's result or its `RowError`."""
        client: Any = Client(self._target.pinned, errors="return")
        if self._name == "rerank":
            pairs = zip(texts, second_inputs, strict=True)
            rankings = [
                client.rerank(query, documents, **self._options) for query, documents in pairs
            ]
            # A ranking that lacks a document would be wrong, so one bad document fails its row.
            return [next(filter(is_error, ranking), ranking) for ranking in rankings]
        inputs = (texts, second_inputs) if self._name == "answer" else (texts,)
        return getattr(client, self._name)(*inputs, **self._options)


def _empty_value(kind: pa.DataType) -> Any:
    """Returns what a column holds in a row that has an error."""
    return [] if pa.types.is_list(kind) else {_TEXT: "", _BOOL: False}.get(kind, 0)
