"""A job's folder holds one job's records, and says what became of its rows."""

import datetime
import decimal
import json
import shutil

import datasets
import pytest

from tests.support.jobs import invoke, records, run, write_rows
from tfexport import Manifest
from tfexport.client.model import Model
from tfexport.data.jobs import staging
from tfexport.data.jobs.apply import SignatureWork
from tfexport.data.jobs.shards import Shard
from tfexport.data.readers.rows import Row


@pytest.fixture
def apply(stored, tmp_path):
    def arguments(signature, *flags, rows=("a b", "c", "d e")):
        dataset = tmp_path / "rows.txt"
        dataset.write_bytes(rows) if isinstance(rows, bytes) else write_rows(dataset, rows)
        model = stored / "classifier"
        return "apply", model, signature, "--dataset", dataset, "--out", tmp_path / "out", *flags

    return arguments


def test_a_second_job_is_refused_before_the_first_has_a_shard(apply, tmp_path, monkeypatch):
    work, second = SignatureWork.__call__, []

    def with_a_second_job(self, rows):
        monkeypatch.setattr(SignatureWork, "__call__", work)
        second.append(invoke(*apply("classify")))
        return work(self, rows)

    monkeypatch.setattr(SignatureWork, "__call__", with_a_second_job)
    assert run(*apply("tokenize"))["rows"] == 3
    assert second[0].exit_code == 2 and 'signature "tokenize", not "classify"' in second[0].output
    assert all("token_ids" in record for record in records(tmp_path / "out"))


def test_a_job_that_failed_before_its_first_shard_frees_the_folder(apply, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SignatureWork, "__call__", lambda *_: 1 / 0)
        assert invoke(*apply("tokenize")).exit_code == 1
    assert not list((tmp_path / "out").iterdir())
    assert run(*apply("classify"))["rows"] == 3


def test_another_export_under_the_same_number_stops_a_job(stored, embedded, tmp_path, monkeypatch):
    work, shards = SignatureWork.__call__, []

    def swapping_in_the_second_shard(self, rows):
        shards.append(rows)
        if len(shards) == 2:
            patch.setattr(Model, "manifest", lambda _: Manifest.read(stored / "chat/1"))
        return work(self, rows)

    dataset = write_rows(tmp_path / "a.txt", ["a", "b", "c"])
    command = "apply", embedded.grpc, "tokenize", "--dataset", dataset, "--shard-rows", 1
    with monkeypatch.context() as patch:
        patch.setattr(SignatureWork, "__call__", swapping_in_the_second_shard)
        result = invoke(*command, "--out", tmp_path / "out")
    assert result.exit_code == 1 and "is now another export" in result.output
    assert len(records(tmp_path / "out")) == 1
    assert run(*command, "--out", tmp_path / "out")["resumed"] == 1


@pytest.mark.parametrize("form", ["parquet", "jsonl", "tfrecord"])
def test_truncated_rows_are_counted_also_where_a_receipt_lacks_the_count(apply, tmp_path, form):
    command = apply("classify", "--format", form, rows=["a " * 3000, "b", "c " * 3000])
    assert "2 rows truncated" in invoke(*command).output
    (file,) = (tmp_path / "out/_receipts").iterdir()
    receipt = json.loads(file.read_text())
    del receipt["truncated"]
    file.write_text(json.dumps(receipt))
    assert run(*command)["truncated"] == 2


def test_a_job_in_which_every_row_failed_exits_1(apply):
    for flags in ((), ("--json",)):
        result = invoke(*apply("tokenize", "--encoding", "utf-8", *flags, rows=b"\xff\n\xfe\n"))
        assert result.exit_code == 1 and "invalid_row" in result.stdout


def test_a_job_that_stopped_at_a_bad_byte_goes_on_once_the_encoding_is_named(apply, tmp_path):
    rows = "café\n".encode() * 8 + b"\xff\nend\n"
    command = apply("tokenize", "--shard-rows", 2, rows=rows)
    result = invoke(*command)
    assert result.exit_code == 2 and "Line 9 of" in result.output
    assert "has changed since" in invoke(*command, "--encoding", "cp1252").output
    summary = run(*command, "--encoding", "utf-8")
    assert summary["resumed"] and (summary["rows"], summary["errors"]) == (10, {"invalid_row": 1})


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_datasets_opens_the_records(apply, tmp_path, form):
    run(*apply("tokenize", "--format", form))
    found = datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")
    assert found["train"].to_list() == records(tmp_path / "out")


def test_a_stored_job_that_read_a_folder_through_datasets_goes_on(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "home"))
    (data := tmp_path / "home/data").mkdir()
    shutil.copy("rows.txt", data / "train.txt")
    write_rows(data / "test.txt", ["held out"])
    job = json.loads((file := tmp_path / "home/stopped_job/_job.json").read_text())
    file.write_text(json.dumps(job | {"files and sizes": [["data", None]]}))
    command = "apply", "classifier", "classify", "--dataset", "data", "--shard-rows", 4
    summary = run(*command, "--out", "stopped_job")
    assert (summary["rows"], summary["resumed"]) == (10, 4)


def test_a_staged_shard_keeps_every_kind_of_value():
    values = {
        "when": datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        "day": datetime.date(2020, 1, 2),
        "price": decimal.Decimal("1.50"),
        "map": [("a", 1)],
        "others": [b"\xff", 10**30, None, True, 0.5, {"a": {1: "b"}}],
    }
    rows = [Row("Row 1", {"text": "\udcff"}, values, is_columnar=True), Row("Row 2", {}, {}, "Bad")]
    shard = Shard(1, 4, rows, "digest")
    assert staging.unpack_shard(staging.pack_shard(shard)) == shard
