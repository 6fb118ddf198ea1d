"""Whole exports of classifiers and a decoder, called as their users call them."""

import json
from dataclasses import replace

import keras
import numpy as np
import pytest
import urllib3

import tfexport
from tests.support import bad_requests, commands, encoders
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tfexport.errors import InputError, RowError, VerificationError
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.verification.verify import checks_of
from tfexport.format import payloads
from tfexport.format.limits import Limits
from tfexport.format.manifest import Manifest
from tfexport.sources.references.expected import Expected

pytestmark = pytest.mark.slow

TEXTS = ["A very good film.", "bad", "", "one [PAD] two ☃", "very " * 40]


@pytest.fixture(scope="module")
def task():
    keras.utils.set_random_seed(0)
    model = encoders.classifier()
    model.compile(keras.optimizers.SGD(0.1), jit_compile=False, run_eagerly=True)
    model.fit(["good film", "bad film"], [2, 0], batch_size=2, shuffle=False, verbose=0)
    return model


@pytest.fixture(scope="module")
def report(task, once):
    def make(home):
        task.save_to_preset(home / "tuned")
        return tfexport.export(
            home / "tuned", home / "out", teacher_match="preset", max_text_bytes=2000
        )

    return once("classifier", make)


@pytest.fixture(scope="module", params=commands.ENGINES)
def served(request, report):
    with commands.serving(report.path.parent, "--engine", request.param, "--name", "m") as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    with tfexport.Client(served.grpc) as opened:
        yield opened


def means(backbone, x):
    hidden = backbone(x)
    hidden = np.asarray(hidden["sequence_output"] if isinstance(hidden, dict) else hidden)
    rows = [own[mask] for own, mask in zip(hidden, np.asarray(x["padding_mask"]), strict=True)]
    return hidden, np.array([row.mean(0) for row in rows])


def test_a_saved_classifier(task, report, client):
    assert not any("untrained" in warning for warning in report.warnings)
    seconds = TEXTS[::-1]
    for got, given in (
        (client.classify(TEXTS), TEXTS),
        (client.serving_default(TEXTS), TEXTS),
        (client.classify_pair(TEXTS, seconds), (TEXTS, seconds)),
    ):
        logits = np.asarray(task(task.preprocessor(x=given)))
        assert_close([row.logits for row in got], logits)
        assert_close([row.probabilities for row in got], keras.ops.softmax(logits))
        assert [(r.label_id, r.label) for r in got] == [(i, str(i)) for i in logits.argmax(1)]
        assert got[-1].truncated and not got[1].truncated
    with pytest.raises(InputError, match="one for each of 5 rows"):
        client.classify_pair(TEXTS, ["a"])


def test_embeddings(task, client):
    x = task.preprocessor([*TEXTS, "[UNK]"])
    hidden, wanted = means(task.backbone, x)
    for rows in (client.embed(TEXTS), inspected := client.inspect(TEXTS)):
        assert_close([row.embedding for row in rows], wanted[:-1])
        distances = np.linalg.norm(wanted[:-1] - wanted[-1], axis=1)
        assert_close([row.distance_from_unknown for row in rows], distances)
        assert [row.truncated for row in rows] == [False] * 4 + [True]
    for row, ids, states in zip(inspected, np.asarray(x["token_ids"]), hidden, strict=False):
        assert row.token_ids == np.trim_zeros(ids, "b").tolist()
        assert_close(row.token_embeddings, states[: len(row.token_ids)])


def test_a_decoder(tiny_model, tiny_client):
    texts = [*TEXTS, "<|endoftext|>"]
    wanted = means(tiny_model.backbone, tiny_model.preprocessor(texts)[0])[1]
    rows = tiny_client.embed(texts)
    assert_close([row.embedding for row in rows], wanted)
    assert_close(
        [r.distance_from_unknown for r in rows], np.linalg.norm(wanted - wanted[-1], axis=1)
    )
    assert rows[4].truncated and rows[4].sentence_embedding is None
    with pytest.raises(InputError, match="no signature classify"):
        tiny_client.classify(["a"])


@pytest.mark.parametrize("signature", ["embed", "inspect", "classify", "classify_pair"])
def test_a_bad_row_is_blank_and_spares_its_neighbours(served, client, signature):
    def call(texts):
        request = payloads.request(signature, texts, text_pair="film")
        return client.model.transport.call(signature, request)

    reply, alone = call([b"\xff", "good film", "x" * 2001]), call(["good film"])
    codes = [error.partition(b":")[0] for error in reply["error"]]
    assert codes == [b"invalid_utf8", b"", b"text_too_long"]
    for name in reply.keys() - {"error"}:
        assert not any(np.any(row) for row in reply[name][[0, 2]]), name
        if name != "label":
            assert_close(reply[name][1], alone[name][0])
    for texts in [b"\xff"], []:
        assert {len(values) for values in call(texts).values()} == {len(texts)}


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
@pytest.mark.parametrize("signature", ["classify", "classify_pair"])
def test_bad_requests(served, protocol, signature):
    with tfexport.Client(getattr(served, protocol), retries=0) as client:
        bad_requests.check(client, signature)


def test_row_errors(client):
    with pytest.raises(RowError, match="Row 1: invalid_utf8"):
        client.classify_pair(["a", "b"], ["c", b"\xff"])
    with pytest.raises(RowError, match="Row 1: invalid_id"):
        client.neighbours([[5], [len(encoders.VOCABULARY)]])
    assert [len(row.neighbour_ids) for row in client.neighbours([[], [5, 6]])] == [0, 2]


def test_outputs_are_bounded(task):
    ours = InProcess(task, limits=Limits(100, 200))
    reply = ours.ask("inspect", ["good", "good film"])
    assert [error[:16] for error in reply["error"]] == [b"", b"output_too_large"]
    assert reply["token_embeddings"].shape == (2, 3, 32)
    reply = ours.ask("embed", ["good"] * 7)
    assert all(reply["error"]) and reply["embedding"].size == 0


@pytest.mark.parametrize(
    ("signature", "output"),
    [
        ("serving_default", "probabilities"),
        ("embed", "embedding"),
        ("embed", "distance_from_unknown"),
        ("inspect", "token_embeddings"),
        ("inspect", "token_ids"),
        ("classify", "label_id"),
        ("classify", "truncated"),
        ("classify_pair", "probabilities"),
        ("neighbours", "similarity"),
        ("neighbours", "neighbour_ids"),
    ],
)
def test_verification_sees_a_small_difference(report, client, signature, output):
    class Tampered:
        def call(self, name, tensors):
            reply = client.model.transport.call(name, tensors)
            values = reply[output]
            changed = values + 0.002 if values.dtype.kind == "f" else (values + 1) % 2
            return reply | {output: changed.astype(values.dtype)}

    stored = report.manifest, Expected.read(report.path)
    check = checks_of(report.manifest)[signature]
    check(CheckRun(client.model.transport, *stored))
    with pytest.raises(VerificationError, match=f"{signature}.* differs from its reference"):
        check(CheckRun(Tampered(), *stored))


def test_a_manifest_from_before_encoders(report):
    content = json.loads(report.manifest.to_json())
    del content["encoder"], content["classifier"]
    wanted = replace(report.manifest, encoder=None, classifier=None)
    assert Manifest.from_json(json.dumps(content), "it") == wanted


def test_rest_and_the_commands(report, served, client):
    wanted = client.classify_pair(["good", "bad"], ["film", "film"])
    rows = [{"text": "good", "text_pair": "film"}, {"text": "bad", "text_pair": "film"}]
    body = {"signature_name": "classify_pair", "instances": rows}
    url = f"http://127.0.0.1:{served.rest_port}/v1/models/m:predict"
    by_rows = urllib3.request("POST", url, json=body).json()["predictions"]
    flags = "good", "bad", "--text-pair", "film", "--json"
    called = json.loads(commands.succeed("call", served.rest, "classify_pair", *flags).stdout)
    for got in (by_rows, called):
        assert [row["label"] for row in got] == [row.label for row in wanted]
        assert_close([row["probabilities"] for row in got], [r.probabilities for r in wanted])

    refused = commands.run("call", served.rest, "classify_pair", "good")
    assert refused.returncode == 2 and "needs --text-pair" in refused.stderr
    assert "0, 1, 2 (softmax)" in commands.succeed("show", served.rest).stdout
    found = json.loads(commands.succeed("inspect", served.rest, "good", "☃", "--json").stdout)
    assert [word["flags"] for word in found["words"]] == [[], ["unknown"]]
    assert_close(found["words"][0]["embedding"], client.embed(["good"])[0].embedding)
    assert tfexport.verify(report.path, server=served.grpc).manifest == report.manifest
