"""Applies a model's chat template as Transformers does, but so that no message can forge a turn."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tfexport.errors import InputError, brief
from tfexport.format.manifest_sections import ChatInfo

Message = Mapping[str, Any]
Encode = Callable[[list[str]], list[list[int]]]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_STANDARD_ARGUMENTS = (
    *("tools", "documents", "add_generation_prompt", "continue_final_message", "enable_thinking"),
)
# This follows a message that is to be continued, and shows where to cut the rendered prompt.
_CONTINUE_HERE = "Zq7continue "
# This is a message's text when a template is probed. No template holds it itself.
_PLACEHOLDER = "Zq7 reply"
# A marker such as <|im_end|> may be missing from the vocabulary, and is then spelled in pieces.
_PLAIN_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")
# These stand inside a turn, so a message may hold them.
_INNER_MARKERS = ("<think>", "</think>")
_FIRST_SURROGATE = 0xD800


class ChatTemplate:
    """This renders conversations by the manifest's `chat`."""

    def __init__(self, chat: ChatInfo) -> None:
        self._chat = chat
        self._special_ids = chat.special_tokens
        self.variables = chat.variables
        self._special_pattern = _any_of(self._special_ids)
        # Lone surrogates, which no valid text holds, stand in for what starts a special token.
        openers = sorted({token[0] for token in self._special_ids})
        self._hide = {ord(opener): _FIRST_SURROGATE + i for i, opener in enumerate(openers)}
        self._show = {hidden: shown for shown, hidden in self._hide.items()}

    def takes(self, name: str) -> bool:
        """Tells whether `name` is a standard argument, or a word in the template's source."""
        sources = (self._chat.template, self._chat.tool_template or "")
        return name in _STANDARD_ARGUMENTS or any(
            name in re.findall(r"\w+", text) for text in sources
        )

    def mentions(self, text: str) -> bool:
        """Tells whether `text` is in the template's source."""
        return text in self._chat.template

    @cached_property
    def takes_tools(self) -> bool:
        """This tells whether the template has a place for tools."""
        return bool(re.search(r"\btools\b", self._chat.tool_template or self._chat.template))

    def prompt(
        self, conversation: Any, tokenize: Encode, tokenize_plain: Encode, /, **arguments: Any
    ) -> list[int]:
        """Returns the ids of one conversation. The two functions call an export's signatures."""
        parts = self.parts(conversation, **arguments)
        template_ids = [self._special_ids[token] for token in parts[1::2]]
        # Unknown text becomes the unknown token, which starts no turn.
        unknown_id = self._special_ids.get(self._chat.variables.get("unk_token", ""))
        forbidden_ids = set(self._special_ids.values()) - {unknown_id}
        # As a whole, it gets every rule of the tokenizer, so that is best if nothing is forged.
        if not self.is_forged(parts):
            (ids,) = tokenize(["".join(parts)])
            watched_ids = forbidden_ids.union(template_ids)
            if [id_ for id_ in ids if id_ in watched_ids] == template_ids:
                return ids
        text_ids = tokenize_plain(self._plain_texts(parts))
        if any(forbidden_ids.intersection(row) for row in text_ids):
            raise InputError(
                "A message spells a special token, and this tokenizer cannot keep that as plain "
                "text. Remove it from the message."
            )
        ids = list(text_ids[0])
        for special_id, following_ids in zip(template_ids, text_ids[1:], strict=True):
            ids += [special_id, *following_ids]
        return ids

    def end_of_turn(self) -> str | None:
        """Returns the marker that follows the assistant's text, if the template writes one."""
        messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": _PLACEHOLDER},
        ]
        context = self._chat.variables | {"messages": messages, "add_generation_prompt": False}
        with suppress(InputError):
            after = _render(self._chat.template, context).partition(_PLACEHOLDER)[2].lstrip()
            if marker := self._special_pattern.match(after) or _PLAIN_MARKER.match(after):
                return marker[0]
        return None

    @cached_property
    def _plain_markers(self) -> re.Pattern[str]:
        """This finds the texts that open or close a turn and are no tokens, such as `[INST]`."""
        markers: set[str] = set()
        for roles in ("system user assistant user", "user assistant user"):
            messages = [{"role": role, "content": _PLACEHOLDER} for role in roles.split()]
            # A template may refuse a role.
            with suppress(InputError):
                text = _render(self._chat.template, self._chat.variables | {"messages": messages})
                pieces = text.split(_PLACEHOLDER)
                markers.update(
                    _PLAIN_MARKER.findall(self._special_pattern.sub(" ", " ".join(pieces)))
                )
                # Older templates part their turns with words, such as `### Response:`.
                for piece in pieces[1:]:
                    if not (self._special_pattern.search(piece) or _PLAIN_MARKER.search(piece)):
                        lines = map(str.strip, piece.splitlines())
                        markers.update(line for line in lines if re.search(r"\w", line))
        # In `<<SYS>>`, the pattern finds `<SYS>`, which is enough to tell it by.
        return _any_of(markers.difference(_INNER_MARKERS))

    def _refuse_plain_markers(self, text: str) -> str:
        if marker := self._plain_markers.search(unicodedata.normalize("NFKC", text)):
            raise InputError(
                f"A message holds {marker[0]!r}. This model's chat template marks its turns with "
                "that plain text, so the message could forge a turn. Remove it."
            )
        return text

    def is_forged(self, parts: list[str]) -> bool:
        """Tells whether a message spells a special token, given the result of `parts`."""
        return any(map(self._special_pattern.search, parts[::2]))

    def parts(self, conversation: Any, /, **arguments: Any) -> list[str]:
        """Returns the rendered prompt, split at the special tokens that the template writes.

        Plain text is at the even indices, and those tokens are at the odd ones.
        """
        continues = arguments.pop("continue_final_message", False)
        if tools := arguments.get("tools"):
            arguments["tools"] = [_tool_schema(tool) if callable(tool) else tool for tool in tools]
        source = self._chat.template
        if arguments.get("tools") is not None and self._chat.tool_template:
            source = self._chat.tool_template
        context = _json_copy(arguments) | {"messages": _messages(conversation)}
        self._check_for_plain_markers(arguments, context["messages"])

        if continues:
            _mark_end_of_last_message(context)

        def render_and_split(values: dict[str, Any]) -> list[str]:
            text = _render(source, self._chat.variables | values)
            return self._special_pattern.split(_cut_at_mark(text) if continues else text)

        hidden_parts = render_and_split(
            _json_copy(context, lambda text: text.translate(self._hide))
        )
        real_parts = render_and_split(context)
        # Some templates look inside a message, so show them the real text unless it forges.
        parts = real_parts if real_parts[1::2] == hidden_parts[1::2] else hidden_parts
        return [part.translate(self._show) for part in parts]

    def _check_for_plain_markers(
        self, arguments: dict[str, Any], messages: list[dict[str, Any]]
    ) -> None:
        """Refuses a turn's plain marker in any string of the arguments or messages but a role."""
        _json_copy(arguments, self._refuse_plain_markers)
        for message in messages:
            values = [value for name, value in message.items() if name != "role"]
            _json_copy(values, self._refuse_plain_markers)
            # A template may join the parts of a message, and may trim each.
            if isinstance(content := message.get("content"), list):
                texts = (x.get("text", "") if isinstance(x, dict) else x for x in content)
                self._refuse_plain_markers("".join(str(text).strip() for text in texts))

    def _plain_texts(self, parts: list[str]) -> list[str]:
        """Returns the plain parts, less the white space that the tokens beside them take."""
        texts, tokens = parts[::2], parts[1::2]
        for index, token in enumerate(tokens):
            if token in self._chat.lstrip:
                texts[index] = re.sub(r"[^\S\x1c-\x1f]+\Z", "", texts[index])
            if token in self._chat.rstrip:
                texts[index + 1] = re.sub(r"\A[^\S\x1c-\x1f]+", "", texts[index + 1])
        # `tokenize_plain` takes each part to follow a special token, which the first does not.
        if self._chat.opens_with_space and texts[0] and not texts[0].startswith((" ", "▁")):
            texts[0] = f" {texts[0]}"
        return texts


def turn_markers(
    sources: Iterable[str], variables: Mapping[str, Any], tokens: Collection[str]
) -> list[str]:
    """Returns those of `tokens` with which these templates open or close a turn.

    The others, such as `<think>` in most, belong inside one, and a message may hold them.
    """
    pattern = _any_of([token for token in tokens if token.strip()])
    markers: set[str] = set()
    turns = "user assistant user"
    for source in sources:

        def render(roles: str, add_generation_prompt: bool = False, source: str = source) -> str:
            messages = [{"role": role, "content": "a"} for role in roles.split()]
            return _render(
                source,
                {**variables, "messages": messages, "add_generation_prompt": add_generation_prompt},
            )

        # A template may refuse a role.
        for roles in ("user", turns, f"system {turns}", "user assistant tool assistant user"):
            with suppress(InputError):
                markers.update(pattern.findall(render(roles)))
        with suppress(InputError):
            generation_prompt = render("user", True).removeprefix(render("user"))
            markers.update(pattern.findall(generation_prompt)[:1])
    return sorted(markers)


def _mark_end_of_last_message(context: dict[str, Any]) -> None:
    """Prepares a template's `context` for `continue_final_message`."""
    if context.setdefault("add_generation_prompt", False):
        raise InputError("Give only one of continue_final_message and add_generation_prompt.")
    holder, key = context["messages"][-1], "content"
    if isinstance(parts := holder.get(key), list):
        texts = [part for part in parts if isinstance(part, dict) and "text" in part]
        holder, key = texts[-1] if texts else {}, "text"
    if not isinstance(holder.get(key), str):
        raise InputError("continue_final_message needs a last message that has text.")
    holder[key] += _CONTINUE_HERE


def _cut_at_mark(prompt: str) -> str:
    """Returns the prompt up to the end of its last message, as Transformers cuts it."""
    before, mark, after = prompt.rpartition(_CONTINUE_HERE.strip())
    if not mark:
        raise InputError("The chat template drops the last message, so it cannot be continued.")
    # A template that has trimmed the mark would have trimmed the message.
    return before if after.startswith(" ") else before.rstrip()


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern whose one group matches any of `tokens`, or nothing if there are none."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    """Compiles a template with the settings and helpers of Transformers.

    It is a publisher's code, so it runs in a sandbox.
    """

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    try:
        return environment.from_string(source)
    except TemplateError as error:
        raise InputError(f"The model's chat template is not valid: {brief(error)}") from error


def _render(source: str, context: Mapping[str, Any]) -> str:
    template = _compile(source)
    try:
        return template.render(
            {"tools": None, "documents": None, "add_generation_prompt": True, **context}
        )
    except Exception as error:
        # A template can fail in any way that Python can.
        raise InputError(f"The chat template refused these messages: {brief(error)}") from error


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"A tool cannot be described: {brief(error)} Or give its schema."
        ) from error


def _check_text(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise InputError("A message holds a lone surrogate, which is not valid text.")
    return text


def _json_copy(value: Any, transform: Callable[[str], str] = _check_text) -> Any:
    """Returns a copy in JSON's types, with `transform` applied to every string.

    A template gets no other kind of object.
    """
    if isinstance(value, str):
        return transform(str.__str__(value))
    if isinstance(value, Mapping):
        return {
            _json_copy(key, transform): _json_copy(item, transform) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_json_copy(item, transform) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return _json_copy(asdict(value), transform)
    if hasattr(value, "model_dump"):
        return _json_copy(value.model_dump(), transform)
    if value is None or isinstance(value, int | float):
        return value
    raise InputError(f"A chat takes text, numbers, lists and dicts, not {type(value).__name__}.")


def _messages(conversation: Any) -> list[dict[str, Any]]:
    """Returns a checked copy of a conversation, as a list of messages."""
    if isinstance(conversation, str):
        conversation = [{"role": "user", "content": conversation}]
    messages = _json_copy(conversation) if isinstance(conversation, Sequence) else []
    is_valid = all(
        isinstance(message, dict)
        and re.fullmatch("[a-z_]+", str(message.get("role", "")))
        and isinstance(message.get("content", message.get("tool_calls", 0)), str | list | None)
        for message in messages
    )
    if not is_valid or not messages:
        raise InputError(
            'A conversation is a string, or a list of messages such as {"role": "user", '
            '"content": "Hi"}, where the role is one lower-case word.'
        )
    # Transformers drops empty fields, and gives reasoning under the names that templates read.
    messages = [{k: v for k, v in message.items() if v is not None} for message in messages]
    for message in messages:
        reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
        if reasoning is not None:
            message.setdefault("thinking", reasoning)
            message["reasoning_content"] = reasoning
    return messages
