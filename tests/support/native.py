"""A real `tensorflow_model_server`, where one is on PATH."""

import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import tfexport
from tests.support import commands


def require():
    if not shutil.which("tensorflow_model_server"):
        pytest.skip("tensorflow_model_server is not on PATH")


def serving(engine, out, name):
    if engine != "embedded":
        require()
    if engine == "tf-serving-batching":
        return with_batching(out, name)
    return commands.serving(out, "--engine", engine, "--name", name)


@contextmanager
def with_batching(out, name):
    """Started with the batching and monitoring configs that we ship."""
    port, rest_port = commands.free_ports()
    config = commands.ROOT / "serving/config"
    command = [
        "tensorflow_model_server",
        *(f"--port={port}", f"--rest_api_port={rest_port}", "--grpc_max_threads=128"),
        *(f"--model_name={name}", f"--model_base_path={out}", "--enable_batching"),
        f"--batching_parameters_file={config / 'batching.config'}",
        f"--monitoring_config_file={config / 'monitoring.config'}",
        "--enable_grpc_healthcheck_service",
    ]
    with commands.stopped_afterwards(subprocess.Popen(command, stderr=subprocess.DEVNULL)):
        rest = f"http://127.0.0.1:{rest_port}/{name}"
        tfexport.Client(rest, timeout=900, retries=400).signatures()
        grpc = f"grpc://127.0.0.1:{port}/{name}"
        yield SimpleNamespace(
            engine="batching", port=port, rest_port=rest_port, grpc=grpc, rest=rest
        )
