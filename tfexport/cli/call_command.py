"""Defines `tfexport call`, which sends a few rows to one signature."""

import re
import sys
from typing import Annotated, Any

from typer import Argument, Option

import tfexport
from tfexport.cli import signature_options as shared
from tfexport.cli.call_view import print_rows, print_stream, to_json
from tfexport.cli.terminal import CaCert, Json, Target, Verbose, say_json, working
from tfexport.errors import InputError
from tfexport.files import read_standard_input

# Each of these signatures is called through a method of `Client`, which itself chooses among the
# signatures that do its task.
_METHOD_OF_SIGNATURE = {
    "tag": "entities",
    "tag_document": "entities",
    "answer_document": "answer",
    "complete": "generate",
    "complete_ids": "generate_ids",
    "generate_until": "generate",
    "generate_ids_until": "generate_ids",
}


def run(
    target: Target,
    signature: shared.SignatureName,
    text: Annotated[
        list[str] | None,
        Argument(
            help="The rows to send, one for each argument. Write token ids as '15496 995'. "
            "align_ids takes a student's ids and then a teacher's. rerank takes a query and "
            "then the documents. If you give none, standard input is the one row."
        ),
    ] = None,
    max_new_tokens: shared.MaxNewTokens = None,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    seed: shared.Seed = None,
    stop: shared.Stop = None,
    num_beams: shared.NumBeams = None,
    truncation: shared.Truncation = None,
    option: shared.GenerationOption = None,
    text_pair: Annotated[
        list[str] | None,
        Option(
            help="The second text of classify_pair, or the context of answer. Give it once for "
            "all rows, or once for each row."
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
            help="Set another input of the signature, to one value for all rows or to a list with "
            "a value for each row. It may be repeated.",
        ),
    ] = None,
    aggregation: shared.Aggregation = None,
    overlap: shared.Overlap = None,
    max_tokens: shared.MaxTokens = None,
    prompt_name: shared.PromptName = None,
    truncate_dim: shared.TruncateDim = None,
    top_n: shared.TopN = None,
    k: shared.K = None,
    labels: shared.Labels = None,
    hypothesis_template: shared.HypothesisTemplate = None,
    multi_label: shared.MultiLabel = None,
    stream: Annotated[
        bool,
        Option(
            "--stream",
            help="Print a completion while it is generated. With --json, each piece is one line "
            "of JSON.",
        ),
    ] = False,
    timeout: Annotated[float, Option(help="How many seconds to wait for each batch.")] = 120,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Call one signature of an export or a served model."""
    options = shared.chosen_options(locals())
    method = _METHOD_OF_SIGNATURE.get(signature, signature)
    with working(verbose), tfexport.Client(target, timeout=timeout, ca_cert=ca_cert) as client:
        from tfexport.client.method_options import OTHER_METHODS
        from tfexport.format.signatures import SIGNATURES

        if signature not in SIGNATURES and signature not in OTHER_METHODS:
            known = ", ".join(client.signatures())
            raise InputError(f"There is no signature {signature}. {target} has {known}.")
        if chat:
            _require_option(signature, method, "chat")
        if stream:
            _require_option(signature, method, "stream")
        for name in options:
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
        if "stop" in options and has_method:
            options["stop_strings"] = options.pop("stop")
        inputs: list[Any] = []
        if chat:
            inputs = [[_conversation(system, row) for row in text or _stdin()]]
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
        say_json(to_json(result))
    else:
        print_rows(method, inputs, result)


def _require_option(signature: str, method: str, name: str) -> None:
    """Refuses the option `name` unless `method` takes it. `signature` is what the user typed."""
    from tfexport.client.method_options import OTHER_METHODS, options_of
    from tfexport.format.signatures import SIGNATURES

    # --chat and --stream go with any method that generates, and so takes max_new_tokens.
    wanted = "max_new_tokens" if name in ("chat", "stream") else name
    methods = (x for x in (*OTHER_METHODS, *SIGNATURES) if x not in _METHOD_OF_SIGNATURE)
    owners = [other for other in methods if wanted in options_of(other)]
    if not owners:
        raise InputError(
            f"There is no option {name}. Generation has {', '.join(options_of('generate'))}."
        )
    if method not in owners:
        flag = name.replace("_", "-")
        raise InputError(f"{signature} takes no --{flag}. That is an option of {owners[0]}.")


def _conversation(system: str | None, text: str) -> list[dict[str, str]]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    return [*messages, {"role": "user", "content": text}]


def _inputs(method: str, takes_ids: bool, texts: list[str], pairs: list[str]) -> list[Any]:
    """Returns the positional arguments of that method of `Client`."""
    rows: list[Any] = [_parse_ids(row) for row in texts] if takes_ids else texts
    if method == "align_ids":
        # A student's rows and a teacher's rows alternate.
        return [rows[0::2], rows[1::2]]
    if method == "rerank":
        documents = rows[1:] + pairs
        if not documents:
            raise InputError("rerank needs a query, and then the documents.")
        return [rows[0], documents]
    if not pairs:
        return [rows]
    if len(pairs) == 1:
        return [rows, pairs * len(rows)]
    return [rows, pairs]


def _stdin() -> list[str]:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Give a TEXT, or pipe one in.")
    return [read_standard_input()]


def _parse_ids(row: str) -> list[int]:
    try:
        return [int(word) for word in re.findall(r"[^\s,\[\]]+", row)]
    except ValueError:
        raise InputError(f"{row!r} is not a list of ids. Write them as '15496 995'.") from None
