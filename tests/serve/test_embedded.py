import gzip
import http.client
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tensorflow as tf
import urllib3
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import tfexport
from tests.support import commands
from tests.support.commands import until
from tfexport.client.runtime.session import ModelSession
from tfexport.errors import ServerError
from tfexport.format import payloads


@pytest.mark.slow
def test_swapping_versions_drops_no_request(toy_out, tmp_path):
    base, done = tmp_path / "toy", threading.Event()
    shutil.copytree(toy_out / "1", base / "1")
    with commands.serving(base, "--engine", "embedded") as server, ThreadPoolExecutor(4) as pool:
        url = f"http://127.0.0.1:{server.rest_port}/v1/models/toy"

        def version():
            reply = urllib3.request("POST", f"{url}:predict", json={"inputs": ["a"]}, retries=False)
            return reply.json()["outputs"]["version"][0]

        def states():
            rows = urllib3.request("GET", url).json()["model_version_status"]
            return {row["version"]: (row["state"], row["status"]["error_code"]) for row in rows}

        def call_until_done():
            return list(iter(lambda: None if done.is_set() else version(), None))

        calls = [pool.submit(call_until_done) for _ in range(4)]
        try:
            # Half copied, then whole.
            (base / "2").mkdir()
            until(lambda: states().get("2") == ("END", "UNKNOWN"))
            assert version() == 1
            shutil.copytree(toy_out / "2", base / "2", dirs_exist_ok=True)
            until(lambda: states() == {"1": ("END", "OK"), "2": ("AVAILABLE", "OK")})
            # It loads, but its warm-up fails.
            (shutil.copytree(toy_out / "1", base / "next") / "assets.extra").mkdir()
            (base / "next/assets.extra/tf_serving_warmup_requests").write_text("broken" * 9)
            (base / "next").rename(base / "3")
            until(lambda: states().get("3") == ("END", "UNKNOWN"))
            assert version() == 2
        finally:
            done.set()
        for seen in (call.result() for call in calls):
            assert seen == sorted(seen) and set(seen) == {1, 2}


def start_request(server, length):
    connection = http.client.HTTPConnection("127.0.0.1", server.rest_port, timeout=30)
    connection.putrequest("POST", "/v1/models/tiny:predict")
    connection.putheader("Content-Length", length)
    connection.endheaders()
    return connection


def test_oversized_requests_are_refused(embedded):
    assert start_request(embedded, 2**30).getresponse().status == 413
    url = f"http://127.0.0.1:{embedded.rest_port}/v1/models/tiny:predict"
    for size, status in ((10, 200), (2**27, 413)):
        body = gzip.compress(json.dumps({"inputs": ["a" * size]}).encode(), 1)
        assert (
            urllib3.request("POST", url, body=body, headers={"Content-Encoding": "gzip"}).status
            == status
        )

    with pytest.raises(ServerError, match="RESOURCE_EXHAUSTED"):
        tfexport.Client(embedded.grpc).tokenize(["a" * 2**27])
    # One value, repeated to fill a huge shape.
    request = predict_pb2.PredictRequest(model_spec={"name": "tiny"})
    request.inputs["text"].dtype = "DT_STRING"
    request.inputs["text"].tensor_shape.dim.add(size=2**40)
    with grpc.insecure_channel(f"127.0.0.1:{embedded.port}") as channel:
        future = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict.future(request)
        assert future.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_overload_is_refused_and_then_retried(embedded, tiny_client):
    def is_busy(address):
        try:
            return not tfexport.Client(address, retries=0).tokenize(["a"])
        except ServerError as error:
            return error.code == "UNAVAILABLE" and "queue is full" in error.message

    with ExitStack() as held, ThreadPoolExecutor() as pool:
        # Each holds a slot while its body is awaited.
        for _ in range(80):
            held.callback(start_request(embedded, 10).close)
        until(lambda: is_busy(embedded.rest))
        assert is_busy(embedded.grpc)
        assert "tokenize" in tfexport.Client(embedded.grpc, retries=0).signatures()
        clients = [
            tfexport.Client(address, retries=20) for address in (embedded.grpc, embedded.rest)
        ]
        waiting = [pool.submit(client.tokenize, ["a"]) for client in clients]
        time.sleep(0.3)
        held.close()
        assert [one.result() for one in waiting] == [tiny_client.tokenize(["a"])] * 2


def test_a_deadline_stops_the_graph(tiny_client):
    tiny_client.generate(["a"], max_new_tokens=1)
    request = payloads.request("generate", ["a"] * 64, max_new_tokens=1000)
    with pytest.raises(ServerError) as failure:
        tiny_client.model.transport._model.call("generate", request, timeout=0.01)
    assert failure.value.code == "DEADLINE_EXCEEDED"


@pytest.mark.parametrize(
    "body",
    [
        "[" * 100_000,
        '{"inputs": ' + "[" * 100 + "]" * 100 + "}",
        '{"inputs": ["\\ud800"]}',
        '{"inputs": ["a", ["b"]]}',
        '{"inputs": [{"b64": "é"}]}',
        '{"inputs": ["a"], "signature_name": 1}',
        '{"instances": {"text": "a"}}',
        '{"inputs": {}, "signature_name": "__saved_model_init_op"}',
    ],
    ids=range(8),
)
def test_malformed_bodies(embedded, body):
    reply = urllib3.request(
        "POST", f"http://127.0.0.1:{embedded.rest_port}/v1/models/tiny:predict", body=body
    )
    assert (reply.status, list(reply.json())) == (400, ["error"])


def test_an_error_that_quotes_bytes_is_a_server_error(tmp_path):
    cut = tf.function(lambda text: {"rest": tf.strings.substr(text, 9, 1)})
    graph = cut.get_concrete_function(tf.TensorSpec([None], tf.string))
    tf.saved_model.save(tf.Module(), tmp_path, graph)
    with pytest.raises(ServerError, match=r"out of range.*xc4"):
        ModelSession(tmp_path).call("serving_default", {"text": np.array([b"\xc4"], object)})
