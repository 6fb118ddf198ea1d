"""`tfexport call`."""

import re
import sys
from typing import Annotated, Any

from typer import Argument, Option

import tfexport
from tfexport.cli import signature_options as shared
from tfexport.cli.call_view import plain, print_rows, print_stream
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, say_json, working
from tfexport.errors import InputError
from tfexport.files import read_standard_input

# The parameters of `run` that go to a signature or a method.
_OPTIONS = (
    *shared.GENERATING,
    *("aggregation", "overlap", "max_tokens", "prompt_name", "truncate_dim", "top_n", "k"),
)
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
    max_new_tokens: shared.MaxNewTokens = None,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    seed: shared.Seed = None,
    stop: shared.Stop = None,
    text_pair: Annotated[
        list[str] | None,
        Option(
            help="The second text of classify_pair, or the context of answer: "
            "one for all rows, or one for each."
        ),
    ] = None,
    chat: shared.Chat = False,
    system: shared.System = None,
    template_argument: shared.TemplateArgument = None,
    model_input: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="NAME=JSON",
            help="Another input of predict: one value for all rows, or a list with one for each.",
        ),
    ] = None,
    aggregation: shared.Aggregation = None,
    overlap: shared.Overlap = None,
    max_tokens: shared.MaxTokens = None,
    prompt_name: shared.PromptName = None,
    truncate_dim: shared.TruncateDim = None,
    top_n: shared.TopN = None,
    k: shared.K = None,
    stream: Annotated[
        bool,
        Option("--stream", help="Print a completion as it is made. With --json, a line a piece."),
    ] = False,
    timeout: Annotated[float, Option(help="Seconds to wait for each batch.")] = 120,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Call one signature of an export or a served model."""
    given = locals()
    method = _ALIASES.get(signature, signature)
    options: dict[str, Any] = {name: given[name] for name in _OPTIONS if given[name] is not None}
    with working(verbose), tfexport.Client(target, timeout=timeout, ca_cert=ca_cert) as client:
        from tfexport.client.method_options import OTHER_METHODS
        from tfexport.format.signatures import SIGNATURES

        if signature not in SIGNATURES and signature not in OTHER_METHODS:
            known = ", ".join(client.signatures())
            raise InputError(f"There is no signature {signature}. {target} has {known}.")
        for name in ["chat"] * chat + ["stream"] * stream + list(options):
            _require_option(signature, method, name)
        shared.require_chat(chat, system, template_argument)
        inputs_taken = SIGNATURES[method].inputs if method in SIGNATURES else ["text"]
        # A signature with no method of its own goes through `Client.call`.
        has_method = hasattr(client, method)
        if method != "rerank" and bool(text_pair) != ("text_pair" in inputs_taken):
            raise InputError(f"{signature} {'takes no' if text_pair else 'needs'} --text-pair.")
        if model_input and has_method and signature != "predict":
            raise InputError(f"{signature} takes no --input. That is an option of predict.")
        options |= shared.named_values("input", model_input)
        if stop and has_method:
            options["stop_strings"] = options.pop("stop")
        inputs: list[Any] = []
        if chat:
            opening = [] if system is None else [{"role": "system", "content": system}]
            inputs = [[[*opening, {"role": "user", "content": row}] for row in text or _stdin()]]
            options |= shared.named_values("template-argument", template_argument)
        elif method != "info":
            takes_ids = "text" not in inputs_taken
            inputs = _inputs(method, takes_ids, text or _stdin(), text_pair or [])
        if stream:
            for row in inputs[0]:
                print_stream(client.stream(row, **options), as_json)
            return
        if has_method:
            result = getattr(client, "chat" if chat else method)(*inputs, **options)
        else:
            pairs = {"text_pair": inputs[1]} if text_pair else {}
            result = client.call(method, inputs[0], **pairs, **options)
    if as_json or method == "info":
        say_json(plain(result))
    else:
        print_rows(method, inputs, result)


def _require_option(signature: str, method: str, name: str) -> None:
    from tfexport.client.method_options import OTHER_METHODS, options_of
    from tfexport.format.signatures import SIGNATURES

    # These two go with generation.
    wanted = "max_new_tokens" if name in ("chat", "stream") else name
    methods = (x for x in (*OTHER_METHODS, *SIGNATURES) if x not in _ALIASES)
    owners = [other for other in methods if wanted in options_of(other)]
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


def _stdin() -> list[str]:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Give a TEXT, or pipe one in.")
    return [read_standard_input()]


def _ids(row: str) -> list[int]:
    try:
        return [int(word) for word in re.findall(r"[^\s,\[\]]+", row)]
    except ValueError:
        raise InputError(f"{row!r} is not a list of ids. Write them as '15496 995'.") from None
