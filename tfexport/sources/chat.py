"""Holds a source's chat template, and reads the one that the user gives it."""

from dataclasses import dataclass
from pathlib import Path

from tfexport.errors import InputError
from tfexport.files import read_text
from tfexport.format.chat_template import ChatTemplate
from tfexport.format.manifest_sections import ChatInfo
from tfexport.sources.tokenizer import LoadedTokenizer

# A message that no template would write by itself.
_MARKER = "Zq7"


@dataclass(frozen=True)
class LoadedChat:
    """This is a source's chat templates, with the tokenizer that they are written for."""

    # The Jinja texts by name, as Transformers has them: `default`, and perhaps `tool_use`.
    templates: dict[str, str]
    # This gives the special tokens that the templates write.
    tokenizer: LoadedTokenizer


def read_chat_template(file: Path) -> str:
    """Returns the Jinja text in `file`, once it has shown that it writes a message."""
    template = read_text(file).replace("\r\n", "\n")
    tokens = {f"{name}_token": "" for name in ("bos", "eos", "pad", "unk")}
    chat = ChatTemplate(ChatInfo(template, tokens, special_tokens={}))
    try:
        is_template = file.suffix != ".json" and _MARKER in "".join(chat.parts(_MARKER))
    except InputError as error:
        raise InputError(f"{file} cannot be used. {error}") from error
    if not is_template:
        raise InputError(
            f"{file} does not write a user's message. Give --chat-template a Jinja file, such as a "
            "model's chat_template.jinja."
        )
    return template
