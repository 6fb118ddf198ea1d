"""Conversations as ids, by an export's chat template and its own tokenizer."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from tfexport.client import arguments
from tfexport.client.results import token_ids_of
from tfexport.client.sender import Sender
from tfexport.errors import InputError, RowError
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.manifest import Manifest


def turn_stops(manifest: Manifest) -> list[str]:
    """Returns the template's end of a turn as a stop string, unless generation ends there anyway.

    A base model that was tuned on chats often keeps its old end token.
    """
    if not (manifest.chat and manifest.model):
        return []
    marker = ChatTemplate(manifest.chat).end_of_turn()
    if marker is None or manifest.chat.special_tokens.get(marker) in manifest.model.end_ids:
        return []
    return [marker]


class ChatPrompter:
    """This turns conversations into the ids of their prompts."""

    def __init__(self, sender: Sender, manifest: Manifest) -> None:
        if not manifest.chat:
            raise InputError(
                f"{sender.target} has no chat template, or was exported without generate_ids. Use "
                "generate instead."
            )
        self._sender, self.template = sender, ChatTemplate(manifest.chat)

    def take_arguments(self, options: dict[str, Any], others: Collection[str]) -> dict[str, Any]:
        """Moves the template's own arguments out of `options`. No name in `others` is one."""
        names = [name for name in options if name not in others and self.template.takes(name)]
        return {name: options.pop(name) for name in names}

    def prompt(self, conversation: Any, given: Mapping[str, Any]) -> list[int]:
        encode = partial(self._sender.strict.each, token_ids_of)
        whole, plain = partial(encode, "tokenize"), partial(encode, "tokenize_plain")
        return self.template.prompt(conversation, whole, plain, **given)

    def prompts(self, conversations: Any, given: Mapping[str, Any]) -> list[Any]:
        found: list[Any] = []
        for conversation in arguments.listed(conversations, "conversations"):
            try:
                found.append(self.prompt(conversation, given))
            except RowError as error:
                found.append(self._sender.failed(len(found), error.message))
        return found
