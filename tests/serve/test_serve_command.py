import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tests.support import commands
from tfexport.cli import serve_command
from tfexport.errors import InputError
from tfexport.format.manifest_sections import ClassifierInfo
from tfexport.serve import config, engines, launch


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
    plan = engines.ServeOptions([config.ServedModel(base, "m")], "127.0.0.1", 9000, 9001)
    frontend, docker = engines.commands("docker", plan, tmp_path)
    (published,) = (word for word in docker if word.startswith("--publish="))
    upstream = published.removeprefix("--publish=").removesuffix(":8500")
    assert upstream.startswith("127.0.0.1:") and f"--upstream={upstream}" in frontend
    *_, mount = (word for word in docker if word.startswith("--mount="))
    fields = next(csv.reader([mount.removeprefix("--mount=")]))
    assert fields[1:3] == [f"source={base}", f"target={base}"] and engines.IMAGE in docker
    parsed = model_server_config_pb2.ModelServerConfig()
    text_format.Parse((tmp_path / "models.config").read_text(), parsed)
    assert parsed.model_config_list.config[0].base_path == str(base)


def test_auto_passes_over_docker_on_arm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", programs(tmp_path, docker="exit 0"))
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert (engines.choose("auto"), engines.choose("docker")) == ("embedded", "docker")


def test_the_name_is_the_presets(gpt2_export):
    (model,) = config.served_models([gpt2_export.out], [], False, [])
    assert (model.name, launch.resolve("localhost")) == ("gpt2_base_en", "127.0.0.1")


def test_names_and_labels_of_several_models(tiny_out, tmp_path):
    a, b = (shutil.copytree(tiny_out, tmp_path / name) for name in "ab")
    models = config.served_models([a, b], [], False, ["b:stable=1"])
    assert [(model.name, model.labels) for model in models] == [("a", {}), ("b", {"stable": 1})]
    for outs, names, labels, message in [
        ([a, b], ["one"], [], "once for each of the 2 models"),
        ([a, a], [], [], "Two models would be named a"),
        ([a, b], [], ["stable=1"], "NAME:LABEL=VERSION, with one of a, b"),
    ]:
        with pytest.raises(InputError, match=message):
            config.served_models(outs, names, False, labels)


def test_the_example_fits_the_task(tiny_report):
    def signature(labels=None, **fields):
        head = labels and ClassifierInfo(labels, "softmax", True, None)
        manifest = replace(tiny_report.manifest, signatures=["classify_pair"], classifier=head)
        return serve_command.example(replace(manifest, **fields))[0]

    assert [signature(), signature(model=None)] == ["serving_default", "embed"]
    assert signature(model=None, encoder=None) == "tokenize"
    assert signature(["bad", "good"], model=None) == "classify"
    assert signature(["LABEL_0"], model=None) == "classify_pair"


STAND_IN = f'exec {sys.executable} {commands.ROOT}/tests/support/tf_serving_stand_in.py "$@"'


def listening(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    found = (x for child in family for x in child.net_connections() if x.status == "LISTEN")
    return sorted((x.laddr.ip.removeprefix("::ffff:"), x.laddr.port) for x in found)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [*commands.ENGINES, "stand-in"])
def test_two_models_and_a_broken_newest_version(toy_out, tmp_path, engine):
    first, second = (shutil.copytree(toy_out, tmp_path / name) for name in ("first", "second"))
    (first / "3").mkdir()
    (first / "3/saved_model.pb").write_text("cut")
    env, flags = {}, ("--engine", engine)
    if engine == "stand-in":
        env, flags = {"PATH": programs(tmp_path, tensorflow_model_server=STAND_IN)}, ()

    def version(model):
        return json.loads(subprocess.check_output(model["curl"], shell=True))["predictions"][0][
            "version"
        ]

    with commands.serving(first, second, *flags, env=env) as server:
        assert [(one["name"], version(one)) for one in server.models] == [
            ("first", 2),
            ("second", 2),
        ]
        assert listening(server) == sorted(
            ("127.0.0.1", x) for x in (server.port, server.rest_port)
        )
        shutil.copytree(first / "1", first / "draft").rename(first / "4")
        commands.succeed("versions", second, "--retire", 2)
        commands.until(lambda: [version(one) for one in server.models] == [1, 1])
        family = psutil.Process(server.process.pid).children()
        server.process.kill()
        commands.until(lambda: all(map(has_ended, family)))
        told = " ".join(server.process.stderr.read().split())
    assert "Version 3 of first is not served" in told and "served from version 2" in told


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_engine_that_is_still_starting_does_not_outlive_us(toy_out, tmp_path):
    path = programs(tmp_path, tensorflow_model_server="exec /bin/sleep 99")
    port, rest_port = map(str, commands.free_ports())
    command = [*commands.PROGRAM, "serve", toy_out, "--port", port, "--rest-port", rest_port]
    with psutil.Popen(command, env=os.environ | {"PATH": path}) as process:
        commands.until(lambda: len(process.children()) == 3)
        family = process.children()
        process.kill()
    commands.until(lambda: all(map(has_ended, family)))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_curl_line_works_and_a_signal_stops_it(toy_out, tmp_path, number):
    base = shutil.copytree(toy_out, tmp_path / "my toy's")
    with commands.serving(base, env={"PATH": str(tmp_path)}) as server:
        assert server.engine == "embedded"
        reply = json.loads(subprocess.check_output(server.curl, shell=True))
        assert reply == {"predictions": [{"length": len("Hello, my name is"), "version": 2}]}
        (child,) = psutil.Process(server.process.pid).children()
        assert child.environ()["MALLOC_ARENA_MAX"] == "2"
        server.process.send_signal(number)
        assert server.process.wait(30) == 0
        assert not child.is_running() and "Traceback" not in server.process.stderr.read()


def test_a_native_binary_that_fails_is_quoted(toy_out, tmp_path):
    path = programs(tmp_path, tensorflow_model_server="echo 'no such op'; exit 3")
    port, rest_port = commands.free_ports()
    result = commands.run(
        "serve", toy_out, "--port", port, "--rest-port", rest_port, env={"PATH": path}
    )
    assert result.returncode == 1
    assert "status 3" in result.stderr and "no such op" in result.stderr
    assert result.stderr.endswith("To do without it, use --engine embedded.\n")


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
