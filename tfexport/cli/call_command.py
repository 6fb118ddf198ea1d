"""`tfexport call`."""

import json
import re
import sys
from dataclasses import asdict, is_dataclass
from typing import Annotated, Any

from typer import Argument, Option

import tfexport
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, say_json, say_result, working
from tfexport.errors import InputError


def run(
    target: Target,
    signature: Annotated[str, Argument(help="tokenize, generate, … `tfexport show` lists them.")],
    text: Annotated[
        list[str] | None,
        Argument(
            help="One row each; ids as '15496 995', and for align_ids a student's, then a "
            "teacher's. With none, standard input is one row."
        ),
    ] = None,
    max_new_tokens: Annotated[int | None, Option(show_default="64")] = None,
    temperature: Annotated[float | None, Option(show_default="0, greedy")] = None,
    top_k: Annotated[int | None, Option(show_default="0, off")] = None,
    top_p: Annotated[float | None, Option(show_default="1, off")] = None,
    repetition_penalty: Annotated[float | None, Option(show_default="1, off")] = None,
    seed: Annotated[int | None, Option(show_default="random")] = None,
    stop: Annotated[str | None, Option(help="End the completion before this string.")] = None,
    text_pair: Annotated[
        list[str] | None,
        Option(help="The second text of classify_pair: one for all rows, or one for each."),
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
    timeout: Annotated[float, Option(help="Seconds to wait for each batch.")] = 120,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Call one signature of an export or a served model."""
    from tfexport.contract.signatures import INPUTS

    given = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    result: Any
    with working(verbose), tfexport.Client(target, timeout=timeout, ca_cert=ca_cert) as client:
        if signature not in INPUTS:
            known = ", ".join(client.signatures())
            raise InputError(f"There is no signature {signature}. {target} has {known}.")
        if (options or chat) and "seed" not in INPUTS[signature]:
            flag = next(iter(options), "chat").replace("_", "-")
            raise InputError(f"{signature} takes no --{flag}. That is an option of generate.")
        if (system is not None or template_argument) and not chat:
            raise InputError(
                f"--{'template-argument' if system is None else 'system'} needs --chat."
            )
        if bool(text_pair) != (signature == "classify_pair"):
            raise InputError("classify_pair needs --text-pair, and no other signature takes it.")
        if model_input and signature != "predict":
            raise InputError(f"{signature} takes no --input. That is an option of predict.")
        options |= dict(_argument("input", given) for given in model_input or ())
        if signature == "info":
            result, as_json = client.info(), True
        elif chat:
            opening = [] if system is None else [{"role": "system", "content": system}]
            turns = [[*opening, {"role": "user", "content": row}] for row in text or _stdin()]
            options |= dict(_argument("template-argument", x) for x in template_argument or ())
            result = client.chat(turns, **options)
        else:
            rows: list[Any] = text or _stdin()
            if "text" not in INPUTS[signature]:
                rows = [_ids(row) for row in rows]
            inputs = [rows[0::2], rows[1::2]] if signature == "align_ids" else [rows]
            if text_pair:
                inputs.append(text_pair * len(rows) if len(text_pair) == 1 else text_pair)
            result = getattr(client, signature)(*inputs, **options)
    if as_json:
        say_json([_plain(row) for row in result] if isinstance(result, list) else result)
        return
    for row in result:
        shown = getattr(row, "completion", row)
        say_result(shown if isinstance(shown, str) else json.dumps(_plain(row), ensure_ascii=False))


def _argument(flag: str, text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise InputError(
            f"--{flag} {text} is not NAME=JSON. Write name=false or name=[1,2], or for a string "
            "'name=\"low\"'."
        ) from None


def _plain(row: Any) -> Any:
    return asdict(row) if is_dataclass(row) and not isinstance(row, type) else row


def _stdin() -> list[str]:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Give a TEXT, or pipe one in.")
    return [sys.stdin.buffer.read().decode(errors="surrogateescape")]


def _ids(row: str) -> list[int]:
    try:
        return [int(word) for word in re.findall(r"[^\s,\[\]]+", row)]
    except ValueError:
        raise InputError(f"{row!r} is not a list of ids. Write them as '15496 995'.") from None
