import csv
import json
import os
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tests.support import commands
from tfexport.errors import InputError
from tfexport.server import engines, launch


def programs(folder, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return str(folder)


@pytest.mark.parametrize(
    ("scripts", "wanted"),
    [
        ({"tensorflow_model_server": "", "docker": "exit 0"}, "tf-serving"),
        ({"docker": "exit 0"}, "docker"),
        ({"docker": "exit 1"}, "embedded"),
        ({}, "embedded"),
    ],
)
def test_the_order_of_engines(tmp_path, monkeypatch, scripts, wanted):
    monkeypatch.setenv("PATH", programs(tmp_path, **scripts))
    assert (engines.choose("auto"), engines.choose("embedded")) == (wanted, "embedded")
    if wanted == "embedded":
        for engine in ("docker", "tf-serving"):
            with pytest.raises(InputError, match="--engine embedded"):
                engines.choose(engine)


def test_odd_paths_survive_the_docker_command_and_the_config(tmp_path):
    base = tmp_path / 'a, "b" \\ 模型'
    plan = engines.Plan(base, "m", "127.0.0.1", 9000, 9001)
    command = engines.command("docker", plan, tmp_path)
    assert {"--publish=127.0.0.1:9000:8500", "--publish=127.0.0.1:9001:8501", engines.IMAGE} < {
        *command
    }
    mount = next(word for word in command if word.startswith("--mount="))
    assert next(csv.reader([mount.removeprefix("--mount=")]))[1] == f"source={base}"
    engines.command("tf-serving", plan, tmp_path)
    config = model_server_config_pb2.ModelServerConfig()
    text_format.Parse((tmp_path / "models.config").read_text(), config)
    assert config.model_config_list.config[0].base_path == str(base)


def test_the_name_is_the_presets(gpt2_export):
    plan = launch.make_plan(gpt2_export.out, None, "localhost", (1, 2), False, [])
    assert (plan.name, plan.host) == ("gpt2_base_en", "127.0.0.1")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_curl_line_works_and_a_signal_stops_it(toy_out, tmp_path, number):
    base = shutil.copytree(toy_out, tmp_path / "my toy's")
    with commands.serving(base, env={"PATH": str(tmp_path)}) as server:
        assert server.engine == "embedded"
        reply = json.loads(subprocess.check_output(server.curl, shell=True))
        assert reply == {"predictions": [{"length": len("Hello, my name is"), "version": 2}]}
        (child,) = psutil.Process(server.process.pid).children()
        listening = [c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"]
        assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 2
        server.process.send_signal(number)
        assert server.process.wait(30) == 0
        assert not child.is_running() and "Traceback" not in server.process.stderr.read()


def test_the_native_binary_comes_with_a_warning(toy_out, tmp_path):
    path = programs(tmp_path, tensorflow_model_server="echo 'no such op'; exit 3")
    port, rest_port = commands.free_ports()
    result = commands.run(
        "serve", toy_out, "--port", port, "--rest-port", rest_port, env={"PATH": path}
    )
    assert result.returncode == 1
    assert "listens on every interface" in result.stderr
    assert "status 3" in result.stderr and "no such op" in result.stderr


def test_clear_errors(toy_out, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, message in [
            ([toy_out, "--port", port], f"Cannot listen on 127.0.0.1:{port}: {os.strerror(98)}"),
            ([tmp_path], "holds no numbered version"),
            ([tmp_path / "none"], "is not a folder"),
            ([toy_out, "--name", "a b"], "cannot go in a URL"),
            ([toy_out, "--label", "stable=9"], "LABEL=VERSION"),
        ]:
            result = commands.run("serve", *arguments, "--engine", "embedded")
            assert result.returncode == 2 and message in result.stderr
