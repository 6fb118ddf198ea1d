"""Applies a model's chat template so that only the template can write a special token."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tfexport.errors import InputError, brief

Message = Mapping[str, str]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """`chat` is the manifest's entry. The template is the publisher's code, so it is sandboxed."""

    def __init__(self, chat: Mapping[str, Any]) -> None:
        self._variables, self._ids = chat["variables"], chat["special_tokens"]
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Lone surrogates, which no valid text holds, stand in for what starts a special token.
        openers = sorted({token[0] for token in self._ids})
        self._hide = {ord(opener): 0xD800 + i for i, opener in enumerate(openers)}
        self._show = {hidden: shown for shown, hidden in self._hide.items()}

        # The settings and helpers that Transformers gives a template.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = lambda x, **k: json.dumps(x, **{"ensure_ascii": False} | k)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._template = environment.from_string(chat["template"])
        except TemplateError as error:
            raise InputError(f"The model's chat template is not valid: {brief(error)}") from error

    def parts(self, conversation: str | Sequence[Message]) -> list[str | int]:
        """The prompt as plain text and the ids of the template's own special tokens."""
        messages = _messages(conversation)
        hidden = [m | {"content": m["content"].translate(self._hide)} for m in messages]
        safe, plain = (self._special.split(self._render(m)) for m in (hidden, messages))
        # Some templates look inside a message, so show them the real text unless it forges.
        pieces = plain if plain[1::2] == safe[1::2] else safe
        return [self._ids[p] if i % 2 else p.translate(self._show) for i, p in enumerate(pieces)]

    def _render(self, messages: list[dict[str, str]]) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, **self._variables
            )
        except Exception as error:
            # A template can fail in any way that Python can.
            raise InputError(f"The chat template refused these messages: {brief(error)}") from error


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _messages(conversation: Any) -> list[dict[str, str]]:
    if isinstance(conversation, str):
        conversation = [{"role": "user", "content": conversation}]
    is_valid = isinstance(conversation, Sequence) and all(
        isinstance(message, Mapping)
        and set(message) == {"role", "content"}
        and isinstance(message["content"], str)
        and re.fullmatch("[a-z_]+", str(message["role"]))
        for message in conversation
    )
    if not is_valid or not conversation:
        raise InputError(
            'A conversation is a string, or a list of messages such as {"role": "user", '
            '"content": "Hi"}, where the role is one lower-case word.'
        )
    if any(re.search("[\ud800-\udfff]", message["content"]) for message in conversation):
        raise InputError("A message holds a lone surrogate, which is not valid text.")
    return [dict(message) for message in conversation]
