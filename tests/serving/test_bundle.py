"""`tfexport bundle`, and `serving/`, which is its output for GPT-2."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata

import grpc
import kubernetes_validate
import pytest
import urllib3
import yaml
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tensorflow_serving.config import model_server_config_pb2

import tfexport
from tests.support import commands
from tfexport.server.config import IMAGE


@pytest.fixture(scope="module")
def bundle(tiny_out, tmp_path_factory):
    """Of two models: one with three versions, and one with a name that YAML would misread."""
    home = tmp_path_factory.mktemp("bundle")
    for number in (1, 2, 3):
        shutil.copytree(tiny_out / "1", home / f"my model's/{number}")
    names = "--name", "7_Up.x", "--name", "true"
    commands.succeed("bundle", home / "my model's", tiny_out, home / "deploy", *names)
    return home / "deploy"


def entrypoint(bundle):
    dockerfile = (bundle / "Dockerfile").read_text().replace("\\\n", "")
    return json.loads(re.search("^ENTRYPOINT (.*)", dockerfile, re.M)[1])


def container(bundle):
    deployment = yaml.safe_load((bundle / "kubernetes/deployment.yaml").read_text())
    return deployment["spec"]["template"]["spec"]["containers"][0]


def test_the_image_has_just_the_versions_being_served(bundle):
    dockerfile = (bundle / "Dockerfile").read_text()
    assert re.search("^FROM (.*)", dockerfile, re.M)[1] == IMAGE
    copied = re.findall(r"^COPY \S+ (\S+) /\1$", dockerfile, re.M)
    assert copied == ["models/7_Up.x/3", "models/true/1", "config"]
    assert sorted(str(x.relative_to(bundle)) for x in bundle.glob("models/*/*")) == copied[:2]
    config = model_server_config_pb2.ModelServerConfig()
    text_format.Parse((bundle / "config/models.config").read_text(), config)
    assert [
        (x.name, x.base_path, x.model_version_policy.specific.versions[:])
        for x in config.model_config_list.config
    ] == [("7_Up.x", "/models/7_Up.x", [3]), ("true", "/models/true", [1])]
    # With server batching, a request of the wrong rank beside good ones aborts TF-Serving.
    assert not [flag for flag in entrypoint(bundle) if "batching" in flag]
    (service,) = yaml.safe_load((bundle / "compose.yaml").read_text())["services"].values()
    assert service["image"] == container(bundle)["image"] == "model-7-up-x-true:3-1"
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])


def test_the_monitoring_config_parses(bundle):
    """tensorflow-serving-api lacks this message; the data file holds its descriptor."""
    pool = descriptor_pool.DescriptorPool()
    schema = (commands.ROOT / "tests/data/tf_serving_configs.txtpb").read_text()
    pool.Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    descriptor = pool.FindMessageTypeByName("tensorflow.serving.MonitoringConfig")
    config = message_factory.GetMessageClass(descriptor)()
    text = (bundle / "config/monitoring.config").read_text()
    assert text_format.Parse(text, config).prometheus_config.enable


@pytest.mark.parametrize("name", ["deployment", "service", "autoscaler"])
def test_manifests_fit_the_kubernetes_schema(bundle, name):
    manifest = yaml.safe_load((bundle / f"kubernetes/{name}.yaml").read_text())
    kubernetes_validate.validate(manifest, "1.32", strict=True)
    assert "replicas" not in manifest["spec"]
    manifest["spec"]["unknown"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, "1.32", strict=True)


def test_nothing_is_overwritten_unasked(tiny_copy, tmp_path):
    commands.succeed("bundle", tiny_copy, folder := tmp_path / "deploy")
    (folder / "compose.yaml").write_text("mine")
    for arguments, message in [
        ([tiny_copy, folder], "would overwrite compose.yaml"),
        ([folder, tiny_copy], "holds no numbered version"),
        ([tiny_copy, tiny_copy], "is an export. End the command with a folder"),
    ]:
        result = commands.run("bundle", *arguments)
        assert result.returncode == 2 and message in result.stderr
    assert (folder / "compose.yaml").read_text() == "mine"
    commands.succeed("bundle", tiny_copy, folder, "--force")
    (tiny_copy / "1/saved_model.pb").unlink()
    assert "is damaged: saved_model.pb" in commands.run("bundle", tiny_copy, tmp_path / "b").stderr


def test_serving_is_the_bundle_for_gpt2(gpt2_export, tmp_path):
    commands.succeed("bundle", gpt2_export.out, tmp_path)
    shutil.rmtree(tmp_path / "models")
    for file in (path for path in tmp_path.rglob("*") if path.is_file()):
        kept = commands.ROOT / "serving" / file.relative_to(tmp_path)
        assert kept.read_text() == file.read_text(), "Run: tfexport bundle out serving --force"


@pytest.mark.slow
def test_a_stop_waits_for_the_work_in_hand(bundle, tmp_path):
    work = (
        "import time\nprint(flush=True)\nwhile time.process_time() < 2.5: pass\n"
        "print('done', flush=True)\ntime.sleep(99)"
    )
    command = ["sh", bundle / "config/start.sh", sys.executable, "-c", work]
    env = os.environ | {"DRAIN_DELAY_SECONDS": "0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stdout.read()) == (0, "done\n")


@pytest.mark.slow
@pytest.mark.tf_serving
def test_the_command_line_and_the_probes_on_tf_serving(bundle, tmp_path, tiny_client):
    config = shutil.copytree(bundle / "config", tmp_path / "config")
    models = config / "models.config"
    models.write_text(models.read_text().replace('"/models/', f'"{bundle}/models/'))
    port, rest = commands.free_ports()
    command = [
        word.replace("/config/", f"{config}/").replace("8500", str(port)).replace("8501", str(rest))
        for word in entrypoint(bundle) + container(bundle)["args"]
    ]
    url = f"http://127.0.0.1:{rest}{container(bundle)['startupProbe']['httpGet']['path']}"
    with commands.stopped_afterwards(subprocess.Popen(command)) as process:
        retries = urllib3.Retry(600, backoff_factor=0.2, backoff_max=0.2)
        assert urllib3.request("GET", url, retries=retries).status == 200
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        process.terminate()
        time.sleep(1)
        for name in ("7_Up.x", "true"):
            made = tfexport.Client(f"grpc://127.0.0.1:{port}/{name}", retries=0).generate(["Hi"])
            assert made == tiny_client.generate(["Hi"])
        assert process.wait(60) == 0


def test_the_gateways_image_needs_only_what_it_installs(tiny_out, embedded, tmp_path):
    commands.succeed("bundle", tiny_out, tmp_path, "--gateway", "--name", "tiny")
    for name in ("deployment", "service"):
        manifest = yaml.safe_load((tmp_path / f"kubernetes/{name}.yaml").read_text())
        kubernetes_validate.validate(manifest, "1.32", strict=True)
    services = yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]
    assert all(port.startswith("127.0.0.1:") for port in services["tiny-gateway"]["ports"])
    wanted = re.findall(r'"([\w-]+)==', (tmp_path / "gateway/Dockerfile").read_text())
    for name in wanted:
        needs = map(Requirement, metadata.requires(name) or [])
        wanted += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
    installed = set(map(canonicalize_name, [*wanted, "tfexport"]))
    absent = [
        module
        for module, names in metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, names))
    ]
    assert "tensorflow" in absent
    start = (
        f"import runpy, sys\nfor name in {absent}: sys.modules.setdefault(name, None)\n"
        "runpy.run_module('tfexport', run_name='__main__')"
    )
    target, program = f"http://127.0.0.1:{embedded.rest_port}/tiny", [sys.executable, "-c", start]
    with commands.gateway(target, program=program, cwd=tmp_path / "gateway") as gateway:
        reply = gateway.client.completions.create(model="tiny", prompt="Hi", temperature=0)
    (made,) = tfexport.Client(target).generate(["Hi"], max_new_tokens=16)
    assert reply.choices[0].text == made.completion
