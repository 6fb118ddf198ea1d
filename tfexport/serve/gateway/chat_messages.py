"""Puts one choice's reply into the shape of an OpenAI message, or into the deltas of a stream."""

import secrets
import string
from typing import Any

from tfexport.serve.gateway.reply_parsing import Reply, ReplyParser

# Mistral's templates take only an id of this many letters and digits.
CALL_ID_LENGTH = 9


class MessageWriter:
    """Takes a reply's text piece by piece, and tells what is new in the message."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._text = ""
        self._sent: Reply | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._sent and self._sent.calls)

    def message(self, text: str) -> dict[str, Any]:
        """Returns the message of a whole reply."""
        message = self.delta(text, is_final=True)
        message.update(content=message.get("content"), refusal=None)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return message

    def delta(self, text: str, is_final: bool) -> dict[str, Any]:
        """Adds `text` to the reply, and returns the fields that have grown."""
        self._text += text
        reply = self._parser.parse(self._text, is_final)
        sent = self._sent or Reply()
        delta: dict[str, Any] = {} if self._sent else {"role": "assistant"}
        self._sent = reply
        if reasoning := reply.reasoning[len(sent.reasoning) :]:
            # DeepSeek's API has the first name, and vLLM the second.
            delta |= {"reasoning_content": reasoning, "reasoning": reasoning}
        calls = []
        for index, (name, arguments) in enumerate(reply.calls):
            if index >= len(sent.calls):
                function = {"name": name, "arguments": arguments}
                calls.append(
                    {"index": index, "id": _new_id(), "type": "function", "function": function}
                )
            elif more := arguments[len(sent.calls[index].arguments) :]:
                calls.append({"index": index, "function": {"arguments": more}})
        if calls:
            delta["tool_calls"] = calls
        content = reply.content[len(sent.content) :]
        return delta if reply.calls and not content else delta | {"content": content}


def _new_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))
