"""Sends prompts with their options to `complete`, or to `generate` on an export that lacks it."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

from tfexport.client import arguments
from tfexport.client.results import Generation
from tfexport.client.sender import Failure, Sender
from tfexport.errors import InputError
from tfexport.format.generation_options import OPTIONS
from tfexport.format.signatures import OPEN_FORMS, SIGNATURES

# This holds one row's options under the names that `complete` takes. Its `stop` is a list.
RowOptions = dict[str, Any]
# Each of these keywords holds a completion to a grammar, which the client applies.
CONSTRAINTS = ("json_schema", "regex", "choices")
KEYWORDS = (*OPTIONS, "stop_strings", *CONSTRAINTS)
# An option of one of these kinds may have a value for each row. Any other is the same for all.
_DTYPES = {"integer": "int32", "number": "float32", "flag": "bool"}


class Options(TypedDict, total=False):
    """These are the options of generation. What is left out takes the checkpoint's value.

    A number or a flag is one value, or a list with one for each row. None turns an option off.
    """

    max_new_tokens: int | Sequence[int]
    max_length: int | Sequence[int]
    min_new_tokens: int | Sequence[int] | None
    min_length: int | Sequence[int] | None
    truncation: bool | Sequence[bool]
    stop: str | Sequence[str]
    # Several stop strings a row, as one list for all rows or as a list for each row.
    stop_strings: Sequence[str] | Sequence[Sequence[str]]
    do_sample: bool | Sequence[bool]
    temperature: float | Sequence[float]
    top_k: int | Sequence[int] | None
    top_p: float | Sequence[float] | None
    min_p: float | Sequence[float] | None
    seed: int | Sequence[int]
    num_beams: int | Sequence[int] | None
    length_penalty: float | Sequence[float] | None
    early_stopping: bool | Literal["never"] | None
    renormalize_logits: bool | Sequence[bool] | None
    repetition_penalty: float | Sequence[float] | None
    presence_penalty: float | Sequence[float]
    frequency_penalty: float | Sequence[float]
    no_repeat_ngram_size: int | Sequence[int] | None
    encoder_no_repeat_ngram_size: int | Sequence[int] | None
    forced_bos_token_id: int | Sequence[int] | None
    forced_eos_token_id: int | Sequence[int] | None
    # The rest are the same for all rows.
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    sequence_bias: Sequence[Any] | Mapping[tuple[int, ...], float] | None
    logit_bias: Mapping[int, float]
    # A schema is a dict, its JSON text or a pydantic model.
    json_schema: Any
    regex: str
    choices: Sequence[str]


def has_constraint(options: Mapping[str, Any]) -> bool:
    """Tells whether a caller's keywords hold the completion to a grammar."""
    return any(options.get(name) is not None for name in CONSTRAINTS)


def options_by_row(options: Mapping[str, Any], rows: int) -> list[RowOptions]:
    """Checks the types of a caller's keywords, and returns them for each of a number of `rows`."""
    options = dict(options)
    stops = arguments.stop_lists(options.pop("stop", ""), options.pop("stop_strings", []), rows)
    columns = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise InputError(f"There is no option {name}. The options are {', '.join(KEYWORDS)}.")
        if value is not None and (dtype := _DTYPES.get(OPTIONS[name].kind)):
            columns[name] = arguments.column(name, value, rows, dtype)
        elif name == "sequence_bias" and isinstance(value, Mapping):
            columns[name] = [list(value.items())] * rows
        else:
            columns[name] = [value] * rows
    return [
        {name: values[row] for name, values in columns.items()} | {"stop": stops[row]}
        for row in range(rows)
    ]


def as_json(options: RowOptions) -> str:
    """Returns one row's options as `complete` takes them."""

    def plain(value: Any) -> Any:
        # Bytes that are not UTF-8 become lone surrogates, which the graph refuses.
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        return value.tolist() if hasattr(value, "tolist") else list(value)

    try:
        return json.dumps(options, default=plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"The options cannot be written as JSON: {error}.") from None


def send(
    sender: Sender[Failure],
    signatures: Collection[str],
    signature: str,
    rows: Sequence[Any],
    options: Sequence[RowOptions],
) -> list[Generation | Failure]:
    """Does the work of `generate` or `generate_ids`, by the best of the export's `signatures`."""
    if (open_form := OPEN_FORMS[signature]) in signatures:
        return sender.each(Generation.of, open_form, rows, options=list(map(as_json, options)))
    fixed = SIGNATURES[signature].options
    names = {name for row_options in options for name in row_options}
    if others := sorted(names - fixed.keys()):
        raise needs_open_form(others[0], open_form)
    inputs = {name: [x.get(name, fixed[name]) for x in options] for name in names}
    # An export may have only the signature for one stop string.
    if any(len(stops) > 1 for stops in inputs.get("stop", ())):
        signature = f"{signature}_until"
    else:
        inputs["stop"] = [next(iter(x["stop"]), "") for x in options]
    return sender.each(Generation.of, signature, rows, **inputs)


def needs_open_form(option: str, signature: str) -> InputError:
    """Returns the error for an option that only `complete` or `complete_ids` takes."""
    return InputError(
        f"{option} needs the signature {signature}, which this export lacks.",
        "Export the model again, with that signature.",
    )
