"""The options that `call` and `apply` give a signature."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from typer import Option

from tfexport.errors import InputError

GENERATING = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "seed",
    "stop",
)

MaxNewTokens = Annotated[int | None, Option(show_default="64")]
Temperature = Annotated[float | None, Option(show_default="0, greedy")]
TopK = Annotated[int | None, Option(show_default="0, off")]
TopP = Annotated[float | None, Option(show_default="1, off")]
RepetitionPenalty = Annotated[float | None, Option(show_default="1, off")]
Seed = Annotated[int | None, Option(show_default="random")]
Stop = Annotated[
    list[str] | None, Option(help="End the completion before this string. It may be repeated.")
]
Chat = Annotated[
    bool, Option("--chat", help="Send each text as a user's message, in the chat template.")
]
System = Annotated[str | None, Option(help="The system message for --chat.")]
TemplateArgument = Annotated[
    list[str] | None,
    Option(metavar="NAME=JSON", help="For the chat template, as enable_thinking=false."),
]
Overlap = Annotated[
    int | None,
    Option(help="The tokens that windows or chunks share.", show_default="128, or 0 in chunks"),
]
Aggregation = Annotated[
    Literal["simple", "first"] | None,
    Option(help="How tokens are grouped into entities.", show_default="simple"),
]
MaxTokens = Annotated[
    int | None, Option(help="The size of a chunk.", show_default="what the window takes")
]
TruncateDim = Annotated[int | None, Option(help="The dimensions that encode keeps.")]
TopN = Annotated[int | None, Option(min=1, help="How many documents rerank keeps.")]
PromptName = Annotated[str | None, Option(help="One of the prompts of encode.")]
K = Annotated[
    int | None, Option("--k", help="How many tokens top_logprobs gives.", show_default="5")
]


def named_values(flag: str, given: Iterable[str] | None) -> dict[str, Any]:
    values = {}
    for text in given or ():
        name, _, value = text.partition("=")
        try:
            values[name] = json.loads(value)
        except ValueError:
            raise InputError(
                f"--{flag} {text} is not NAME=JSON. Write name=false or name=[1,2], or for a "
                "string 'name=\"low\"'."
            ) from None
    return values


def require_chat(chat: bool, system: str | None, template_argument: list[str] | None) -> None:
    if (system is not None or template_argument) and not chat:
        raise InputError(f"--{'template-argument' if system is None else 'system'} needs --chat.")
