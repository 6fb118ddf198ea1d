"""Every family and task beside what scripts/record_models.py took from Transformers."""

import numpy as np
import pytest

import tfexport
from tests.support import checkpoints
from tests.support.checkpoints import NEW_TOKENS, PENALTIES, PROMPTS, TEXTS
from tests.support.in_process import InProcess
from tfexport.format.payloads import request, trimmed

RECORDED = {name: made for name, made in checkpoints.recorded().items() if "config" in made}
# Exported whole, beside the real checkpoints, and the decoder in test_bfloat16.py.
EXPORTED = ("bart", "modernbert")


def check(ask, made, new_tokens=NEW_TOKENS):
    texts = [(text, want) for text, want in zip(TEXTS, made["embeddings"], strict=True) if want]
    embeddings = ask("embed", [text for text, _ in texts])["embedding"]
    np.testing.assert_allclose(embeddings[:, :8], [want for _, want in texts], atol=1e-4)
    if "logits" in made:
        np.testing.assert_allclose(ask("classify", TEXTS)["logits"], made["logits"], atol=1e-4)
        pair = ask("classify_pair", TEXTS[:1], text_pair=TEXTS[2])["logits"]
        np.testing.assert_allclose(pair, [made["pair_logits"]], atol=1e-4)
    if not (cases := made.get("continuations")):
        return
    reply = ask("generate_ids", PROMPTS, max_new_tokens=new_tokens, repetition_penalty=PENALTIES)
    rows = zip(trimmed(reply["token_ids"], reply["length"]), reply["finish_reason"], strict=True)
    for (ids, reason), case in zip(rows, cases, strict=True):
        assert (ids + [2] * (reason == b"stop"))[
            : len(wanted := case["ids"][:new_tokens])
        ] == wanted
    assert max(len(case["ids"]) for case in cases) == NEW_TOKENS
    if "last_logprobs" in cases[0]:
        for prompt, got, case in zip(
            PROMPTS, ask("score_ids", PROMPTS)["logprobs"], cases, strict=True
        ):
            np.testing.assert_allclose(got[1 : len(prompt)][-8:], case["last_logprobs"], atol=1e-3)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "gpt2" else pytest.mark.slow) for n in RECORDED]
)
def test_the_recorded_answers(name, tmp_path):
    ours = InProcess(checkpoints.write_folder(tmp_path, name))
    check(ours.ask, RECORDED[name], new_tokens=4)


@pytest.mark.slow
@pytest.mark.rotating(16)
@pytest.mark.parametrize("name", RECORDED)
def test_the_signatures_as_graphs(name, tmp_path):
    ours = InProcess(checkpoints.write_folder(tmp_path, name))
    # A decoder's layers run as a graph in `generate_ids`, which spares building the tokenizer's.
    is_covered = "continuations" in RECORDED[name] and name != "gpt2"

    def ask(signature, rows, **inputs):
        way = ours.ask if is_covered and signature == "embed" else ours.ask_graph
        return way(signature, rows, **inputs)

    check(ask, RECORDED[name])
    assert ours.verify() in ("transformers", "tfexport")


@pytest.mark.slow
def test_a_bart_whose_tokenizer_names_no_start_or_end_token(tmp_path):
    folder = checkpoints.write_folder(tmp_path, "bart")
    checkpoints.write_tokenizer(folder, "<s> $A </s>", bos_token=None, eos_token=None)
    ours = InProcess(folder)
    check(ours.ask, RECORDED["bart"])
    assert ours.verify() in ("transformers", "tfexport")


@pytest.mark.rotating(2)
@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_a_whole_export(name, tmp_path):
    folder = checkpoints.write_folder(tmp_path / "source", name)
    report = tfexport.export(folder, tmp_path / "out", max_new_tokens=4, max_text_bytes=2000)
    call = tfexport.Client(report.path).model.transport.call
    check(lambda name, rows, **given: call(name, request(name, rows, **given)), RECORDED[name])
