"""`--signatures` and `--corpus`, and the lines that an export ends with."""

import json

import pytest

import tfexport
from tests.support import checkpoints, commands
from tests.support.in_process import InProcess

PRIVATE = "Zq7 owes 4,312 crowns"


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write_folder(tmp_path / "source", "llama")


@pytest.mark.parametrize(
    ("asked", "others", "task"),
    [
        (["generate"], [], "generate"),
        (["inspect"], ["embed"], "embed"),
        (["offsets"], [], "tokenize"),
    ],
)
def test_only_the_signatures_that_were_asked_for(folder, asked, others, task):
    manifest = InProcess(folder, signatures=asked).manifest
    assert set(manifest.signatures) == {*asked, *others, "info", "serving_default", "tokenize"}
    assert (manifest.default_signature, bool(manifest.graph)) == (task, task != "tokenize")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (["generte"], "no signature 'generte'. Choose among"),
        (["classify"], "asks for classify, which this source does not have.*generate"),
        ("generate", "Give a list"),
    ],
)
def test_a_wrong_signature_is_named(folder, tmp_path, asked, message):
    with pytest.raises(tfexport.InputError, match=message):
        tfexport.export(folder, tmp_path / "out", signatures=asked)
    assert not (tmp_path / "out").exists()


def test_an_answer_that_differs_on_the_corpus_alone_is_found(folder, monkeypatch):
    ours = InProcess(folder, corpus=[PRIVATE], signatures=["embed"])
    call = ours.call

    def wrong_on_it(signature, tensors):
        reply = call(signature, tensors)
        reply["embedding"][tensors["text"] == PRIVATE.encode()] += 0.01
        return reply

    monkeypatch.setattr(ours, "call", wrong_on_it)
    with pytest.raises(tfexport.VerificationError, match=PRIVATE):
        ours.verify("embed")


@pytest.mark.slow
def test_a_corpus_is_checked_and_not_stored(folder, tmp_path):
    (tmp_path / "rows.csv").write_text(f'id,body\n1,"{PRIVATE}"\n2,Another text\n')
    flags = "--signatures", "generate, embed", "--corpus", "rows.csv", "--column", "body"
    lines = commands.succeed(folder, "out", *flags, cwd=tmp_path).stdout.splitlines()
    assert len(lines) <= 5 and "and on 2 of your texts" in lines[1]
    assert lines[-2].startswith("Wrote out/1") and lines[-1] == "Serve it: tfexport serve out"
    manifest = json.loads((tmp_path / "out/1/assets.extra/tfexport.json").read_text())
    assert manifest["verification"]["corpus"] == {"texts": 2, "sampled": 2}
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert not any(b"Zq7" in file.read_bytes() for file in files)


def test_the_context_window_bounds_a_row_and_its_cost(folder):
    whole, ours = InProcess(folder), InProcess(folder, context_window=100)
    # Keys and values in float32, for 2 layers and 2 heads of 8 features.
    per_token = 2 * 4 * 2 * 2 * 8
    assert [x.manifest.full_row.cache_bytes for x in (whole, ours)] == [
        1200 * per_token,
        100 * per_token,
    ]
    client = ours.client(errors="return")
    fits, long = client.generate_ids([[5] * 98, [5] * 101], max_new_tokens=9)
    assert (len(fits.token_ids), long.code) == (2, "prompt_too_long")
    assert ours.manifest.encoder.window == 100
    with pytest.raises(tfexport.InputError, match="at most 1200"):
        InProcess(folder, context_window=2000)
    with pytest.raises(tfexport.InputError, match="has none"):
        InProcess(folder, context_window=100, tokenizer_only=True)
