"""Splits an assistant's reply into its reasoning, its content and its tool calls.

A stream parses all of its text so far again with each piece. So a parser holds back whatever a
later piece could change, and each of its results only ever grows.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from tfexport.errors import InputError
from tfexport.format.chat_template import ChatTemplate

# The first three are a family's own way to write calls. In the others, a schema holds the reply to
# a list of calls, or to the arguments of one.
CallFormat = Literal["hermes", "llama3", "mistral", "list", "arguments"]

THINK, END_THINK = "<think>", "</think>"
_HERMES, _END_HERMES = "<tool_call>", "</tool_call>"
_MISTRAL, _PYTHON_TAG = "[TOOL_CALLS]", "<|python_tag|>"
# A vocabulary may have these as special tokens, which a completion's text leaves out.
MARKERS = (THINK, END_THINK, _HERMES, _END_HERMES, _MISTRAL, "[ARGS]", "[CALL_ID]")
# This finds what comes before each call's JSON. Newer Mistral models put the name there.
_OPENINGS = {
    "hermes": re.compile(r"\s*<tool_call>\s*"),
    "llama3": re.compile(r"[\s;]*(?:<\|python_tag\|>\s*)?"),
    "mistral": re.compile(
        r"\s*\[TOOL_CALLS\]\s*(?:(?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?|\[)\s*|\s*,\s*"
    ),
    "list": re.compile(r"[\[,]\s*"),
}
_CLOSING = re.compile(r"\s*(?:</tool_call>|\])?")


class Call(NamedTuple):
    name: str
    # This is JSON text, as in OpenAI's API.
    arguments: str


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()


@lru_cache(maxsize=16)
def call_format_of(template: ChatTemplate) -> CallFormat | None:
    """Returns the format that reads back a call which this template has written, if one does."""
    function = {"name": "look_up", "arguments": {"city": "Oslo"}}
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A"}}}
    tool = {"name": "look_up", "description": "A tool.", "parameters": parameters}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    tools = [{"type": "function", "function": tool}]
    try:
        text = "".join(template.parts(messages, tools=tools, add_generation_prompt=False))
    except InputError:
        return None
    written: dict[CallFormat, str] = {
        "hermes": _HERMES + text.rpartition(_HERMES)[2],
        "mistral": _MISTRAL + text.rpartition(_MISTRAL)[2],
        "llama3": text.rpartition("<|end_header_id|>")[2],
    }
    for call_format, reply in written.items():
        calls, _ = _read_calls(_OPENINGS[call_format], reply, None)
        if calls == (Call("look_up", json.dumps(function["arguments"])),):
            return call_format
    return None


@dataclass(frozen=True)
class ReplyParser:
    """Parses the replies to one request. By default, all of a reply is its content."""

    may_reason: bool = False
    # Whether the prompt has already opened the reasoning.
    starts_in_reasoning: bool = False
    call_format: CallFormat | None = None
    tool_names: tuple[str, ...] = ()
    max_calls: int | None = None

    def parse(self, text: str, is_final: bool) -> Reply:
        """Returns the parts of `text` that are certain. With `is_final`, that is all of it."""

        def settled(text: str, marker: str) -> str:
            return text if is_final else _without_start_of(marker, text).rstrip()

        reasoning = ""
        if self.may_reason:
            opening = text.lstrip()
            if not is_final and THINK.startswith(opening):
                return Reply()
            if self.starts_in_reasoning or opening.startswith(THINK):
                reasoning, end, text = opening.removeprefix(THINK).partition(END_THINK)
                if not end:
                    return Reply(settled(reasoning, END_THINK).strip())
                reasoning, text = reasoning.strip(), text.lstrip()
        content, calls = self._content_and_calls(text, is_final, settled)
        return Reply(reasoning, content, calls[: self.max_calls])

    def _content_and_calls(
        self, text: str, is_final: bool, settled: Callable[[str, str], str]
    ) -> tuple[str, tuple[Call, ...]]:
        call_format = self.call_format
        if call_format is None:
            return text, ()
        if call_format == "arguments":
            return "", (Call(self.tool_names[0], text),)
        before = ""
        known: Collection[str] | None = None
        if call_format == "llama3":
            # No marker tells a call from an answer in JSON, but the name of a tool does.
            known = self.tool_names
            start = text.lstrip()
            may_call = start.startswith(("{", _PYTHON_TAG)) or _PYTHON_TAG.startswith(start)
            if not may_call:
                return text, ()
        elif call_format != "list":
            marker = _HERMES if call_format == "hermes" else _MISTRAL
            before, found, _ = text.partition(marker)
            if not found:
                return settled(text, marker), ()
        calls, rest = _read_calls(_OPENINGS[call_format], text[len(before) :], known)
        # What is no valid call is not lost, but stays text.
        if is_final and not calls:
            return text, ()
        return before.rstrip() + (rest if is_final and rest.strip() else ""), calls


def _without_start_of(marker: str, text: str) -> str:
    """Returns `text` without an end that may yet become `marker`."""
    sizes = (size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size]))
    return text[: len(text) - next(sizes, 0)]


def _read_calls(
    opening: re.Pattern[str], text: str, known: Collection[str] | None
) -> tuple[tuple[Call, ...], str]:
    """Returns the whole calls that `text` starts with, and the rest of it."""
    calls = []
    position = 0
    while found := opening.match(text, position):
        try:
            value: Any
            value, end = json.JSONDecoder().raw_decode(text, found.end())
        except (ValueError, RecursionError):
            break
        if name := found.groupdict().get("name"):
            value = {"name": name, "arguments": value}
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            break
        arguments = value.get("arguments", value.get("parameters", None if known else {}))
        if not isinstance(arguments, dict) or (known and name not in known):
            break
        calls.append(Call(name, json.dumps(arguments, ensure_ascii=False)))
        closing = _CLOSING.match(text, end)
        assert closing
        position = closing.end()
    return tuple(calls), text[position:]
