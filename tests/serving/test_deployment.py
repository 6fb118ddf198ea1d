import json
import re
import subprocess
import sys

import kubernetes_validate
import pytest
import urllib3
import yaml
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
)
from tensorflow_serving.config import model_server_config_pb2

from tests.support import commands
from tfexport.server.engines import IMAGE

SERVING = commands.ROOT / "serving"
CONFIG = SERVING / "config"


def load(name):
    return yaml.safe_load((SERVING / name).read_text())


def test_the_model_config_parses():
    config = model_server_config_pb2.ModelServerConfig()
    (model,) = text_format.Parse(
        (CONFIG / "models.config").read_text(), config
    ).model_config_list.config
    assert (model.name, model.base_path) == ("model", "/models/model")


def test_the_monitoring_config_parses():
    """tensorflow-serving-api lacks this message; the data file holds its descriptor."""
    pool = descriptor_pool.DescriptorPool()
    schema = (commands.ROOT / "tests/data/tf_serving_configs.txtpb").read_text()
    pool.Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    descriptor = pool.FindMessageTypeByName("tensorflow.serving.MonitoringConfig")
    config = message_factory.GetMessageClass(descriptor)()
    assert text_format.Parse(
        (CONFIG / "monitoring.config").read_text(), config
    ).prometheus_config.enable


def test_nothing_that_we_ship_turns_server_batching_on():
    """With it, a request of the wrong rank beside good ones aborts TF-Serving."""
    files = [path for path in SERVING.rglob("*") if path.is_file()]
    lines = [line for path in files for line in path.read_text().splitlines()]
    assert not [x for x in lines if re.search("batching|pad_variable", x) and x[0] != "#"]


def test_the_dockerfile_and_compose_file_agree():
    dockerfile = (SERVING / "Dockerfile").read_text().replace("\\\n", "")
    service = load("compose.yaml")["services"]["model"]
    assert re.search("^FROM (.*)", dockerfile, re.M)[1] == service["image"] == IMAGE
    assert json.loads(re.search("^CMD (.*)", dockerfile, re.M)[1]) == service["command"]
    named = {flag.partition("=/config/")[2] for flag in service["command"]} - {""}
    assert named == {path.name for path in CONFIG.iterdir()}
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])


@pytest.mark.parametrize("name", ["deployment", "service", "autoscaler"])
def test_manifests_fit_the_kubernetes_schema(name):
    manifest = load(f"kubernetes/{name}.yaml")
    kubernetes_validate.validate(manifest, "1.32", strict=True)
    manifest["spec"]["unknown"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, "1.32", strict=True)


def test_the_probes_follow_the_model(server):
    (container,) = load("kubernetes/deployment.yaml")["spec"]["template"]["spec"]["containers"]
    (path,) = {
        container[f"{kind}Probe"]["httpGet"]["path"]
        for kind in ("startup", "readiness", "liveness")
    }
    url = f"http://127.0.0.1:{server.rest_port}{path}"
    assert urllib3.request("GET", url).status == 404
    assert urllib3.request("GET", url.replace("/model/", "/tiny/")).status == 200


@pytest.mark.slow
def test_the_grpc_example(server, tiny_client):
    script, rows = SERVING / "clients/grpc_client.py", ["Hello", "café 你好"]
    assert "tfexport" not in script.read_text()
    output = subprocess.check_output(
        [sys.executable, script, f"127.0.0.1:{server.port}", "tiny", *rows]
    )
    wanted = zip(tiny_client.tokenize(rows), tiny_client.serving_default(rows), strict=True)
    assert [json.loads(line) for line in output.splitlines()] == [
        {"token_ids": ids, "completion": made.completion} for ids, made in wanted
    ]


def test_the_curl_example(server, tiny_client):
    command = ["sh", SERVING / "clients/rest_client.sh", f"127.0.0.1:{server.rest_port}", "tiny"]
    output = subprocess.check_output(command, text=True)
    tokens, end = json.JSONDecoder().raw_decode(output)
    assert [tokens["predictions"][0]["token_ids"]] == tiny_client.tokenize(["Hello, world"])
    options = {"max_new_tokens": 8, "temperature": 0.8, "top_k": 40, "seed": 1}
    (wanted,) = tiny_client.generate(["Hello, my name is"], **options)
    assert json.loads(output[end:])["outputs"]["completion"] == [wanted.completion]
