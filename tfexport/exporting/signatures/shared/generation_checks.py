"""Checks the signatures that generate against the reference's stored answers."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.checkpoint_defaults import changes_greedy_output
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.continuations import require_continuations
from tfexport.exporting.signatures.shared.tolerances import FLOAT32
from tfexport.format.manifest_sections import LanguageModelInfo
from tfexport.format.payloads import Tensors, trimmed
from tfexport.format.signatures import OPEN_FORMS
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import ask, require

# Beams and the checkpoint's settings are compared on this many tokens.
_GENERATED_TOKENS = 8


def record_generated(
    expected: Expected,
    forward: Forward,
    prompts: Mapping[str, list[int]],
    model: LanguageModelInfo,
    plan: ExportPlan,
) -> None:
    """Stores what Transformers' `generate` gives with beams, and with the checkpoint's settings."""
    generate = getattr(forward, "generate", None)
    if generate is None:
        return
    steps = min(_GENERATED_TOKENS, model.context_window // 4 + 1)
    variants: list[dict[str, Any]] = []
    if changes_greedy_output(model.generation_defaults):
        variants.append({})
    if model.max_beams > 1 and "num_beams" not in model.generation_defaults:
        variants.append({"num_beams": 2})
    # These are settings that the export may have from elsewhere than the generation config.
    ids: dict[str, Any] = {"eos_token_id": model.end_ids or None}
    if model.is_seq2seq:
        ids["decoder_start_token_id"] = model.decoder_start_id
        ids["forced_bos_token_id"] = model.forced_first_id
    text, prompt = next(iter(prompts.items()))
    if len(prompt) <= (plan.network.short_length or 0) < len(prompt) + steps:
        return
    cases = expected.encoder.setdefault("generated", [])
    for variant in variants:
        options = variant | {"max_new_tokens": steps}
        new_ids = generate(prompt, options | ids, plan.options.ignore_generation_config)
        if new_ids is not None:
            new_ids = list(takewhile(lambda id_: id_ not in model.end_ids, new_ids))
            cases.append({"text": text, "prompt": prompt, "options": options, "ids": new_ids})


def _ask_greedy(
    run: CheckRun, signature: str, rows: Sequence[Any], steps: Sequence[int], **options: Any
) -> Tensors:
    """Asks for `steps` plain greedy tokens of each row, whatever the checkpoint's settings."""
    if signature in OPEN_FORMS:
        return ask(run.served, signature, rows, max_new_tokens=steps, **options)
    assert run.manifest.model
    off = dict.fromkeys(run.manifest.model.generation_defaults)
    off |= {name: values[0] for name, values in options.items()}
    objects = [json.dumps(off | {"max_new_tokens": count}) for count in steps]
    return ask(run.served, signature, rows, options=objects)


def check_serving_default(run: CheckRun) -> None:
    model = run.manifest.model
    assert model
    text, case = next(iter(run.expected.continuations.items()))
    reply = ask(run.served, "serving_default", [text])
    if not changes_greedy_output(model.generation_defaults):
        require_continuations(run, "serving_default", {text: case}, reply, model.max_new_tokens)
    elif "complete" in run.manifest.signatures:
        require("serving_default", text, _ids(reply), _ids(ask(run.served, "complete", [text])))
    else:
        wanted = _ids(ask(run.served, "complete_ids", [case.prompt]))
        require("serving_default", text, _ids(reply), wanted)


def check_greedy(run: CheckRun, signature: str) -> None:
    """Compares the greedy tokens and the text of every stored continuation."""
    for cases in run.continuations():
        rows = [case.prompt if "ids" in signature else text for text, case in cases.items()]
        steps = [len(case.ids) for case in cases.values()]
        require_continuations(run, signature, cases, _ask_greedy(run, signature, rows, steps))


def check_open(run: CheckRun, signature: str) -> None:
    """Checks `complete` or `complete_ids`. `generate` may have covered the model already."""
    if signature.replace("complete", "generate") not in run.manifest.signatures:
        check_greedy(run, signature)
    check_stops(run, signature)
    # With coarser rounding, any two beams may swap places.
    if run.rounding != FLOAT32:
        return
    for case in run.expected.encoder.get("generated", ()):
        rows = [case["prompt" if "ids" in signature else "text"]]
        options = json.dumps(case["options"])
        (got,) = _ids(ask(run.served, signature, rows, options=options))
        require(f"{signature} with {options}", case["text"], got, case["ids"])


def check_stops(run: CheckRun, signature: str) -> None:
    """Checks on two tokens that several stop strings arrive."""
    text, case = next(iter(run.expected.continuations.items()))
    rows = [case.prompt if "ids" in signature else text]
    steps = min(len(case.ids), 2)
    reply = _ask_greedy(run, signature, rows, [steps])
    require_continuations(run, signature, {text: case}, reply, steps)
    assert run.manifest.model
    completion = reply["completion"][0].decode()
    model = run.manifest.model
    # Stop strings are looked for before special tokens and spaces are taken out.
    is_changed = (
        model.cleans_spaces or model.strips_spaces or {*case.ids[:steps]} & {*model.skipped_ids}
    )
    if completion and "\ufffd" not in completion and not is_changed:
        # The first stop never matches, so the second must be the one that cuts the text.
        stops = [["\0" + completion, completion[-1]]]
        (cut,) = _ask_greedy(run, signature, rows, [steps], stop=stops)["completion"]
        wanted = completion[: completion.index(completion[-1])]
        require(f"{signature} (stop)", text, cut.decode(), wanted)


def _ids(reply: Tensors) -> list[list[int]]:
    return trimmed(reply["token_ids"], reply["length"])
