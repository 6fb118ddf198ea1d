"""Turns conversations into ids, with an export's chat template and its own tokenizer."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Generic

from tfexport.client import arguments
from tfexport.client.results import token_ids_of
from tfexport.client.sender import Failure, Sender
from tfexport.errors import InputError, RowError
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.manifest import Manifest


def end_of_turn_stops(manifest: Manifest) -> list[str]:
    """Returns the template's end of a turn as a stop string, unless generation ends there anyway.

    A base model that was tuned on chats often keeps its old end token.
    """
    if not (manifest.chat and manifest.model):
        return []
    marker = ChatTemplate(manifest.chat).end_of_turn()
    if marker is None or manifest.chat.special_tokens.get(marker) in manifest.model.end_ids:
        return []
    return [marker]


class ChatPrompter(Generic[Failure]):
    """This turns conversations into the ids of their prompts."""

    def __init__(self, sender: Sender[Failure], manifest: Manifest) -> None:
        if not manifest.chat:
            raise InputError(
                f"{sender.target} has no chat template, or was exported without generate_ids. Use "
                "generate instead."
            )
        self._sender = sender
        self.template = ChatTemplate(manifest.chat)

    def take_arguments(self, options: dict[str, Any], reserved: Collection[str]) -> dict[str, Any]:
        """Removes the template's arguments from `options`, and returns them.

        A name in `reserved` stays, even if the template mentions it.
        """
        names = [name for name in options if name not in reserved and self.template.takes(name)]
        return {name: options.pop(name) for name in names}

    def prompt(self, conversation: Any, template_arguments: Mapping[str, Any]) -> list[int]:
        """Returns the ids of one conversation's prompt. A `RowError` is always raised."""
        encode = partial(self._sender.strict.each, token_ids_of)
        tokenize = partial(encode, "tokenize")
        tokenize_plain = partial(encode, "tokenize_plain")
        return self.template.prompt(conversation, tokenize, tokenize_plain, **template_arguments)

    def prompts(
        self, conversations: Any, template_arguments: Mapping[str, Any]
    ) -> list[list[int] | Failure]:
        """Returns the ids of each conversation's prompt."""
        results: list[list[int] | Failure] = []
        for row, conversation in enumerate(arguments.listed(conversations, "conversations")):
            try:
                results.append(self.prompt(conversation, template_arguments))
            except RowError as error:
                results.append(self._sender.failed(row, error.message))
        return results
