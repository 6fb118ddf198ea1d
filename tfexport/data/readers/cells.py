"""Reads a cell as text, or as a conversation."""

import ast
import json
from contextlib import suppress
from typing import Any

from tfexport.data.readers.rows import Row, is_missing
from tfexport.data.readers.selection import CHAT_COLUMNS, matching_columns, normalized_name
from tfexport.data.readers.text_decoding import is_text
from tfexport.errors import InputError

# Error messages call a value that is not text by these words.
_KINDS = {
    int: "a number",
    float: "a number",
    dict: "an object",
    list: "a list",
    bool: "true or false",
    bytes: "binary data",
}
# ShareGPT has these names for a message's keys, and these for the roles.
_SHAREGPT_KEYS = {"role": "from", "content": "value"}
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
}


def is_conversation(value: Any) -> bool:
    """Tells whether `value` is a list that holds at least one chat message."""
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or set(_SHAREGPT_KEYS.values()) <= item.keys())
        for item in value
    )


def text_of_row(row: Row) -> str:
    """Returns the text in the row's first text column, or raises the row's error."""
    if row.error:
        raise InputError(row.error)
    column, value = next(iter(row.main.items()))
    return text_of_cell(value, column, row.where)


def text_of_cell(value: Any, column: str, where: str) -> str:
    """Returns a string as it is, or a conversation's messages with nothing between them."""
    messages = conversation_of(value, column, where)
    if messages is not None:
        return "".join(message["content"] for message in messages)
    if is_missing(value):
        return ""
    if not isinstance(value, str):
        kind = _KINDS.get(type(value), "a value")
        under_column = f" under {column!r}" if column else ""
        if isinstance(value, list) and isinstance(value[0], dict):
            raise InputError(
                f"{where} has a list of objects{under_column}, which are no messages. If they are "
                "the rows, save that list alone as a .json file."
            )
        raise InputError(
            f"{where} has {kind}{under_column}, not text or a list of messages. Correct it, or "
            "choose another column with --column."
        )
    return checked_text(value, where)


def checked_text(text: str, where: str) -> str:
    """Returns `text`, or raises if it holds undecodable bytes or half of a character."""
    if not is_text(text):
        raise InputError(
            f"{where} has bytes that are not text in the file's encoding, or half of a "
            "character. Correct it, or name another encoding with --encoding."
        )
    return text


def conversation_of(value: Any, column: str, where: str) -> list[dict[str, Any]] | None:
    """Returns messages with a `role` and a text as `content`, or None if the cell has no such list.

    Text counts as JSON only in a column whose name is among `CHAT_COLUMNS`.
    """
    is_chat_column = isinstance(value, str | list) and normalized_name(column) in CHAT_COLUMNS
    if is_chat_column:
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_cell(value, column, where)
        if isinstance(value, list):
            # `datasets` stores objects of unlike shapes as JSON text.
            value = [parse_cell(x, column, where) if isinstance(x, str) else x for x in value]
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        return None
    if is_chat_column or not value or is_conversation(value):
        return [_standard_message(message, where) for message in value]
    return None


def parse_cell(cell: str, column: str, where: str) -> Any:
    """Parses a value in one cell of a table: JSON, or Python's notation if pandas wrote it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(cell.strip())
        # NumPy writes strings with no commas between them, which Python would join into one.
        is_one_string = isinstance(value, list) and len(value) == 1 and isinstance(value[0], str)
        if not is_one_string or repr(value) == cell.strip():
            return value
    raise InputError(f"{where} is not valid JSON under {column!r}. Correct that cell.")


def _standard_message(raw: dict[Any, Any], where: str) -> dict[str, Any]:
    """Returns a message with the keys and roles that chat templates expect."""
    message = {key: value for key, value in raw.items() if isinstance(key, str)}
    for name, sharegpt_name in _SHAREGPT_KEYS.items():
        keys = matching_columns(message, name) or matching_columns(message, sharegpt_name)
        if keys:
            message[name] = message.pop(keys[0])
    content = _content_of(message)
    if content is None:
        raise InputError(
            f"{where} has a message with no text under 'content'. "
            "Correct it, or choose another column with --column."
        )
    role = normalized_name(str(message.get("role") or ""))
    role = _SHAREGPT_ROLES.get(role, role)
    return message | {"role": role, "content": checked_text(content, where)}


def _content_of(message: dict[str, Any]) -> str | None:
    """Returns a message's text, which may be empty, or None if its content is not valid."""
    if "content" not in message:
        return "" if "tool_calls" in message else None
    content = message["content"]
    if content is None:
        return ""
    if isinstance(content, list):
        # Parts such as images have no text.
        texts = [(part.get("text") or "") if isinstance(part, dict) else part for part in content]
        return "".join(texts) if all(isinstance(text, str) for text in texts) else None
    return content if isinstance(content, str) else None
