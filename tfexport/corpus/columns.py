"""Finds the column that holds the text, and turns its values into text."""

import ast
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tfexport.corpus.decoding import SURROGATE
from tfexport.errors import InputError
from tfexport.progress import log

# Where a value stands, as in "Line 3 of a.jsonl", and the value.
Record = tuple[str, Any]

_KINDS = {dict: "an object", list: "a list", bool: "true or false", bytes: "binary data"}


def _folded(name: str) -> str:
    return name.strip().casefold()


def matches(columns: Iterable[str], wanted: str | None) -> list[str]:
    """The columns with the wanted name, or else a usual one. Case counts only to break a tie."""
    columns = list(columns)
    for name in ("text", "messages") if wanted is None else (wanted,):
        if found := [column for column in columns if _folded(column) == _folded(name)]:
            return [column for column in found if column == name] or found
    return []


def choose(columns: Sequence[str], wanted: str | None, name: str) -> str:
    named = [column for column in columns if column.strip()]
    found = matches(named, wanted)
    if len(found) == 1:
        return found[0]
    if not found and wanted is None and len(named) == 1:
        log.info("Reading the only column of %s, %r", name, named[0][:80])
        return named[0]
    if found:
        problem, fix = f"more than one column {found[0]!r}", "Rename all but one."
    else:
        problem = "no column 'text' or 'messages'" if wanted is None else f"no column {wanted!r}"
        fix = "Choose one with --column."
    raise InputError(f"{name} has {problem}. Its columns are {_listed(named)}. {fix}")


def _listed(columns: Sequence[str]) -> str:
    shown = ", ".join(repr(column[:80]) for column in columns[:50]) or "none"
    return shown + (f" and {len(columns) - 50:,} more" if len(columns) > 50 else "")


def texts_of(records: Iterable[Record], wanted: str | None, name: str) -> Iterator[str]:
    """Each record's text. The first object decides the column for all."""
    column, first = None, ""
    for where, record in records:
        if not isinstance(record, dict):
            if wanted is not None and record:
                raise InputError(f"{where} has no columns. Leave out --column.")
            yield text_of(record, "", where)
        elif record:
            if column is None:
                column, first = choose(list(record), wanted, name), where
            elif len(record) > 1 and not matches([column], wanted):
                # It was taken for being the only column, and is not.
                raise InputError(
                    f"{first} has only {column!r}, and later rows have {_listed(list(record))}. "
                    "Give every row the same columns."
                )
            if not (found := [column] if column in record else matches(record, column)):
                raise InputError(
                    f"{where} has no {column!r}, only {_listed(list(record))}. "
                    "Give every row that column, or choose another with --column."
                )
            yield text_of(record[found[0]], column, where)


def text_of(value: Any, column: str, where: str) -> str:
    """A string as it is, or a conversation's messages with nothing between them."""
    if isinstance(value, str) and _folded(column) == "messages" and value.lstrip()[:1] == "[":
        value = _parsed(value, where)
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = "".join(_content(message, where) for message in value)
    # pandas writes a missing value as NaN.
    if value is None or value != value:
        return ""
    if not isinstance(value, str):
        kind = "a number" if type(value) in (int, float) else _KINDS.get(type(value), "a value")
        raise InputError(
            f"{where} has {kind}{f' under {column!r}' if column else ''}, not text or a list of "
            "messages. Correct it, or choose another column with --column."
        )
    if found := SURROGATE.search(value):
        raise InputError(f"{where} has {found[0]!a}, half of a character. Remove or complete it.")
    return value


def _parsed(cell: str, where: str) -> Any:
    """Messages in one cell are JSON, or Python's notation if pandas wrote them."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise InputError(f"{where} has messages that are not valid JSON. Correct that cell.")


def _content(message: dict[Any, Any], where: str) -> str:
    keys = matches((key for key in message if isinstance(key, str)), "content")
    if not keys and "tool_calls" in message:
        return ""
    content = message[keys[0]] if keys else False
    if isinstance(content, list):
        # Parts such as images have no text.
        parts = [part.get("text") or "" if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else False
    if content is not None and not isinstance(content, str):
        raise InputError(
            f"{where} has a message with no text under 'content'. "
            "Correct it, or choose another column with --column."
        )
    return content or ""
