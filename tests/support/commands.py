"""Runs the program as a user does."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = [sys.executable, "-m", "tfexport"]
ENGINES = ["embedded", pytest.param("tf-serving", marks=pytest.mark.tf_serving)]


def run(*arguments, env=None, **kwargs):
    command = [*PROGRAM, *map(str, arguments)]
    environment = os.environ | {"COLUMNS": "200"} | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, **kwargs)


def succeed(*arguments, **kwargs):
    result = run(*arguments, **kwargs)
    assert result.returncode == 0, result.stderr
    return result


def until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


def free_ports(count=2):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


@contextmanager
def stopped_afterwards(process):
    try:
        yield process
    finally:
        process.terminate()
        process.wait(30)


@contextmanager
def serving(out, *flags, env=None):
    """`tfexport serve`, with what it announced."""
    port, rest_port = free_ports()
    arguments = ["serve", out, "--port", port, "--rest-port", rest_port, "--json", *flags]
    process = subprocess.Popen(
        [*PROGRAM, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )
    with stopped_afterwards(process):
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield SimpleNamespace(process=process, port=port, rest_port=rest_port, **json.loads(line))


@contextmanager
def gateway(*arguments, env=None, program=PROGRAM, cwd=None):
    """`tfexport gateway`, with OpenAI's client for it."""
    import openai

    command = [*program, "gateway", *map(str, arguments), "--port", str(free_ports()[0]), "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, env=os.environ | (env or {}), cwd=cwd, **pipes)
    with stopped_afterwards(process):
        line = process.stdout.readline()
        assert line, process.stderr.read()
        url, key = json.loads(line)["url"], (env or {}).get("TFEXPORT_API_KEY", "none")
        with openai.OpenAI(base_url=url, api_key=key, max_retries=0) as client:
            yield SimpleNamespace(process=process, url=url, client=client)
