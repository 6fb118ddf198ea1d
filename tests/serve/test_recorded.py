"""The embedded server against the recorded replies of TF-Serving 2.20.0."""

import json

import grpc
import pytest
import urllib3
from google.protobuf import json_format
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tests.support import commands

LINES = (commands.ROOT / "tests/fixtures/tf_serving_replies.jsonl").read_text("utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]
METHODS = {
    "Predict": (prediction_service_pb2_grpc.PredictionServiceStub, predict_pb2.PredictRequest),
    "GetModelMetadata": (
        prediction_service_pb2_grpc.PredictionServiceStub,
        get_model_metadata_pb2.GetModelMetadataRequest,
    ),
    "GetModelStatus": (
        model_service_pb2_grpc.ModelServiceStub,
        get_model_status_pb2.GetModelStatusRequest,
    ),
}


def cases(api):
    return pytest.mark.parametrize(
        "case", [c for c in CASES if c["api"] == api], ids=lambda c: c["name"]
    )


@pytest.fixture(scope="module")
def toy(toy_out):
    with commands.serving(toy_out, "--engine", "embedded", "--label", "stable=1") as server:
        yield server


def parsed(text):
    # NaN must equal NaN, and 1.0 must not equal 1 or true.
    return json.dumps(json.loads(text), sort_keys=True)


@cases("rest")
def test_rest(toy, case):
    url = f"http://127.0.0.1:{toy.rest_port}{case['path']}"
    reply = urllib3.request(case["method"], url, body=case["body"])
    assert reply.status == case["status"]
    if "reply_hex" in case:
        # TF-Serving sends these bytes raw, which is not JSON.
        data = {"b64": "8J8="}
        assert json.loads(reply.data.decode()) == {
            "predictions": [{"text": data, "text_bytes": data}]
        }
    elif reply.status == 200:
        assert parsed(reply.data) == parsed(case["reply"])
    elif case["path"].startswith("/v1/"):
        assert list(reply.json()) == ["error"]


@cases("grpc")
def test_grpc(toy, case):
    stub, request = METHODS[case["method"]]
    with grpc.insecure_channel(f"127.0.0.1:{toy.port}") as channel:
        future = getattr(stub(channel), case["method"]).future(
            json_format.ParseDict(case["request"], request())
        )
        assert future.code().name == case["code"]
        if case["code"] == "OK":
            got = json_format.MessageToDict(future.result(), preserving_proto_field_name=True)
            assert got == case["reply"]
