"""A cell as text, or as a conversation."""

import ast
import json
from typing import Any

from tfexport.data.readers.decoding import is_text
from tfexport.data.readers.rows import Row, is_missing
from tfexport.data.readers.selection import CHAT_COLUMNS, folded, matches
from tfexport.errors import InputError

_KINDS = {dict: "an object", list: "a list", bool: "true or false", bytes: "binary data"}
# ShareGPT's names.
_KEYS = {"role": "from", "content": "value"}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or set(_KEYS.values()) <= item.keys())
        for item in value
    )


def text_in(row: Row) -> str:
    """That of the row's first column."""
    if row.error:
        raise InputError(row.error)
    column, value = next(iter(row.main.items()))
    return text_of(value, column, row.where)


def text_of(value: Any, column: str, where: str) -> str:
    """A string as it is, or a conversation's messages with nothing between them."""
    if (messages := conversation_of(value, column, where)) is not None:
        return "".join(message["content"] for message in messages)
    if is_missing(value):
        return ""
    if not isinstance(value, str):
        kind = "a number" if type(value) in (int, float) else _KINDS.get(type(value), "a value")
        raise InputError(
            f"{where} has {kind}{f' under {column!r}' if column else ''}, not text or a list of "
            "messages. Correct it, or choose another column with --column."
        )
    return whole(value, where)


def whole(text: str, where: str) -> str:
    if not is_text(text):
        raise InputError(
            f"{where} has bytes that are not text in the file's encoding, or half of a "
            "character. Correct it, or name another encoding with --encoding."
        )
    return text


def conversation_of(value: Any, column: str, where: str) -> list[dict[str, Any]] | None:
    """Messages with a `role` and a text as `content`, or None if the cell holds no list of them."""
    if isinstance(value, str) and folded(column) in CHAT_COLUMNS and value.lstrip()[:1] == "[":
        value = parsed(value, column, where)
    if isinstance(value, list) and folded(column) in CHAT_COLUMNS:
        # `datasets` stores objects of unlike shapes as JSON text.
        value = [parsed(x, column, where) if isinstance(x, str) else x for x in value]
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return [_message(message, where) for message in value]
    return None


def parsed(cell: str, column: str, where: str) -> Any:
    """A list in one cell of a table is JSON, or Python's notation if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise InputError(f"{where} is not valid JSON under {column!r}. Correct that cell.")


def _message(given: dict[Any, Any], where: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if isinstance(key, str)}
    for name, other in _KEYS.items():
        if keys := matches(message, name) or matches(message, other):
            message[name] = message.pop(keys[0])
    content = message.get("content", None if "tool_calls" in message else False)
    if isinstance(content, list):
        # Parts such as images have no text.
        parts = [part.get("text") or "" if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else False
    if content is not None and not isinstance(content, str):
        raise InputError(
            f"{where} has a message with no text under 'content'. "
            "Correct it, or choose another column with --column."
        )
    role = folded(str(message.get("role") or ""))
    return message | {"role": _ROLES.get(role, role), "content": whole(content or "", where)}
