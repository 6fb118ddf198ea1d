"""Declares the messages and the tools of a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from tfexport.serve.gateway.body_types import MAX_ROWS, ListOf, StrictModel, Text
from tfexport.serve.gateway.errors import ApiError

_MAX_MESSAGES = 4096
_MAX_TOOLS = 128


class TextPart(StrictModel):
    """This is one item of a message's `content`."""

    ignored_fields = ("cache_control",)
    type: Literal["text"]
    text: str


class Function(StrictModel):
    """This describes a tool, or in `tool_choice` just names one."""

    ignored_fields = ("strict",)
    name: Text
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """This is the schema of a call's arguments, which are always an object."""
        return {"type": "object"} | (self.parameters or {"additionalProperties": False})


class NamedTool(StrictModel):
    """This is one of `tools`, or a `tool_choice` that forces a call of it."""

    type: Literal["function"]
    function: Function


Tools = Annotated[list[NamedTool], Field(max_length=_MAX_TOOLS, fail_fast=True)]


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedToolsChoice(StrictModel):
    """This is a `tool_choice` that lets the model call only some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CalledFunction(StrictModel):
    # The `openai` package adds this field to the calls that it has parsed.
    ignored_fields = ("parsed_arguments",)
    name: Text
    arguments: str


class ToolCall(StrictModel):
    """This is a call in an earlier message of the assistant."""

    ignored_fields = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        """Returns the call with its arguments as an object, which is what templates take."""
        try:
            arguments = from_json(self.function.arguments or "{}")
        except ValueError:
            raise ApiError("The arguments of a tool call are not JSON.", "messages") from None
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(StrictModel):
    """This is one message of a conversation."""

    # Clients add these, or send an earlier reply back as they got it.
    ignored_fields = ("type", "id", "status", "parsed", "cache_control")
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {"annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(max_length=MAX_ROWS, fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=_MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Returns the message as a chat template takes it."""
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ApiError("A message needs content, or tool_calls.", "messages")
        parts = self.content
        content = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        role = "system" if self.role == "developer" else self.role
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message | {"role": role, "content": content}


Messages = Annotated[ListOf[Message], Field(max_length=_MAX_MESSAGES)]
