"""Gives a chat's tool calls and tools the form that chat templates expect: plain objects."""

from typing import Any

from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row, is_missing
from tfexport.errors import InputError


def with_plain_calls(message: dict[str, Any], row: Row) -> dict[str, Any]:
    """Returns the message with each call's own arguments as an object."""
    if not message.get("tool_calls") or is_missing(message["tool_calls"]):
        return {name: value for name, value in message.items() if name != "tool_calls"}
    calls = _objects(message["tool_calls"], "tool_calls", row)
    return message | {"tool_calls": [_with_object(call, "arguments", row) for call in calls]}


def tools_of(row: Row) -> list[dict[str, Any]] | None:
    """Returns the JSON Schemas in the row's `tools` column, if it has any."""
    tools = row.others.get("tools")
    if not tools or is_missing(tools):
        return None
    return [_with_object(tool, "parameters", row) for tool in _objects(tools, "tools", row)] or None


def _objects(value: Any, name: str, row: Row) -> list[dict[str, Any]]:
    """Returns a list of objects. The list, or each object, may be given as JSON text."""
    if isinstance(value, str):
        value = cells.parse_cell(value, name, row.where)
    elif row.is_columnar:
        value = _without_nulls(value)
    items = value if isinstance(value, list) else [value]
    items = [cells.parse_cell(x, name, row.where) if isinstance(x, str) else x for x in items]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{row.where} has {name} that are not a list of objects. Correct it.")
    return items


def _with_object(item: dict[str, Any], name: str, row: Row) -> dict[str, Any]:
    """Returns a call or a tool whose field `name` is an object, also where it was JSON text."""
    if isinstance(item.get("function"), dict):
        return item | {"function": _with_object(item["function"], name, row)}
    if name == "parameters" and name not in item:
        return item
    raw = item.get(name) or {}
    # JSON text holds only the nulls that were meant, so it keeps them.
    value = cells.parse_cell(raw, name, row.where) if isinstance(raw, str) else raw
    # Parquet gives a map as a list of pairs.
    if isinstance(raw, list) and all(isinstance(pair, tuple) for pair in raw):
        value = dict(raw)
    if not isinstance(value, dict):
        raise InputError(f"{row.where} has {name} that are not a JSON object. Correct it.")
    return item | {name: value}


def _without_nulls(value: Any) -> Any:
    """Drops the keys whose value is null, which Parquet and Arrow add to a column's objects."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
