"""Turns a chat request into its prompt, the schema of its reply, and the parser of that reply."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import ModelVersion
from tfexport.serve.gateway.chat_bodies import AllowedToolsChoice, Function, Message, NamedTool
from tfexport.serve.gateway.chat_messages import CALL_ID_LENGTH
from tfexport.serve.gateway.errors import ApiError, unsupported
from tfexport.serve.gateway.reply_parsing import (
    END_THINK,
    THINK,
    CallFormat,
    ReplyParser,
    call_format_of,
)

# A prompt that opens the reasoning does so within this many tokens of its end.
_THINK_TOKENS = 8


class Chat(NamedTuple):
    """Holds what the choices of one chat request share."""

    prompt: list[int]
    json_schema: dict[str, Any] | None
    parser: ReplyParser


def read_chat(version: ModelVersion, body: bodies.ChatCompletion) -> Chat:
    """Checks what the request asks of the model's template, and renders its prompt."""
    template = version.prompter.template
    tools = _tools_to_call(body)
    call_format, schema = _call_format(version, body, tools)
    if tools and body.json_schema is not None:
        raise unsupported("response_format", 'Leave it out, or set tool_choice to "none".')
    if body.continue_final_message and (tools or body.json_schema is not None):
        raise unsupported("continue_final_message", "Leave out tools and response_format.")
    schema = body.json_schema if schema is None else schema

    arguments: dict[str, Any] = {}
    if body.tools and template.takes_tools:
        arguments["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools]
    for name in ("add_generation_prompt", "continue_final_message"):
        if name in body.model_fields_set:
            arguments[name] = getattr(body, name)
    prompt = chat_prompt(version, body.messages, body.chat_template_kwargs, **arguments)

    may_reason = schema is None and template.mentions(END_THINK)
    is_open = False
    if may_reason:
        ending = b"".join(version.streamer.token_decoder.bytes_of(prompt[-_THINK_TOKENS:]))
        is_open = ending.rstrip().endswith(THINK.encode())
    names = tuple(tool.name for tool in tools)
    max_calls = None if body.parallel_tool_calls else 1
    return Chat(prompt, schema, ReplyParser(may_reason, is_open, call_format, names, max_calls))


def _tools_to_call(body: bodies.ChatCompletion) -> list[Function]:
    """Returns the functions that `tool_choice` lets the model call."""
    choice = body.tool_choice
    functions = {tool.function.name: tool.function for tool in body.tools}
    if choice == "none" or (choice == "auto" and not functions):
        return []
    if isinstance(choice, str):
        names = list(functions)
    elif isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        names = [choice.function.name]
    if not names or not functions.keys() >= set(names):
        raise ApiError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return [functions[name] for name in dict.fromkeys(names)]


def _call_format(
    version: ModelVersion, body: bodies.ChatCompletion, tools: Sequence[Function]
) -> tuple[CallFormat | None, dict[str, Any] | None]:
    """Returns how the reply writes its calls, and the schema that holds it to a forced one."""
    choice = body.tool_choice
    if not tools:
        return None, None
    if isinstance(choice, NamedTool):
        return "arguments", tools[0].arguments_schema
    mode = choice if isinstance(choice, str) else choice.allowed_tools.mode
    if mode == "required":
        return "list", _schema_of_calls(tools, body.parallel_tool_calls)
    if len(tools) < len(body.tools):
        raise unsupported("tool_choice", 'Set its mode to "required", or send fewer tools.')
    template = version.prompter.template
    if not (call_format := template.takes_tools and call_format_of(template)):
        cause = "has calls of an unknown format" if template.takes_tools else "has no tools"
        raise ApiError(
            f"The chat template of {version.name} {cause}, so the model cannot choose one. Set "
            'tool_choice to a function, to "required" or to "none".',
            "tool_choice",
            "unsupported_parameter",
        )
    return call_format, None


def _schema_of_calls(tools: Sequence[Function], may_be_several: bool) -> dict[str, Any]:
    """Returns the schema of a list of at least one call."""
    definitions, calls = {}, []
    for index, tool in enumerate(tools):
        home = f"#/$defs/{index}"
        definitions[str(index)] = _moved(tool.arguments_schema, home)
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": home}}
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties} | closed)
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if may_be_several else schema | {"maxItems": 1}


def _moved(schema: Any, home: str) -> Any:
    """Returns a schema whose references to itself still hold once it lies at `home` in another."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = home + target[1:]
    return moved


def chat_prompt(
    version: ModelVersion,
    messages: list[Message],
    template_kwargs: dict[str, Any],
    **arguments: Any,
) -> list[int]:
    """Returns the ids of a conversation, as the model's chat template renders it."""
    template = version.prompter.template
    # The template writes its own special tokens through variables such as `eos_token`.
    reserved = {"messages", "tools", "continue_final_message", *template.variables}
    for name in template_kwargs:
        if name in reserved or name.endswith("_token") or not template.takes(name):
            raise unsupported("chat_template_kwargs", f"Leave out {name[:100]}.")
    plain = [message.for_template() for message in messages]
    if not template.takes_tools:
        plain = list(map(_as_text, plain))
    elif call_format_of(template) == "mistral":
        plain = list(map(_with_short_ids, plain))
    return version.prompter.prompt(plain, template_kwargs | arguments)


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a call or its result for a template that has no tools, and so would drop them."""
    if message["role"] == "tool":
        return {"role": "user", "content": message["content"]}
    calls = [json.dumps(x["function"], ensure_ascii=False) for x in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Gives the ids of calls the form that Mistral's templates insist on."""

    def short(id_: str) -> str:
        if len(id_) == CALL_ID_LENGTH and id_.isalnum():
            return id_
        return hashlib.sha256(id_.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]

    for call in message.get("tool_calls", ()):
        call["id"] = short(call["id"])
    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    return message
