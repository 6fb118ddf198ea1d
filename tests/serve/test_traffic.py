"""Requests that meet in the graph's batches, on every engine."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

import tfexport
from tests.support.models import assert_greedy
from tfexport.client.runtime.protos import predict_request
from tfexport.format.payloads import request

END = 600


def test_rows_that_join_and_leave_get_the_models_own_tokens(server, tiny_model):
    random = np.random.default_rng(0)
    prompts = [random.integers(0, END, size).tolist() for size in [700, 1, 5, 40, 530, 2] * 4]

    def work(number):
        with tfexport.Client(server.grpc, retries=0) as client:
            return client.generate_ids([prompts[number]], max_new_tokens=(90, 3, 25)[number % 3])[0]

    with ThreadPoolExecutor(8) as pool:
        assert_greedy(tiny_model.backbone, prompts, list(pool.map(work, range(24))), [END])


def test_a_reply_is_what_it_would_be_alone(server):
    call = tfexport.Client(server.grpc, retries=0).model.transport.call
    requests = [
        (name, request(name, rows, max_new_tokens=len(rows[0])))
        for name in ("serving_default", "generate", "score", "embed", "inspect")
        for rows in (["Hi"], ["A far longer text than its neighbours. " * 3, b"\xff", "b"])
    ]
    requests += [("neighbours", request("neighbours", [ids])) for ids in ([5], [7, 5, 9])]
    alone = [call(*one) for one in requests]
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda one: call(*one), requests * 4))
    for got, wanted in zip(together, alone * 4, strict=True):
        for name, values in wanted.items():
            assert got[name].shape == values.shape
            if values.dtype.kind == "f":
                np.testing.assert_allclose(got[name], values, atol=1e-4)
            else:
                np.testing.assert_array_equal(got[name], values)


@pytest.mark.slow
def test_short_calls_and_hasty_callers_beside_a_long_generation(server):
    client, done = tfexport.Client(server.grpc, retries=0), threading.Event()
    (wanted,) = client.generate(["Hi"], max_new_tokens=3)

    def hasty():
        with tfexport.Client(server.grpc, timeout=0.02) as own:
            while not done.is_set():
                with suppress(tfexport.ServerError):
                    own.generate(["a"], max_new_tokens=1000)

    with ThreadPoolExecutor(2) as pool:
        pool.submit(hasty)
        try:
            long = pool.submit(client.generate_ids, [[5, 6]] * 16, max_new_tokens=1000)
            short = [client.generate(["Hi"], max_new_tokens=3)[0] for _ in range(4)]
            assert not long.done()
        finally:
            done.set()
    assert short == [wanted] * 4
    assert {len(row.token_ids) for row in long.result()} == {1000}


def test_a_flood_is_refused_and_those_let_in_are_answered(server):
    message = predict_request("generate_ids", request("generate_ids", [[5, 6]], max_new_tokens=60))
    message.model_spec.name = "tiny"
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        predict = PredictionServiceStub(channel).Predict.future
        calls = [predict(message, timeout=120) for _ in range(300)]
        assert {call.code().name for call in calls} == {"OK", "UNAVAILABLE"}
    replies = [call.result().outputs for call in calls if call.code().name == "OK"]
    assert len({tuple(reply["token_ids"].int_val) for reply in replies}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_the_client_splits_what_the_limits_refuse(server, protocol, monkeypatch):
    client = tfexport.Client(getattr(server, protocol), batch_size=5000)
    monkeypatch.setattr("tfexport.format.payloads.batches", lambda x, *_: [slice(0, len(x))])
    rows = ["a"] * 200 + ["\x01" * 20_000]
    assert client.model.transport.call("align", request("align", rows))["error"][-1]
    assert [len(row.student_ids) for row in client.align(rows)] == [1] * 200 + [20_000]
