"""`tfexport call`."""

import json
import re
import sys
from typing import Annotated, Any, Literal

from typer import Argument, Option

import tfexport
from tfexport.cli.call_view import plain, print_rows
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, say_json, working
from tfexport.errors import InputError

_GENERATING = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop"),
)
# The options of each method of `Client`.
_OPTIONS = {
    "generate": _GENERATING,
    "generate_ids": _GENERATING,
    "entities": ("aggregation", "overlap"),
    "answer": ("overlap",),
    "chunks": ("max_tokens", "overlap"),
    "encode": ("prompt_name", "truncate_dim"),
    "rerank": ("top_n",),
}
# `Client` chooses among these signatures itself.
_ALIASES = {
    "tag": "entities",
    "tag_document": "entities",
    "answer_document": "answer",
    "generate_until": "generate",
    "generate_ids_until": "generate_ids",
}


def run(
    target: Target,
    signature: Annotated[
        str, Argument(help="One that `tfexport show` lists, or entities, rerank or chunks.")
    ],
    text: Annotated[
        list[str] | None,
        Argument(
            help="One row each; ids as '15496 995', and for align_ids a student's, then a "
            "teacher's; for rerank a query, then the documents. "
            "With none, standard input is one row."
        ),
    ] = None,
    max_new_tokens: Annotated[int | None, Option(show_default="64")] = None,
    temperature: Annotated[float | None, Option(show_default="0, greedy")] = None,
    top_k: Annotated[int | None, Option(show_default="0, off")] = None,
    top_p: Annotated[float | None, Option(show_default="1, off")] = None,
    repetition_penalty: Annotated[float | None, Option(show_default="1, off")] = None,
    seed: Annotated[int | None, Option(show_default="random")] = None,
    stop: Annotated[
        list[str] | None, Option(help="End the completion before this string. It may be repeated.")
    ] = None,
    text_pair: Annotated[
        list[str] | None,
        Option(
            help="The second text of classify_pair, or the context of answer: "
            "one for all rows, or one for each."
        ),
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Send each text as a user's message, in the chat template.")
    ] = False,
    system: Annotated[str | None, Option(help="The system message for --chat.")] = None,
    template_argument: Annotated[
        list[str] | None,
        Option(metavar="NAME=JSON", help="For the chat template, as enable_thinking=false."),
    ] = None,
    model_input: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="NAME=JSON",
            help="Another input of predict: one value for all rows, or a list with one for each.",
        ),
    ] = None,
    aggregation: Annotated[
        Literal["simple", "first"] | None,
        Option(help="How tag groups tokens into entities.", show_default="simple"),
    ] = None,
    overlap: Annotated[
        int | None,
        Option(help="The tokens that windows or chunks share.", show_default="128, or 0 in chunks"),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(help="The size of a chunk.", show_default="what the window takes")
    ] = None,
    prompt_name: Annotated[str | None, Option(help="One of the prompts of encode.")] = None,
    truncate_dim: Annotated[int | None, Option(help="The dimensions that encode keeps.")] = None,
    top_n: Annotated[int | None, Option(help="How many documents rerank keeps.")] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for each batch.")] = 120,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Call one signature of an export or a served model."""
    given = locals()
    method = _ALIASES.get(signature, signature)
    names = dict.fromkeys(name for own in _OPTIONS.values() for name in own)
    options: dict[str, Any] = {name: given[name] for name in names if given[name] is not None}
    with working(verbose), tfexport.Client(target, timeout=timeout, ca_cert=ca_cert) as client:
        from tfexport.contract.signatures import INPUTS

        if signature not in INPUTS and signature not in _OPTIONS:
            known = ", ".join(client.signatures())
            raise InputError(f"There is no signature {signature}. {target} has {known}.")
        for name in ["chat"] * chat + list(options):
            _require_option(signature, method, name)
        if (system is not None or template_argument) and not chat:
            raise InputError(
                f"--{'template-argument' if system is None else 'system'} needs --chat."
            )
        if method != "rerank" and bool(text_pair) != (method in ("classify_pair", "answer")):
            raise InputError(f"{signature} {'takes no' if text_pair else 'needs'} --text-pair.")
        if model_input and signature != "predict":
            raise InputError(f"{signature} takes no --input. That is an option of predict.")
        options |= dict(_argument("input", given) for given in model_input or ())
        if stop:
            options["stop_strings"] = options.pop("stop")
        inputs: list[Any] = []
        if chat:
            opening = [] if system is None else [{"role": "system", "content": system}]
            inputs = [[[*opening, {"role": "user", "content": row}] for row in text or _stdin()]]
            options |= dict(_argument("template-argument", x) for x in template_argument or ())
        elif method != "info":
            takes_ids = "text" not in INPUTS.get(method, ["text"])
            inputs = _inputs(method, takes_ids, text or _stdin(), text_pair or [])
        result = getattr(client, "chat" if chat else method)(*inputs, **options)
    if as_json or method == "info":
        say_json(plain(result))
    else:
        print_rows(method, inputs, result)


def _require_option(signature: str, method: str, name: str) -> None:
    owners = [
        key for key, own in _OPTIONS.items() if name in own or (name == "chat" and "seed" in own)
    ]
    if method not in owners:
        flag = name.replace("_", "-")
        raise InputError(f"{signature} takes no --{flag}. That is an option of {owners[0]}.")


def _inputs(method: str, takes_ids: bool, texts: list[str], pairs: list[str]) -> list[Any]:
    rows: list[Any] = [_ids(row) for row in texts] if takes_ids else texts
    if method == "align_ids":
        return [rows[0::2], rows[1::2]]
    if method == "rerank":
        if not (documents := rows[1:] + pairs):
            raise InputError("rerank needs a query, and then the documents.")
        return [rows[0], documents]
    return [rows, pairs * len(rows) if len(pairs) == 1 else pairs] if pairs else [rows]


def _argument(flag: str, text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise InputError(
            f"--{flag} {text} is not NAME=JSON. Write name=false or name=[1,2], or for a string "
            "'name=\"low\"'."
        ) from None


def _stdin() -> list[str]:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Give a TEXT, or pipe one in.")
    return [sys.stdin.buffer.read().decode(errors="surrogateescape")]


def _ids(row: str) -> list[int]:
    try:
        return [int(word) for word in re.findall(r"[^\s,\[\]]+", row)]
    except ValueError:
        raise InputError(f"{row!r} is not a list of ids. Write them as '15496 995'.") from None
