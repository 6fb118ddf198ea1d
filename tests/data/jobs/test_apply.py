import json
import shutil

import fsspec
import numpy as np
import pytest
import tensorflow as tf
from pyarrow import parquet

from tests.support import texts, tiny
from tests.support.jobs import invoke, records, run, write_rows
from tests.support.models import log_probabilities
from tfexport.data.jobs import formats
from tfexport.data.jobs.unpadding import columns_of
from tfexport.format import payloads
from tfexport.format.signatures import SIGNATURES

TEXTS = [line for line in texts.prose()[:4000].splitlines() if line.strip()][:30]


@pytest.fixture
def corpus(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [{"id": i, "text": x} for i, x in enumerate(TEXTS)])


@pytest.fixture
def apply(embedded, corpus, tmp_path):
    def arguments(signature, *flags, dataset=corpus, target=embedded.grpc, out="out"):
        return "apply", target, signature, "--dataset", dataset, "--out", tmp_path / out, *flags

    return arguments


@pytest.mark.parametrize("form", ["parquet", "jsonl", "tfrecord"])
def test_each_format_holds_the_tokenizers_ids(apply, corpus, tmp_path, form):
    summary = run(*apply("tokenize", "--format", form, "--keep", "id", "--shard-rows", 8))
    assert (summary["rows"], summary["shards"], summary["errors"]) == (30, 4, {})
    wanted = tiny.tokenizer()(TEXTS)
    if form == "tfrecord":
        files = sorted(map(str, tmp_path.glob("out/*.tfrecord")))
        found = [
            tf.train.Example.FromString(x.numpy()).features.feature
            for x in tf.data.TFRecordDataset(files)
        ]
        assert [list(x["token_ids"].int64_list.value) for x in found] == wanted
        assert [x["id"].int64_list.value[0] for x in found] == list(range(30))
        return
    assert records(tmp_path / "out") == [
        {"file": str(corpus), "row": i, "id": i, "length": len(ids), "token_ids": ids, "error": ""}
        for i, ids in enumerate(wanted)
    ]


def test_a_bad_row_is_a_record_and_a_blank_one_a_notice(apply, tmp_path):
    rows = ['{"text": "a", "id": 1}', "{broken", {"text": 7, "id": 2}, {"text": " "}]
    rows += [
        {"text": "a" * 20_001},
        {"body": "b"},
        {"text": "b", "id": "007"},
        {"text": "c", "id": 4},
    ]
    dataset = write_rows(tmp_path / "bad.jsonl", rows)
    summary = run(*apply("offsets", "--keep", "id", "--shard-rows", 2, dataset=dataset))
    assert summary["errors"] == {"invalid_row": 4, "text_too_long": 1}
    assert "Line 2 of" in summary["examples"]["invalid_row"] and "1 row" in summary["notices"][0]
    found = records(tmp_path / "out")
    assert [x["row"] for x in found] == list(range(7))
    assert [x["id"] for x in found] == [1, None, 2, None, None, None, 4]
    assert [bool(x["error"]) for x in found] == [False, *[True] * 5, False]
    assert [x["end"] for x in found] == [[1], [], [], [], [], [1], [1]]


def test_one_jobs_records_are_the_next_ones_dataset(apply, embedded, tiny_model, tmp_path):
    run(*apply("tokenize", "--limit", 5))
    run(*apply("top_logprobs", "--k", 2, dataset=tmp_path / "out", target=embedded.rest, out="top"))
    rows = tiny.tokenizer()(TEXTS[:5])
    tables = log_probabilities(tiny_model.backbone, rows)
    for record, ids, table in zip(records(tmp_path / "top"), rows, tables, strict=True):
        assert record["top_ids"][1:] == np.argsort(-table[: len(ids) - 1])[:, :2].tolist()
    run(*apply("detokenize", dataset=tmp_path / "out/*.parquet", out="text"))
    assert [x["text"] for x in records(tmp_path / "text")] == TEXTS[:5]


def test_a_row_that_lacks_a_further_input_is_an_error(apply, tmp_path):
    dataset = write_rows(tmp_path / "a.jsonl", [{"text": "a", "end": "."}, {"text": "b"}])
    run(*apply("generate", "--max-new-tokens", 1, "--input-column", "stop=end", dataset=dataset))
    good, bad = records(tmp_path / "out")
    assert good["error"] == "" and "has no 'end'" in bad["error"]


def test_options_come_from_flags_and_from_columns(apply, embedded, tiny_client, tmp_path):
    (dataset := tmp_path / "a.csv").write_text("text;n\nThe fox;3\nA;9\nSome dog;x\n")
    flags = "--temperature", 1, "--seed", 4, "--input-column", "max_new_tokens=n"
    flags += "--stop", "\0a", "--stop", "\0b"
    run(*apply("generate", *flags, dataset=dataset))
    wanted = tiny_client.generate(["The fox", "A"], temperature=1, seed=4, max_new_tokens=[3, 9])
    *good, bad = records(tmp_path / "out")
    assert [x["token_ids"] for x in good] == [x.token_ids for x in wanted]
    assert "Line 4 of" in bad["error"] and bad["finish_reason"] == "error"


def test_every_signature_runs(apply, embedded, tiny_client, tmp_path):
    rows = [
        {"text": x, "token_ids": i, "student_ids": i, "teacher_ids": i}
        for x, i in [("A fox", [7, 8]), ("", None), (3, "x")]
    ]
    dataset = write_rows(tmp_path / "all.jsonl", rows)
    for name in tiny_client.signatures():
        for protocol in "grpc", "rest":
            target, out = getattr(embedded, protocol), f"{name}-{protocol}"
            flags = ("--max-new-tokens", 2) * name.startswith("generate")
            run(*apply(name, *flags, "--shard-rows", 1, dataset=dataset, target=target, out=out))
            assert [bool(x["error"]) for x in records(tmp_path / out)] == [False, True]
        schemas = [parquet.read_schema(file) for file in tmp_path.glob(f"{name}-*/*.parquet")]
        assert len(schemas) == 4 and all(x == schemas[0] for x in schemas), name


def test_masks_and_their_tokens_lose_their_padding():
    table = np.arange(20, dtype=np.int32).reshape(2, 2, 5)
    reply = {"top_ids": table, "mask_count": np.array([1, 2]), "error": payloads.strings(["", ""])}
    assert columns_of(SIGNATURES["fill_mask"], {}, reply)["top_ids"].to_pylist() == [
        table[0, :1].tolist(),
        table[1].tolist(),
    ]


def test_a_job_that_died_in_a_shard_goes_on_with_each_row_once(apply, tmp_path, monkeypatch):
    write, written = formats.WRITERS["parquet"], []

    def dies(table, file):
        if len(written) == 2:
            file.write_bytes(b"PAR1 half")
            raise OSError(28, "No space left on device")
        written.append(write(table, file))

    with monkeypatch.context() as patch:
        patch.setitem(formats.WRITERS, "parquet", dies)
        assert "No space left" in invoke(*apply("tokenize", "--shard-rows", 4)).output
    assert len(records(tmp_path / "out")) == 8
    assert run(*apply("tokenize", "--shard-rows", 4))["resumed"] == 8
    assert [x["token_ids"] for x in records(tmp_path / "out")] == tiny.tokenizer()(TEXTS)
    assert not (tmp_path / "out/_scratch").exists()


def test_a_folder_takes_no_other_model_options_or_rows(
    apply, corpus, tiny_out, tiny_copy, tmp_path
):
    tiny_copy = tiny_copy.rename(tmp_path / "copy")
    flags = "--limit", 3, "--max-new-tokens", 2
    run(*apply("generate", *flags))
    before = records(tmp_path / "out")
    # The same version is the same wherever it is kept.
    assert run(*apply("generate", *flags, target=tiny_out))["resumed"] == 3
    manifest = json.loads((file := tiny_copy / "1/assets.extra/tfexport.json").read_text())
    file.write_text(json.dumps(manifest | {"files": {"saved_model.pb": "0"}}))
    for arguments, message in [
        (apply("generate", *flags, target=tiny_copy), "the model version"),
        (apply("generate", *flags, "--seed", 1), "the option seed -1, not 1"),
        (apply("generate", *flags, "--format", "jsonl"), 'the format "parquet", not "jsonl"'),
        (apply("generate", *flags, out="."), "holds the dataset"),
    ]:
        result = invoke(*arguments)
        assert result.exit_code == 2 and message in result.output
    corpus.write_text(corpus.read_text().replace(TEXTS[2], TEXTS[2].swapcase()))
    assert "has changed since" in invoke(*apply("generate", *flags)).output
    assert records(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("classify",), "has no signature classify"),
        (("tokenize", "--seed", 1), "no option or further input seed"),
        (("tokenize", "--kep", "id"), "There is no option --kep"),
        (("tokenize", "b.jsonl"), "Put a glob in quotes"),
        (("tokenize", "--keep", "title"), "no column 'title'. Its columns are 'id', 'text'"),
        (("detokenize", "--keep", "text", "--column", "id"), "a text of their own"),
        (("score_ids",), "no column 'token_ids'"),
        (("generate", "--chat"), "a model with a chat template"),
    ],
)
def test_a_wrong_command_says_why(apply, arguments, message):
    result = invoke(*apply(*arguments))
    assert result.exit_code == 2 and message in result.output


def test_rows_of_like_length_share_a_batch(apply, tmp_path, monkeypatch):
    dataset, batches, request = (
        write_rows(tmp_path / "a.txt", ["a", "b " * 20] * 32),
        [],
        payloads.request,
    )
    monkeypatch.setattr(
        payloads,
        "request",
        lambda name, rows, **x: (batches.append(set(rows)), request(name, rows, **x))[1],
    )
    run(*apply("score", dataset=dataset))
    # An empty text asks for the manifest.
    assert [x for x in batches if x != {""}] == [{"a"}, {"b " * 20}]


@pytest.mark.slow
def test_all_may_be_on_another_file_system(corpus, tiny_out, tmp_path):
    files = fsspec.filesystem("memory")
    files.put(str(shutil.copytree(tiny_out, tmp_path / "model")), "/job/model", recursive=True)
    files.put_file(str(corpus), "/job/rows.jsonl")
    run(
        "apply",
        "memory://job/model",
        "tokenize",
        "--dataset",
        "memory://job/*.jsonl",
        "--out",
        "memory://job/out",
    )
    found = parquet.read_table("/job/out", filesystem=files)
    assert found["token_ids"].to_pylist() == tiny.tokenizer()(TEXTS)
    files.rm("/job", recursive=True)
