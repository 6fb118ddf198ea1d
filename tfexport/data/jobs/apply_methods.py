"""`tfexport apply` for the methods of `Client` that do more than send one signature."""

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
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError

_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int32(), pa.float32(), pa.bool_()
_SPAN = {"start": _INT, "end": _INT}


def _objects(**fields: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct(fields))


class Method(NamedTuple):
    # The signature that it needs.
    signature: str
    # The columns of its records, and their values for one row's result.
    columns: dict[str, pa.DataType]
    record: Callable[[Any], dict[str, Any]] = asdict
    # The names of its second input, if it has one.
    second: tuple[str, ...] = ()


METHODS = {
    "answer": Method(
        "answer_document",
        {"answer": _TEXT, **_SPAN, "score": _FLOAT},
        second=("text_pair",),
    ),
    "tag": Method(
        "tag",
        dict.fromkeys(("token_ids", "start", "end", "label_id"), pa.list_(_INT))
        | {"probability": pa.list_(_FLOAT), "length": _INT, "truncated": _BOOL},
        lambda tags: asdict(tags) | {"length": len(tags.token_ids)},
    ),
    "entities": Method(
        "tag_document",
        {"entities": _objects(label=_TEXT, text=_TEXT, **_SPAN, score=_FLOAT)},
        lambda entities: {"entities": list(map(asdict, entities))},
    ),
    "chunks": Method(
        "offsets",
        {"chunks": _objects(**_SPAN)},
        lambda spans: {"chunks": [span._asdict() for span in spans]},
    ),
    "rerank": Method(
        "classify_pair",
        {
            "ranking": _objects(index=_INT, score=_FLOAT, document=_TEXT, truncated=_BOOL),
            "truncated": _BOOL,
        },
        lambda ranking: {
            "ranking": list(map(asdict, ranking)),
            "truncated": any(document.truncated for document in ranking),
        },
        second=("documents", "text_pair"),
    ),
}


class Calling:
    """This gives for each row what the `Client` method of that name gives."""

    shard_rows = 2**11

    def __init__(
        self, target: JobModel, name: str, values: Mapping[str, Any], columns: Mapping[str, str]
    ) -> None:
        """`values` hold for all rows, and `columns` name the column of the second input."""
        method, options = METHODS[name], options_of(name)
        target.require(method.signature)
        unknown = [x for x in values if x not in (*options, *method.second)]
        if unknown := unknown + [x for x in columns if x not in method.second]:
            takes = [f"--{option.replace('_', '-')}" for option in options]
            takes += [f"--input-column {second}=COLUMN" for second in method.second[:1]]
            fix = f"It takes {' and '.join(takes)}." if takes else "Leave it out."
            raise InputError(f"{name} has no option or further input {unknown[0]}. {fix}")
        self._target, self._name = target, name
        self._options = {x: value for x, value in values.items() if x in options}
        # The second input is one value for all rows, or else comes from a column.
        self._fixed = next((values[x] for x in method.second if x in values), None)
        usual = method.second[0] if method.second and self._fixed is None else None
        self._column = next(iter(columns.values()), usual)
        # With no rows, the method only checks its options.
        if name != "rerank":
            self._results([], [])

    def selection(self, given: Selection) -> Selection:
        first = {"answer": "question", "rerank": "query"}.get(self._name)
        usual = (*given.usual[:1], (first,), *given.usual[1:]) if first else given.usual
        return replace(given, usual=usual, others=(self._column,) if self._column else ())

    def settings(self) -> dict[str, Any]:
        return {
            "model version": self._target.identity,
            "method": self._name,
            "input column": self._column,
            "second input": self._fixed,
        } | {f"option {name}": value for name, value in self._options.items()}

    def models(self) -> Sequence[JobModel]:
        return [self._target]

    def files(self) -> dict[str, Callable[[], Any]]:
        return {}

    def __call__(self, rows: Sequence[Row]) -> pa.Table:
        method, texts, seconds, records = METHODS[self._name], {}, {}, {}
        for index, row in enumerate(rows):
            try:
                texts[index], seconds[index] = cells.text_in(row), self._second_input(row)
            except InputError as error:
                records[index] = {"error": row_error(error)}
        # Rows of like length share a batch.
        order = sorted(texts, key=lambda index: len(texts[index]) + len(seconds[index]))
        results = self._results([texts[i] for i in order], [seconds[i] for i in order])
        for index, result in zip(order, results, strict=True):
            failed = is_error(result)
            records[index] = {"error": result.message} if failed else method.record(result)
        empty = {name: _empty(kind) for name, kind in method.columns.items()} | {"error": ""}
        schema = pa.schema(method.columns | {"error": _TEXT})
        return pa.Table.from_pylist([empty | records[i] for i in range(len(rows))], schema)

    def _second_input(self, row: Row) -> str | list[str]:
        """Returns a question's context or a query's documents, and nothing for other methods."""
        if not METHODS[self._name].second:
            return ""
        value, name = (
            (row.others[self._column], self._column) if self._column else (self._fixed, "")
        )
        if is_missing(value):
            raise InputError(f"{row.where} has no {name!r}. Give every row that column.")
        if self._name == "answer":
            return cells.text_of(value, name, row.where)
        # In a CSV file, a list is written in brackets.
        if isinstance(value, str) and value.startswith(('["', "['")):
            value = cells.parsed(value, name, row.where)
        documents = value if isinstance(value, list) else [value]
        return [cells.text_of(document, name, row.where) for document in documents]

    def _results(self, texts: list[str], seconds: list[Any]) -> list[Any]:
        client: Any = Client(self._target.pinned, errors="return")
        if self._name == "rerank":
            pairs = zip(texts, seconds, strict=True)
            rankings = [
                client.rerank(query, documents, **self._options) for query, documents in pairs
            ]
            # A ranking that lacks a document would be wrong, so one bad document fails its row.
            return [next(filter(is_error, ranking), ranking) for ranking in rankings]
        inputs = (texts, seconds) if self._name == "answer" else (texts,)
        return getattr(client, self._name)(*inputs, **self._options)


def _empty(kind: pa.DataType) -> Any:
    """Returns what a column holds in a row that has an error."""
    return [] if pa.types.is_list(kind) else {_TEXT: "", _BOOL: False}.get(kind, 0)
