"""A training example as one model would see it, and where in that text its replies lie."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from tfexport.data.jobs.tool_calls import tools_of, with_plain_calls
from tfexport.data.readers import cells
from tfexport.data.readers.rows import Row
from tfexport.errors import InputError
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.manifest import Manifest

# In the place of a reply, it shows what a template puts around one.
_PLACEHOLDER = "\ue000\ue001"


class Example(NamedTuple):
    """A conversation, or with `is_chat` false a prompt and its completion."""

    messages: list[dict[str, Any]]
    # The messages that the student is to learn.
    replies: list[int]
    is_chat: bool
    tools: Any = None


class Reply(NamedTuple):
    """In bytes of the rendered text."""

    start: int
    end: int
    # Where the token that ends the turn stands, if one follows.
    closing: int | None


class Rendered(NamedTuple):
    text: str
    # None where a template leaves the turn out.
    replies: list[Reply | None]
    # What goes before and after the text's own ids.
    prefix: list[int]
    suffix: list[int]


def example_of(row: Row) -> Example:
    if row.error:
        raise InputError(row.error)
    given = list(row.main.items())
    chats = [cells.conversation_of(value, column, row.where) for column, value in given]
    if is_chat := any(chats):
        roles = ("user", "assistant")
        parts = [
            chat or [{"role": role, "content": cells.text_of(value, column, row.where)}]
            for chat, role, (column, value) in zip(chats, roles, given, strict=False)
        ]
    else:
        texts = [cells.text_of(value, column, row.where) for column, value in given]
        roles = ("user", "assistant")[-len(texts) :]  # type: ignore[assignment]
        parts = [[{"role": r, "content": t}] for r, t in zip(roles, texts, strict=True)]
    messages = [with_plain_calls(message, row) for part in parts for message in part]
    last = range(len(messages) - len(parts[-1]), len(messages))
    turns = (i for i in last if messages[i]["role"] == "assistant")
    replies = [i for i in turns if messages[i]["content"] or messages[i].get("tool_calls")]
    if not replies:
        raise InputError(f"{row.where} has no completion, and no turn of the assistant.")
    return Example(messages, replies, is_chat, tools_of(row))


class Renderer:
    def __init__(self, manifest: Manifest, end_piece: str, arguments: Mapping[str, Any]) -> None:
        """`end_piece` spells the end token, or is empty where no text does."""
        self._template = ChatTemplate(manifest.chat) if manifest.chat else None
        self._arguments, self._end_piece = arguments, end_piece
        assert manifest.tokenizer
        prefix = manifest.model.prompt_prefix if manifest.model else manifest.tokenizer.prefix
        self._prefix = prefix or []
        self._suffix = [] if (end_id := end_id_of(manifest)) is None else [end_id]

    def __call__(self, example: Example) -> Rendered:
        if example.is_chat and self._template:
            return self._by_template(self._template, example)
        if example.tools or any(message.get("tool_calls") for message in example.messages):
            raise InputError("Only a chat template can render tools, and one side has none.")
        contents = (message["content"] for message in example.messages if example.is_chat)
        if self._end_piece and any(self._end_piece in content for content in contents):
            raise InputError("A message spells the token that ends a turn. Remove it.")
        text, replies, last = b"", list[Reply | None](), len(example.messages) - 1
        for index, message in enumerate(example.messages):
            start, text = len(text), text + message["content"].encode()
            is_assistant = message["role"] == "assistant"
            if index in example.replies:
                closes = bool(self._suffix if index == last else self._end_piece)
                replies.append(Reply(start, len(text), len(text) if closes else None))
            if example.is_chat and index < last:
                text += ((is_assistant and self._end_piece) or "\n").encode()
        return Rendered(text.decode(), replies, self._prefix, self._suffix if is_assistant else [])

    def _by_template(self, template: ChatTemplate, example: Example) -> Rendered:
        def render(messages: list[dict[str, Any]]) -> list[str]:
            given = {**self._arguments, "tools": example.tools, "add_generation_prompt": False}
            return template.parts(messages, **given)

        parts = render(example.messages)
        if template.is_forged(parts):
            raise InputError("A message spells a special token of the chat template. Remove it.")
        text, replies = "".join(parts), list[Reply | None]()
        for index in example.replies:
            # Without its tool calls and reasoning, so that those count as the reply too.
            marked = [
                {"role": x["role"], "content": _PLACEHOLDER} if i == index else x
                for i, x in enumerate(example.messages)
            ]
            before, found, after = "".join(render(marked)).partition(_PLACEHOLDER)
            start = common_length(before, text)
            end = len(text) - common_length(after[::-1], text[start:][::-1])
            closing = len(text) - len(text[end:].lstrip())
            closes = text.startswith(tuple(parts[1::2]), closing)
            start, end, closing = (len(text[:at].encode()) for at in (start, end, closing))
            replies.append(Reply(start, end, closing if closes else None) if found else None)
        return Rendered(text, replies, [], [])


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """That of the longest start that both have."""
    if other[: len(one)] == one:
        return len(one)
    return sum(takewhile(bool, (a == b for a, b in zip(one, other, strict=False))))


def end_id_of(manifest: Manifest) -> int | None:
    """Returns the tokenizer's end token, or where it has none, the model's first."""
    if manifest.tokenizer and manifest.tokenizer.end_id is not None:
        return manifest.tokenizer.end_id
    return next(iter(manifest.model.end_ids), None) if manifest.model else None
