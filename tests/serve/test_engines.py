"""What every engine must do. `server` is the embedded one, and TF-Serving where it is on PATH."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
import urllib3
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tfexport
from tests.support import texts
from tfexport.format.manifest import Manifest


@pytest.mark.slow
def test_parallel_clients_get_the_answers_they_would_get_alone(server, tiny_client):
    def answers(client, number):
        rows = [texts.real()[number][: 3 + number * 20 * row] for row in range(1 + number % 3)]
        ids = client.tokenize(rows)
        options = {"max_new_tokens": 2 + number, "temperature": number % 2, "seed": number}
        exact = [
            client.offsets(rows),
            client.align(rows),
            client.preprocess(rows),
            client.pieces(ids),
        ]
        exact += [client.detokenize(ids), client.generate(rows, **options)]
        exact += [ids, client.generate_ids(ids, **options)]
        return exact, [value for score in client.score_ids(ids) for value in score.logprobs]

    def work(number):
        with tfexport.Client((server.grpc, server.rest)[number % 2], retries=0) as client:
            if number:
                return [answers(client, number) for _ in range(3)]
            for _ in range(10):
                for method, row in [
                    (client.generate, b"\xff"),
                    (client.offsets, "a" * 30_000),
                    (client.detokenize, [-1]),
                ]:
                    with pytest.raises(tfexport.RowError):
                        method([row])

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(work, range(16)))
    for number in range(1, 16):
        exact, floats = answers(tiny_client, number)
        assert results[number] == [(exact, pytest.approx(floats, abs=1e-4))] * 3


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_verify_against_a_live_server(server, tiny_out, protocol, monkeypatch):
    monkeypatch.setattr("tfexport.exporting.verification.verify.find_drift", lambda *_: None)
    report = tfexport.verify(tiny_out, server=f"{getattr(server, protocol)}/versions/1")
    assert report.texts == report.manifest.verification.texts


@pytest.mark.slow
def test_verify_allows_a_gpus_rounding_only_when_told(embedded, tiny_out, monkeypatch):
    monkeypatch.setattr("tfexport.exporting.verification.verify.find_drift", lambda *_: None)

    def verify(error, gpu):
        def rounded(*arguments):
            reply = call(*arguments)
            return reply | ({"logprobs": reply["logprobs"] - error} if "logprobs" in reply else {})

        monkeypatch.setattr(client.model.transport, "call", rounded)
        return tfexport.verify(tiny_out, server=client, gpu=gpu)

    with tfexport.Client(embedded.grpc) as client:
        call = client.model.transport.call
        with pytest.raises(tfexport.VerificationError, match="If the server has a GPU, give --gpu"):
            verify(0.02, gpu=False)
        assert verify(0.02, gpu=True).texts
        with pytest.raises(tfexport.VerificationError, match=r"score|logprobs"):
            verify(0.5, gpu=True)
    with pytest.raises(tfexport.InputError, match="Give --server"):
        tfexport.verify(tiny_out, gpu=True)


def test_verify_names_the_version_that_the_server_has(embedded, tiny_copy):
    newer = shutil.copytree(tiny_copy / "1", tiny_copy / "2")
    replace(Manifest.read(newer), name="newer").write(newer)
    with pytest.raises(tfexport.VerificationError, match=r"with version 1 of .*, and not with 2"):
        tfexport.verify(tiny_copy, server=embedded.rest)
    shutil.rmtree(tiny_copy / "1")
    with pytest.raises(tfexport.VerificationError, match="answers with another export"):
        tfexport.verify(tiny_copy, server=embedded.grpc)


def test_the_wrong_rank_is_refused(server):
    url = f"http://127.0.0.1:{server.rest_port}/v1/models/tiny:predict"
    for text in ("a", [["a"], ["b"]]):
        body = json.dumps({"signature_name": "tokenize", "inputs": {"text": text}})
        assert urllib3.request("POST", url, body=body).status == 400


def test_health_and_metrics(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="PredictionService")
        )
    assert reply.status == reply.SERVING
    tfexport.Client(server.rest).tokenize(["a"])
    page = urllib3.request(
        "GET", f"http://127.0.0.1:{server.rest_port}/monitoring/prometheus/metrics"
    )
    assert ':tensorflow:serving:request_count{model_name="tiny",status="OK"}' in page.data.decode()


def test_a_deadline_ends_the_wait(server):
    for address in (server.grpc, server.rest):
        with pytest.raises(tfexport.ServerError) as failure:
            tfexport.Client(address, timeout=0.05).generate(
                ["a"] * 8, max_new_tokens=400, temperature=1
            )
        assert failure.value.code == "DEADLINE_EXCEEDED"
