"""The choices of an export, and their checks. Imports nothing heavy, so `--help` can use it."""

from dataclasses import dataclass
from typing import Literal, get_args

from tfexport.errors import InputError

Match = Literal["preset", "tf-data", "original"]
Cache = Literal["strip", "track"]
SpecialTokens = Literal["parse", "text"]
Hub = Literal["auto", "hf", "kaggle"]

DEFAULT_MAX_NEW_TOKENS = 64
DEFAULT_MAX_TEXT_BYTES = 2 * 2**20
INT32_MAX = 2**31 - 1


def check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        allowed = ", ".join(map(repr, get_args(choices)))
        raise InputError(f"{name} is {value!r}. Choose one of {allowed}.")


def check_count(name: str, value: object, least: int = 1, most: int = INT32_MAX) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")


@dataclass(frozen=True)
class TokenizerOptions:
    match: Match | None = None
    cache: Cache = "strip"
    special_tokens: SpecialTokens = "parse"

    def __post_init__(self) -> None:
        check_choice("cache", self.cache, Cache)
        check_choice("special_tokens", self.special_tokens, SpecialTokens)
        if self.match is not None:
            check_choice("match", self.match, Match)
        if self.cache == "track" and (self.match or self.special_tokens == "text"):
            raise InputError(
                "cache 'track' keeps KerasHub's own graph as it is, so it takes no match and no "
                "special tokens as 'text'. Leave those out, or use cache 'strip'."
            )


@dataclass(frozen=True)
class ExportOptions(TokenizerOptions):
    teacher_match: Match | None = None
    tokenizer_only: bool = False
    sequence_length: int | None = None
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    max_text_bytes: int = DEFAULT_MAX_TEXT_BYTES
    hub: Hub = "auto"
    model_version: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("hub", self.hub, Hub)
        check_count("max_new_tokens", self.max_new_tokens)
        check_count("max_text_bytes", self.max_text_bytes, least=64, most=2**25)
        if self.teacher_match is not None:
            check_choice("teacher_match", self.teacher_match, Match)
        if self.sequence_length is not None:
            check_count("sequence_length", self.sequence_length, least=2, most=2**22)
        if self.model_version is not None:
            check_count("model_version", self.model_version, least=0, most=2**63 - 1)

    @property
    def with_model(self) -> bool:
        return not self.tokenizer_only and self.cache == "strip"
