"""An export of each released format must open for ever. The archives are never made again."""

import json
import shutil
import tarfile

import pytest

import tfexport
from tests.support import commands, jobs
from tfexport.exporting.verification.verify import check_signatures
from tfexport.format.manifest import FORMAT_VERSION, Manifest
from tfexport.sources.references.expected import Expected

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_old_export_opens_whole(tmp_path, version):
    with tarfile.open(commands.ROOT / f"tests/fixtures/format_{version}.tar.xz") as archive:
        archive.extractall(out := tmp_path / 'it\'s "old" 旧', filter="data")
    assert "GPT2Backbone" in commands.succeed("show", out).stdout
    stored = json.loads((out / "1/assets.extra/reference/expected.json").read_text())
    with commands.serving(out) as server:
        report = tfexport.verify(out, server=server.grpc)
        assert report.manifest.format_version == version and len(report.manifest.signatures) == 16
        assert tfexport.Client(server.rest).tokenize(stored["texts"]) == stored["ids"]
    assert tfexport.Client(out).detokenize([stored["ids"][0]]) == stored["texts"][:1]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("chat", "generate"),
        ("classifier", "classify"),
        ("embedder", "encode"),
        ("tagger", "tag"),
        ("predictor", "predict"),
    ],
)
def test_each_kind_of_stored_model_gives_its_stored_answers(stored, name, task):
    manifest, expected = Manifest.read(folder := stored / name / "1"), Expected.read(folder)
    assert manifest.task == task and task in jobs.invoke("show", stored / name).stdout
    with tfexport.Client(stored / name) as client:
        check_signatures(client.model.transport, manifest, expected, None)
        assert len(client.serving_default(["a b", "c"])) == 2
        if manifest.chat:
            messages = [{"role": "user", "content": "Hello"}]
            (reply,) = client.chat([messages], max_new_tokens=8)
            assert "".join(client.stream(messages, max_new_tokens=8)) == reply.completion
        if task == "tag":
            assert len(client.entities(["a b"])) == 1


def test_a_stored_job_goes_on_where_it_stopped(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "home"))
    wanted, kept = jobs.records("finished_job"), jobs.records("stopped_job")
    assert (len(kept), len(wanted)) == (4, 10)
    command = "apply", "classifier", "classify", "--dataset", "rows.txt", "--shard-rows", 4
    for out in ("stopped_job", "finished_job"):
        jobs.run(*command, "--out", out)
        found = jobs.records(out)
        assert found[:4] == kept and [row.keys() for row in found] == [x.keys() for x in wanted]
        for row, old in zip(found, wanted, strict=True):
            assert (row["row"], row["label"]) == (old["row"], old["label"])
            assert row["logits"] == pytest.approx(old["logits"], abs=1e-4)
