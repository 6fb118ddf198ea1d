"""The choices of an export, and their checks. Imports nothing heavy, so `--help` can use it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from tfexport.errors import InputError
from tfexport.format.limits import BATCH_ROWS, DEFAULT_MAX_TEXT_BYTES, Limits

Match = Literal["preset", "tf-data", "original"]
Cache = Literal["strip", "track"]
SpecialTokensMode = Literal["parse", "text"]
Graph = Literal["auto", "tuned", "traced"]
DType = Literal["float32", "bfloat16"]
Hub = Literal["auto", "hf", "kaggle"]
NoAnswer = Literal["auto", "allow", "never"]

DEFAULT_MAX_NEW_TOKENS = 64
INT32_MAX = 2**31 - 1


def check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        allowed = ", ".join(map(repr, get_args(choices)))
        raise InputError(f"{name} is {value!r}. Choose one of {allowed}.")


def check_count(name: str, value: object, least: int = 1, most: int = INT32_MAX) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")


def _is_list_of_names(value: object) -> bool:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return False
    return all(isinstance(name, str) and name for name in value)


@dataclass(frozen=True)
class TokenizerOptions:
    match: Match | None = None
    cache: Cache = "strip"
    special_tokens: SpecialTokensMode = "parse"

    def __post_init__(self) -> None:
        check_choice("cache", self.cache, Cache)
        check_choice("special_tokens", self.special_tokens, SpecialTokensMode)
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
    max_rows: int | None = None
    max_request_bytes: int | None = None
    max_output_elements: int | None = None
    new_token_limit: int | None = None
    revision: str | None = None
    graph: Graph = "auto"
    max_model_tokens: int | None = None
    max_reply_values: int | None = None
    require_compatible: bool = False
    labels: Sequence[str] | None = None
    no_answer: NoAnswer = "auto"
    dtype: DType = "float32"
    speculation: bool = True
    signatures: Sequence[str] | None = None
    backbone_only: bool = False
    ignore_remote_code: bool = False
    allow_breaking: bool = False
    context_window: int | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From a function's `locals()`, in which each option is a parameter of its own name."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("dtype", self.dtype, DType)
        check_choice("hub", self.hub, Hub)
        check_choice("graph", self.graph, Graph)
        check_choice("no_answer", self.no_answer, NoAnswer)
        if self.signatures is not None and not (
            _is_list_of_names(self.signatures) and self.signatures
        ):
            raise InputError(f"signatures is {self.signatures!r}. Give a list of names.")
        if self.allow_breaking and self.require_compatible:
            raise InputError("--allow-breaking contradicts --require-compatible. Leave one out.")
        if (names := self.labels) is not None:
            if not _is_list_of_names(names):
                raise InputError(f"labels is {names!r}. Give a list with a name for each class.")
            if len(set(names)) < len(names):
                raise InputError(f"labels is {names!r}. Give each class a name of its own.")
        check_count("max_new_tokens", self.max_new_tokens)
        check_count("max_text_bytes", self.max_text_bytes, least=64, most=2**25)
        if self.revision is not None and not (isinstance(self.revision, str) and self.revision):
            raise InputError(f"revision is {self.revision!r}. Give a branch, a tag or a commit.")
        if self.teacher_match is not None:
            check_choice("teacher_match", self.teacher_match, Match)
        if self.sequence_length is not None:
            check_count("sequence_length", self.sequence_length, least=2, most=2**22)
        if self.context_window is not None:
            check_count("context_window", self.context_window, least=16, most=2**22)
        if self.model_version is not None:
            check_count("model_version", self.model_version, least=0, most=2**63 - 1)
        for name, value in self._chosen_limits.items():
            check_count(name, value)
            if value < (least := getattr(Limits.least_for(self.max_text_bytes), name)):
                raise InputError(
                    f"{name} is {value:,}, and must be at least {least:,}: a client's batch of "
                    f"{BATCH_ROWS} texts of max_text_bytes must fit. "
                    f"Raise it{'' if name == 'max_rows' else ', or lower max_text_bytes'}."
                )
        for name in ("max_model_tokens", "max_reply_values"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least=2**20 if name == "max_reply_values" else 2**13)
        if self.limits.new_token_limit < self.max_new_tokens:
            raise InputError(
                f"max_new_tokens is {self.max_new_tokens:,}, past the new_token_limit of "
                f"{self.limits.new_token_limit:,}. Lower the first, or raise the second."
            )

    @property
    def _chosen_limits(self) -> dict[str, int]:
        names = ("max_rows", "max_request_bytes", "max_output_elements", "new_token_limit")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def limits(self) -> Limits:
        defaults = Limits.for_text(self.max_text_bytes)
        reply = defaults.max_reply_values
        if (self.max_output_elements or 0) > defaults.max_output_elements:
            # Whoever asks for larger outputs is not held back by the limit on their sum.
            reply = INT32_MAX
        defaults = replace(
            defaults,
            new_token_limit=max(defaults.new_token_limit, self.max_new_tokens),
            max_model_tokens=self.max_model_tokens or defaults.max_model_tokens,
            max_reply_values=self.max_reply_values or reply,
        )
        return replace(defaults, **self._chosen_limits)

    @property
    def with_model(self) -> bool:
        return not self.tokenizer_only and self.cache == "strip"
