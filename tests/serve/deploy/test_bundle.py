"""`tfexport bundle`, and `serving/`, which is its output for GPT-2."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from itertools import islice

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
from tests.support import commands, jobs
from tfexport.format.manifest import Manifest
from tfexport.serve.config import IMAGE
from tfexport.serve.deploy.memory import pod_memory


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
    deployment = yaml.safe_load((bundle / "kubernetes/base/deployment.yaml").read_text())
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
    assert service["image"] == container(bundle)["image"]
    assert re.fullmatch("model-7-up-x-true:[0-9a-f]{16}", service["image"])
    assert "ENV MALLOC_ARENA_MAX=2" in dockerfile
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])


def test_the_monitoring_config_parses(bundle):
    """tensorflow-serving-api lacks this message; the data file holds its descriptor."""
    pool = descriptor_pool.DescriptorPool()
    schema = (commands.ROOT / "tests/fixtures/tf_serving_configs.txtpb").read_text()
    pool.Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    descriptor = pool.FindMessageTypeByName("tensorflow.serving.MonitoringConfig")
    config = message_factory.GetMessageClass(descriptor)()
    text = (bundle / "config/monitoring.config").read_text()
    assert text_format.Parse(text, config).prometheus_config.enable


@pytest.mark.parametrize(
    "name", ["deployment", "service", "autoscaler", "disruption-budget", "network-policy"]
)
def test_manifests_fit_the_kubernetes_schema(bundle, name):
    manifest = yaml.safe_load((bundle / f"kubernetes/base/{name}.yaml").read_text())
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
    (overlay := folder / "kubernetes/kustomization.yaml").write_text("mine too")
    commands.succeed("bundle", tiny_copy, folder, "--force", "--gateway")
    assert [file.read_text() for file in folder.rglob("*.edited-*")] == ["mine"]
    assert overlay.read_text() == "mine too"
    (tiny_copy / "1/saved_model.pb").unlink()
    assert "is damaged: saved_model.pb" in commands.run("bundle", tiny_copy, tmp_path / "b").stderr


def test_serving_is_the_bundle_for_gpt2(gpt2_export, tmp_path):
    commands.succeed("bundle", gpt2_export.out, tmp_path)
    shutil.rmtree(tmp_path / "models")
    for file in (path for path in tmp_path.rglob("[!.]*") if path.is_file()):
        kept = commands.ROOT / "serving" / file.relative_to(tmp_path)
        # The tag follows the export's bytes, which differ from one export to the next.
        a, b = (re.sub(":[0-9a-f]{16}", ":TAG", x.read_text()) for x in (kept, file))
        assert a == b, "Run: tfexport bundle out serving --force"


def test_the_tag_follows_the_content(stored, tmp_path):
    base = shutil.copytree(stored / "classifier", tmp_path / "m")
    shutil.copytree(base / "1", base / "2")

    def image(out, *flags):
        folder = tmp_path / f"bundle-{len(list(tmp_path.iterdir()))}"
        return jobs.run("bundle", out, folder, "--name", "m", *flags)["image"]

    labelled = [image(base, "--label", f"stable={number}") for number in (1, 2, 1)]
    assert labelled[0] == labelled[2] != labelled[1]
    assert image(stored / "classifier") != image(stored / "tagger")


def test_the_images_name_is_checked_and_kept(stored, tmp_path):
    command = "bundle", stored / "tagger", tmp_path
    assert "with no tag" in jobs.invoke(*command, "--image", "localhost:5000/m:1").output
    first = jobs.run(*command, "--image", "localhost:5000/team/m")["image"]
    assert first.startswith("localhost:5000/team/m:") and jobs.run(*command)["image"] == first


def test_the_pod_has_room_for_a_full_row(tiny_copy):
    """These are the sizes of Qwen3-0.6B's row."""
    row = {"tokens": 40_960, "cache_bytes": 9_395_240_960, "activation_bytes": 850_000_000}
    small = pod_memory([folder := tiny_copy / "1"])
    replace(Manifest.read(folder), full_row=row).write(folder)
    large = pod_memory([folder])
    # Generation holds its cache twice over, and a row that is scored has a cache of its own.
    assert small.limit < 6000 and large.limit * 2**20 > 3 * row["cache_bytes"]


def test_a_saved_model_from_elsewhere(toy_out, tmp_path):
    assert jobs.run("bundle", toy_out, tmp_path)["models"] == {"toy": [2]}
    assert (tmp_path / "models/toy/2/saved_model.pb").is_file()
    assert "Leave out --gateway" in jobs.invoke("bundle", toy_out, tmp_path, "--gateway").output
    assert jobs.run("show", toy_out)["ports"]["serving_default"]["inputs"] == {"text": "string[?]"}
    assert "text string[?]" in jobs.invoke("show", toy_out).stdout


@pytest.mark.deploy_tools
@pytest.mark.parametrize("flags", [[], ["--gateway"]])
def test_kubectl_and_compose_read_the_files(stored, tmp_path, flags):
    made = jobs.run("bundle", stored / "classifier", tmp_path, "--image", "example.com/m", *flags)
    with (tmp_path / "kubernetes/kustomization.yaml").open("a") as overlay:
        overlay.write("namespace: models\n")
    built = subprocess.check_output(["kubectl", "kustomize", tmp_path / "kubernetes"])
    kinds = {one["kind"]: one for one in yaml.safe_load_all(built)}
    assert len(kinds) == 5 and {x["metadata"]["namespace"] for x in kinds.values()} == {"models"}
    pod = kinds["Deployment"]["spec"]["template"]["spec"]
    images = list(filter(None, (made["image"], made["gateway_image"])))
    assert [one["image"] for one in pod["containers"]] == images
    # These are what the `restricted` Pod Security level asks for.
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    for own in (one["securityContext"] for one in pod["containers"]):
        assert own["runAsNonRoot"] and own["allowPrivilegeEscalation"] is False
        assert own["capabilities"] == {"drop": ["ALL"]}
    rules = kinds["NetworkPolicy"]["spec"]["ingress"]
    ports = {port["port"] for rule in rules for port in rule["ports"]}
    assert ports == ({8000, 9090} if flags else {8500, 8501}) and b"optional" not in built

    def compose(key):
        command = ["docker-compose", "--project-directory", tmp_path, "config", "--images"]
        env = os.environ | {"TFEXPORT_API_KEY": key}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert sorted(compose("a key").stdout.split()) == sorted(images)
    assert bool(compose("").returncode) == bool(flags)


# This answers as TF-Serving does while one request, which takes no processor time, holds its model.
WAITING_SERVER = """
import http.server, pathlib, sys
flags = dict(word.split("=") for word in sys.argv[1:])

class Status(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_wanted = "name:" in pathlib.Path(flags["--model_config_file"]).read_text()
        state = "UNLOADING" if pathlib.Path(flags["--request"]).exists() else "END"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"AVAILABLE" if is_wanted else state.encode())
        print(not is_wanted, flush=True)

server = http.server.HTTPServer(("127.0.0.1", int(flags["--rest_api_port"])), Status)
print(flush=True)
server.serve_forever()
"""


@contextmanager
def told_to_stop(bundle, request, **env):
    """Yields `start.sh` after SIGTERM. Its server has a request while the file `request` exists."""
    request.touch()
    flags = [f"--model_config_file={bundle}/config/models.config", f"--request={request}"]
    flags.append(f"--rest_api_port={commands.free_ports()[0]}")
    command = ["sh", bundle / "config/start.sh", sys.executable, "-c", WAITING_SERVER, *flags]
    env = os.environ | env | {"DRAIN_DELAY_SECONDS": "0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        try:
            yield process
        finally:
            request.unlink()
        assert process.wait(60) == 0


@pytest.mark.slow
def test_a_stop_waits_for_a_request_that_uses_no_processor(bundle, tmp_path):
    with told_to_stop(bundle, tmp_path / "request") as process:
        asked_while_unloading = (line for line in process.stdout if line == "True\n")
        assert len(list(islice(asked_while_unloading, 3))) == 3 and process.poll() is None


# While the request lasts, this finds a running thread at every third look, and misses it otherwise.
MISSING_GREP = """#!/bin/sh
case "$*" in *State:.R*) ;; *) exec {grep} "$@" ;; esac
cd "$(dirname "$0")" && echo >>looks && [ -e request ] && [ $(($(wc -l <looks) % 3)) = 0 ]
"""


@pytest.mark.slow
def test_a_stop_keeps_the_models_of_a_busy_server_that_seems_idle_at_times(bundle, tmp_path):
    (grep := tmp_path / "grep").write_text(MISSING_GREP.format(grep=shutil.which("grep")))
    grep.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    with told_to_stop(bundle, tmp_path / "request", PATH=path) as process:
        is_unloading = list(islice(process.stdout, 6))
        assert is_unloading == ["False\n"] * 6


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
        client = tfexport.Client(f"grpc://127.0.0.1:{port}/true", retries=0)
        long = ThreadPoolExecutor().submit(client.generate_ids, [[5, 6]] * 128, max_new_tokens=1000)
        process.terminate()
        time.sleep(1)
        for name in ("7_Up.x", "true"):
            made = tfexport.Client(f"grpc://127.0.0.1:{port}/{name}", retries=0).generate(["Hi"])
            assert made == tiny_client.generate(["Hi"])
        assert len(long.result()) == 128 and process.wait(60) == 0


def test_the_gateways_image_needs_only_what_it_installs(tiny_out, embedded, tmp_path):
    commands.succeed("bundle", tiny_out, tmp_path, "--gateway", "--name", "tiny")
    for name in ("deployment", "service", "network-policy"):
        manifest = yaml.safe_load((tmp_path / f"kubernetes/base/{name}.yaml").read_text())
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
