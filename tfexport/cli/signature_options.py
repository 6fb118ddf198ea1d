"""Declares the options that `call` and `apply` pass to a signature."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from typer import Argument, Option

from tfexport.errors import InputError

# These parameters of a command go to the signature, or to the method of `Client`, by name.
_PASSED_ON = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "seed",
    "num_beams",
    "truncation",
    "stop",
    "aggregation",
    "overlap",
    "max_tokens",
    "prompt_name",
    "truncate_dim",
    "top_n",
    "k",
    "labels",
    "hypothesis_template",
    "multi_label",
)

SignatureName = Annotated[
    str,
    Argument(
        help="The signature to run: any that tfexport show lists, or entities, rerank, chunks or "
        "zero_shot."
    ),
]
MaxNewTokens = Annotated[
    int | None,
    Option(help="Generate at most this many tokens for each row.", show_default="the export's own"),
]
Temperature = Annotated[
    float | None,
    Option(
        help="The sampling temperature. Higher values give more varied text.",
        show_default="0, greedy",
    ),
]
TopK = Annotated[
    int | None,
    Option(
        help="Sample only from this many of the likeliest tokens.", show_default="the model's own"
    ),
]
TopP = Annotated[
    float | None,
    Option(
        help="Sample only from the likeliest tokens whose probabilities add up to this.",
        show_default="the model's own",
    ),
]
RepetitionPenalty = Annotated[
    float | None,
    Option(
        help="Values above 1 make tokens that have already appeared less likely.",
        show_default="the model's own",
    ),
]
Seed = Annotated[
    int | None,
    Option(help="The random seed, which makes sampling repeatable.", show_default="random"),
]
NumBeams = Annotated[
    int | None, Option(help="Search with this many beams.", show_default="the model's own")
]
Truncation = Annotated[
    bool | None, Option("--truncation", help="Cut a prompt that is too long for the model.")
]
GenerationOption = Annotated[
    list[str] | None,
    Option(
        "--option",
        metavar="NAME=JSON",
        help="Set another option of generation, as in no_repeat_ngram_size=3. It may be repeated.",
    ),
]
Stop = Annotated[
    list[str] | None, Option(help="End the completion before this string. It may be repeated.")
]
Chat = Annotated[
    bool, Option("--chat", help="Send each text as a user's message, in the chat template.")
]
System = Annotated[str | None, Option(help="The system message for --chat.")]
TemplateArgument = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=JSON",
        help="Pass a variable to the chat template, as in enable_thinking=false. It may be "
        "repeated.",
    ),
]
Overlap = Annotated[
    int | None,
    Option(
        help="For answer, entities and chunks, how many tokens neighbouring windows of a "
        "long text share.",
        show_default="128, or 0 for chunks",
    ),
]
Aggregation = Annotated[
    Literal["simple", "first"] | None,
    Option(
        help="How tokens are grouped into entities, like aggregation_strategy in Transformers.",
        show_default="simple",
    ),
]
MaxTokens = Annotated[
    int | None,
    Option(
        help="For chunks, the largest number of tokens in a chunk.",
        show_default="as many as fit the model's window",
    ),
]
TruncateDim = Annotated[
    int | None, Option(help="For encode, keep only this many leading dimensions of each embedding.")
]
TopN = Annotated[
    int | None, Option(min=1, help="For rerank, keep only this many of the best documents.")
]
PromptName = Annotated[
    str | None,
    Option(
        help="For encode, the name of the model's prompt to put before each text. tfexport "
        "show lists the names."
    ),
]
K = Annotated[
    int | None,
    Option(
        "--k",
        help="For top_logprobs, how many of the likeliest tokens to give at each position.",
        show_default="5",
    ),
]
Labels = Annotated[
    str | None, Option(metavar="A,B", help="For zero_shot, the labels to choose among.")
]
HypothesisTemplate = Annotated[
    str | None,
    Option(
        help="For zero_shot, the sentence that each label is put into.",
        show_default="This example is {}.",
    ),
]
MultiLabel = Annotated[
    bool | None, Option("--multi-label", help="For zero_shot, score each label on its own.")
]


def chosen_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the signature's options that the user set. `parameters` is a command's `locals()`."""
    chosen = {name: parameters[name] for name in _PASSED_ON if parameters[name] is not None}
    return named_values("option", parameters["option"]) | chosen


def named_values(flag: str, assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parses the `NAME=JSON` values of the option `flag`."""
    values = {}
    for text in assignments or ():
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
    """Refuses the options of a chat if `--chat` is missing."""
    if chat:
        return
    if system is not None:
        raise InputError("--system needs --chat.")
    if template_argument:
        raise InputError("--template-argument needs --chat.")
