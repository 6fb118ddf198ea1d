"""Renders a training example as one model would see it, and finds its replies in that text."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from tfexport.data.jobs.tool_calls import tools_of, with_plain_calls
from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row
from tfexport.errors import InputError
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.manifest import Manifest

# In the place of a reply, these private-use characters show what a template puts around one.
_PLACEHOLDER = "\ue000\ue001"


class Example(NamedTuple):
    """This is a conversation, or with `is_chat` false a prompt and its completion."""

    messages: list[dict[str, Any]]
    # These are the indices of the messages that the student is to learn.
    replies: list[int]
    is_chat: bool
    # These are the JSON Schemas of the tools that the assistant may call.
    tools: list[dict[str, Any]] | None = None


class Reply(NamedTuple):
    """This is where a reply lies in the rendered text, as offsets in bytes."""

    start: int
    end: int
    # The token that ends the turn starts here. It is None if no such token follows.
    closing: int | None


class Rendered(NamedTuple):
    """This is an example as one model's text."""

    text: str
    # There is one for each of `Example.replies`. It is None where a template leaves the turn out.
    replies: list[Reply | None]
    # These ids go before and after those of the text.
    prefix: list[int]
    suffix: list[int]


def example_of(row: Row) -> Example:
    """Returns the example in a row that holds a text, a chat, or a prompt and its completion."""
    if row.error:
        raise InputError(row.error)
    main_cells = list(row.main.items())
    chats = [cells.conversation_of(value, column, row.where) for column, value in main_cells]
    is_chat = any(chats)
    # A text alone is all completion.
    roles = ["assistant"] if len(main_cells) == 1 and not is_chat else ["user", "assistant"]
    messages_by_cell = [
        chat or [{"role": role, "content": cells.text_of_cell(value, column, row.where)}]
        for chat, role, (column, value) in zip(chats, roles, main_cells, strict=False)
    ]
    # Messages that were stored as JSON text hold only the nulls that were meant.
    has_objects = any(cells.is_conversation(value) for _, value in main_cells)
    origin = row._replace(is_columnar=row.is_columnar and has_objects)
    messages = [with_plain_calls(message, origin) for part in messages_by_cell for message in part]
    # Only the last cell has replies, since the assistant's turns in a prompt are not to be learned.
    replies = []
    for index in range(len(messages) - len(messages_by_cell[-1]), len(messages)):
        message = messages[index]
        if message["role"] == "assistant" and (message["content"] or message.get("tool_calls")):
            replies.append(index)
    if not replies:
        raise InputError(f"{row.where} has no completion, and no turn of the assistant.")
    return Example(messages, replies, is_chat, tools_of(row))


class Renderer:
    """This renders examples for one model, with its chat template if it has one."""

    def __init__(self, manifest: Manifest, end_piece: str, arguments: Mapping[str, Any]) -> None:
        """`end_piece` spells the end token, or is empty where no text does.

        `arguments` go to the chat template.
        """
        self._template = ChatTemplate(manifest.chat) if manifest.chat else None
        self._arguments = arguments
        self._end_piece = end_piece
        assert manifest.tokenizer
        prefix = manifest.model.prompt_prefix if manifest.model else manifest.tokenizer.prefix
        self._prefix = prefix or []
        end_id = end_id_of(manifest)
        self._suffix = [] if end_id is None else [end_id]

    def __call__(self, example: Example) -> Rendered:
        if example.is_chat and self._template:
            return self._with_template(self._template, example)
        return self._without_template(example)

    def _without_template(self, example: Example) -> Rendered:
        """Joins the messages. In a chat, the end token or else a line break follows each turn."""
        if example.tools or any(message.get("tool_calls") for message in example.messages):
            raise InputError("Only a chat template can render tools, and one side has none.")
        contents = (message["content"] for message in example.messages)
        if example.is_chat and self._end_piece and any(self._end_piece in x for x in contents):
            raise InputError("A message spells the token that ends a turn. Remove it.")
        text = b""
        replies: list[Reply | None] = []
        last = len(example.messages) - 1
        for index, message in enumerate(example.messages):
            start = len(text)
            text += message["content"].encode()
            if index in example.replies:
                is_closed = bool(self._suffix if index == last else self._end_piece)
                replies.append(Reply(start, len(text), len(text) if is_closed else None))
            if example.is_chat and index < last:
                takes_end_token = message["role"] == "assistant" and self._end_piece
                text += self._end_piece.encode() if takes_end_token else b"\n"
        suffix = self._suffix if example.messages[last]["role"] == "assistant" else []
        return Rendered(text.decode(), replies, self._prefix, suffix)

    def _with_template(self, template: ChatTemplate, example: Example) -> Rendered:
        """Finds each reply as the text that changes when a placeholder stands in for it."""

        def render(messages: list[dict[str, Any]]) -> list[str]:
            arguments = {**self._arguments, "tools": example.tools, "add_generation_prompt": False}
            return template.parts(messages, **arguments)

        parts = render(example.messages)
        if template.is_forged(parts):
            raise InputError("A message spells a special token of the chat template. Remove it.")
        text = "".join(parts)
        # Plain text and the template's special tokens alternate.
        special_tokens = tuple(parts[1::2])
        replies: list[Reply | None] = []
        for index in example.replies:
            # The message loses its tool calls and reasoning, so that those count as the reply too.
            marked = list(example.messages)
            marked[index] = {"role": marked[index]["role"], "content": _PLACEHOLDER}
            before, placeholder, after = "".join(render(marked)).partition(_PLACEHOLDER)
            start = common_prefix_length(before, text)
            end = len(text) - common_prefix_length(after[::-1], text[start:][::-1])
            closing = len(text) - len(text[end:].lstrip())
            is_closed = text.startswith(special_tokens, closing)
            # The offsets have counted characters so far.
            start, end, closing = (len(text[:at].encode()) for at in (start, end, closing))
            reply = Reply(start, end, closing if is_closed else None)
            replies.append(reply if placeholder else None)
        return Rendered(text, replies, [], [])


def common_prefix_length(left: Sequence[Any], right: Sequence[Any]) -> int:
    """Returns the length of the longest prefix that both sequences have."""
    if right[: len(left)] == left:
        return len(left)
    return sum(takewhile(bool, (a == b for a, b in zip(left, right, strict=False))))


def end_id_of(manifest: Manifest) -> int | None:
    """Returns the tokenizer's end token, or where it has none, the model's first."""
    if manifest.tokenizer and manifest.tokenizer.end_id is not None:
        return manifest.tokenizer.end_id
    return next(iter(manifest.model.end_ids), None) if manifest.model else None
