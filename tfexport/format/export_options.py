"""Each field here is a keyword of `tfexport.export` and a flag of `tfexport export`.

This imports nothing heavy, so that `--help` is quick.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from tfexport.errors import InputError
from tfexport.format.limits import (
    BATCH_ROWS,
    DEFAULT_MAX_MODEL_TOKENS,
    DEFAULT_MAX_REPLY_VALUES,
    DEFAULT_MAX_ROWS,
    DEFAULT_MAX_TEXT_BYTES,
    DEFAULT_NEW_TOKEN_LIMIT,
    Limits,
)
from tfexport.format.options import (
    INT32_MAX,
    Cache,
    DType,
    Graph,
    Hub,
    Match,
    NoAnswer,
    SpecialTokensMode,
    check_choice,
    check_count,
    check_tokenizer_options,
)
from tfexport.format.signatures import DEFAULT_MAX_NEW_TOKENS, SIGNATURES, with_companions

PathLike = str | os.PathLike[str]
# The command line takes a list of names as one word of CSV.
NAMES = "A,B"

_MAX_WINDOW_TOKENS = 2**22
_INT64_MAX = 2**63 - 1
# The lowest values that these two limits may be given.
_MIN_MODEL_TOKENS = 2**13
_MIN_REPLY_VALUES = 2**20


class Flag(NamedTuple):
    """This is how an option appears on the command line."""

    help: str
    metavar: str | None = None
    # What `--help` says of the default, where its value says too little.
    default: str | int | None = None
    # What the command line takes, where Python takes more.
    type: Any = None
    panel: str | None = None


def _limit(help: str, default: str | int | None = None) -> Flag:
    return Flag(help, "N", default, panel="Limits")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """These are the options of an export. docs/reference/exporting.md says more of them."""

    match: Annotated[
        Match | None,
        Flag(
            "Whose ids to give: those of KerasHub called from Python, of KerasHub under tf.data "
            "(which fit() sees), or of the publisher's tokenizer.",
            default="that of fit() for your own Keras weights, preset for a published preset, "
            "original for a Hugging Face model",
        ),
    ] = None
    teacher: Annotated[
        Any,
        Flag(
            "The tokenizer that the signature align compares this one with.",
            "SOURCE",
            "the same model",
            str | None,
        ),
    ] = None
    teacher_match: Annotated[Match | None, Flag("The --match of the teacher.")] = None
    tokenizer_only: Annotated[bool, Flag("Leave the model out.")] = False
    cache: Annotated[
        Cache,
        Flag(
            "How to export the tokenizer: strip rebuilds it with no cache, and track keeps "
            "KerasHub's own graph, whose cache grows as it serves."
        ),
    ] = "strip"
    special_tokens: Annotated[
        SpecialTokensMode,
        Flag(
            "What a special token such as <|endoftext|> in a text becomes: its own id (parse), "
            "or the ids of its letters (text)."
        ),
    ] = "parse"
    sequence_length: Annotated[
        int | None,
        Flag("The width of preprocess, and the window of embed and classify.", "N", "the source's"),
    ] = None
    max_new_tokens: Annotated[int, Flag("How many tokens to generate by default.", "N")] = (
        DEFAULT_MAX_NEW_TOKENS
    )
    max_text_bytes: Annotated[int, _limit("The most bytes of one text.")] = DEFAULT_MAX_TEXT_BYTES
    max_rows: Annotated[int | None, _limit("The most rows of one request.", DEFAULT_MAX_ROWS)] = (
        None
    )
    max_request_bytes: Annotated[
        int | None,
        _limit("The most bytes of text in one request.", "64 MiB, or 32 of the longest texts"),
    ] = None
    max_output_elements: Annotated[
        int | None,
        _limit("The most values in one output, with its padding.", "room for 32 of the longest"),
    ] = None
    new_token_limit: Annotated[
        int | None, _limit("The most new tokens that a row may ask for.", DEFAULT_NEW_TOKEN_LIMIT)
    ] = None
    max_model_tokens: Annotated[
        int | None,
        _limit("The most tokens that a request sends through the model.", DEFAULT_MAX_MODEL_TOKENS),
    ] = None
    max_reply_values: Annotated[
        int | None,
        _limit("The most values in a reply, with its padding.", DEFAULT_MAX_REPLY_VALUES),
    ] = None
    context_window: Annotated[
        int | None, _limit("The most tokens of one row, with its completion.", "the model's own")
    ] = None
    hub: Annotated[Hub, Flag("Where to get a preset that is named.")] = "auto"
    model_version: Annotated[int | None, Flag("The version to write.", "N", "the next")] = None
    revision: Annotated[
        str | None, Flag("A branch, tag or commit of a Hugging Face source.", "REV", "main")
    ] = None
    graph: Annotated[
        Graph,
        Flag(
            "How the model runs: in tfexport's own transformer (tuned), or in its own Keras or "
            "PyTorch code (traced). auto takes tuned where that is exact."
        ),
    ] = "auto"
    preprocessor: Annotated[
        Any,
        Flag(
            "What turns text into ids for a .keras model that takes ids.", "SOURCE", type=str | None
        ),
    ] = None
    require_compatible: Annotated[
        bool, Flag("Also refuse a version that changes ids or hidden states, or lowers limits.")
    ] = False
    labels: Annotated[
        Sequence[str] | None,
        Flag("Names for a classifier's classes, in order, as CSV.", NAMES, type=str | None),
    ] = None
    no_answer: Annotated[
        NoAnswer,
        Flag(
            "Whether a question may get no answer. auto allows it if the model was trained on "
            "SQuAD 2."
        ),
    ] = "auto"
    dtype: Annotated[
        DType,
        Flag(
            "The type that the model computes in. bfloat16 halves its memory, and is slow on a "
            "CPU that lacks it."
        ),
    ] = "float32"
    speculation: Annotated[bool, Flag("Use prompt-lookup decoding, which changes no id.")] = True
    signatures: Annotated[
        Sequence[str] | None,
        Flag(
            "Export only these signatures, with serving_default, info and tokenize.",
            NAMES,
            "all that the source has",
            str | None,
        ),
    ] = None
    backbone_only: Annotated[
        bool, Flag("Leave out the model's task head, and serve its backbone.")
    ] = False
    ignore_remote_code: Annotated[
        bool, Flag("Follow Transformers' own class where the folder names code of its own.")
    ] = False
    allow_breaking: Annotated[
        bool, Flag("Publish a version even if it would break the callers of the last one.")
    ] = False
    chat_template: Annotated[
        PathLike | None, Flag("A Jinja chat template.", "FILE", "the source's own", str | None)
    ] = None
    ignore_generation_config: Annotated[
        bool, Flag("Generate greedily by default, whatever beams or penalties the model asks for.")
    ] = False
    source_language: Annotated[
        str | None, Flag("The language that NLLB or mBART reads.", "CODE", "the tokenizer's own")
    ] = None
    target_language: Annotated[
        str | None, Flag("The language that NLLB or mBART writes.", "CODE", "the model's own")
    ] = None
    corpus: Annotated[
        PathLike | Iterable[PathLike] | None,
        Flag(
            "Your own texts, to check all their ids and a sample's answers. May be repeated.",
            "DATASET",
            type=list[str] | None,
        ),
    ] = None
    column: Annotated[
        str | None, Flag("The column of --corpus to read.", "NAME", "text, else all")
    ] = None
    encoding: Annotated[
        str | None, Flag("The encoding of --corpus.", "NAME", "UTF-8 or UTF-16")
    ] = None
    delimiter: Annotated[
        str | None, Flag("What separates the cells of --corpus, or the word tab.", "CHARACTER")
    ] = None

    def __post_init__(self) -> None:
        check_tokenizer_options(self.match, self.cache, self.special_tokens)
        check_choice("dtype", self.dtype, DType)
        check_choice("hub", self.hub, Hub)
        check_choice("graph", self.graph, Graph)
        check_choice("no_answer", self.no_answer, NoAnswer)
        if self.signatures is not None and not (
            _is_list_of_names(self.signatures) and self.signatures
        ):
            raise InputError(f"signatures is {self.signatures!r}. Give a list of names.")
        if unknown := [name for name in self.signatures or () if name not in SIGNATURES]:
            known = ", ".join(SIGNATURES)
            raise InputError(f"There is no signature {unknown[0]!r}. Choose among {known}.")
        has_teacher = self.teacher is not None or self.teacher_match
        if has_teacher and self.cache == "track":
            raise InputError(
                "cache 'track' exports no align, so it takes no teacher. Leave one out."
            )
        if has_teacher and self.signatures and "align" not in with_companions(self.signatures):
            raise InputError("A teacher is for align. Add that to --signatures, or leave it out.")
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
            check_count("sequence_length", self.sequence_length, least=2, most=_MAX_WINDOW_TOKENS)
        if self.context_window is not None:
            check_count("context_window", self.context_window, least=16, most=_MAX_WINDOW_TOKENS)
        if self.model_version is not None:
            check_count("model_version", self.model_version, least=0, most=_INT64_MAX)
        self._check_limits()

    def _check_limits(self) -> None:
        for name, value in self._chosen_limits.items():
            check_count(name, value)
            least = getattr(Limits.least_for(self.max_text_bytes), name)
            if value < least:
                raise InputError(
                    f"{name} is {value:,}, and must be at least {least:,}: a client's batch of "
                    f"{BATCH_ROWS} texts of max_text_bytes must fit. "
                    f"Raise it{'' if name == 'max_rows' else ', or lower max_text_bytes'}."
                )
        if self.max_model_tokens is not None:
            check_count("max_model_tokens", self.max_model_tokens, least=_MIN_MODEL_TOKENS)
        if self.max_reply_values is not None:
            check_count("max_reply_values", self.max_reply_values, least=_MIN_REPLY_VALUES)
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
        """These are the export's limits: those that were chosen, and defaults for the rest."""
        defaults = Limits.for_text(self.max_text_bytes)
        reply_values = defaults.max_reply_values
        if (self.max_output_elements or 0) > defaults.max_output_elements:
            # Whoever asks for larger outputs is not held back by the limit on their sum.
            reply_values = INT32_MAX
        defaults = replace(
            defaults,
            new_token_limit=max(defaults.new_token_limit, self.max_new_tokens),
            max_model_tokens=self.max_model_tokens or defaults.max_model_tokens,
            max_reply_values=self.max_reply_values or reply_values,
        )
        return replace(defaults, **self._chosen_limits)

    @property
    def with_model(self) -> bool:
        """This tells whether the export gets the source's model as well as its tokenizer."""
        return not self.tokenizer_only and self.cache == "strip"


def _is_list_of_names(value: object) -> bool:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return False
    return all(isinstance(name, str) and name for name in value)
