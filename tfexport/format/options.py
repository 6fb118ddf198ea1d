"""These are the values that options can take, and the checks of such a value."""

from typing import Literal, get_args

from tfexport.errors import InputError

Match = Literal["preset", "tf-data", "original"]
Cache = Literal["strip", "track"]
SpecialTokensMode = Literal["parse", "text"]
Graph = Literal["auto", "tuned", "traced"]
DType = Literal["float32", "bfloat16"]
Hub = Literal["auto", "hf", "kaggle"]
NoAnswer = Literal["auto", "allow", "never"]

INT32_MAX = 2**31 - 1


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuses a `value` that is not one of those of the `Literal` type `choices`."""
    if value not in get_args(choices):
        allowed = ", ".join(map(repr, get_args(choices)))
        raise InputError(f"{name} is {value!r}. Choose one of {allowed}.")


def check_count(name: str, value: object, least: int = 1, most: int = INT32_MAX) -> None:
    """Refuses a `value` that is not an int from `least` to `most`, both included."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")


def check_tokenizer_options(
    match: Match | None, cache: Cache, special_tokens: SpecialTokensMode
) -> None:
    check_choice("cache", cache, Cache)
    check_choice("special_tokens", special_tokens, SpecialTokensMode)
    if match is not None:
        check_choice("match", match, Match)
    if cache == "track" and (match or special_tokens == "text"):
        raise InputError(
            "cache 'track' keeps KerasHub's own graph as it is, so it takes no match and no "
            "special tokens as 'text'. Leave those out, or use cache 'strip'."
        )
