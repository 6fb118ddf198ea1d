"""Chooses an engine, and builds the command lines that start it."""

import csv
import io
import os
import platform
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tfexport.client.address import endpoint
from tfexport.errors import InputError
from tfexport.serve import config
from tfexport.serve.config import BINARY, IMAGE, ServedModel

Engine = Literal["auto", "tf-serving", "docker", "embedded"]

# The frontend puts this before each line of its output that is meant for the user.
NOTE_PREFIX = "tfexport: "


@dataclass(frozen=True)
class ServeOptions:
    """Says which models to serve, and where. `port` is for gRPC."""

    models: Sequence[ServedModel]
    host: str
    port: int
    rest_port: int


def choose(engine: Engine) -> Engine:
    """Resolves "auto" to the first engine that can run here, and checks that any other can."""
    if engine in ("auto", "tf-serving") and shutil.which(BINARY):
        return "tf-serving"
    # The image is for x86 alone, and emulators lack the AVX that it needs.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if (engine == "docker" or (engine == "auto" and is_x86)) and _docker_answers():
        return "docker"
    if engine in ("auto", "embedded"):
        return "embedded"
    reason = f"{BINARY} is not on PATH" if engine == "tf-serving" else "No Docker engine answers"
    raise InputError(f"{reason}. Set it up, or use --engine embedded.")


def _docker_answers() -> bool:
    try:
        return not subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False


def commands(engine: Engine, options: ServeOptions, scratch: Path) -> list[list[str]]:
    """Returns the commands of the process that holds the ports, and of any TF-Serving behind it.

    It writes their configs into `scratch`.
    """
    (scratch / "models.config").write_text(config.model_config(options.models))
    frontend = [
        sys.executable,
        "-m",
        "tfexport.serve.frontend.main",
        f"--scratch={scratch}",
        f"--host={options.host}",
        f"--port={options.port}",
        f"--rest-port={options.rest_port}",
        f"--parent={os.getpid()}",
    ]
    if engine == "embedded":
        return [frontend]
    # TF-Serving starts with no models, and the frontend tells it which to load.
    empty_config = scratch / "no_models.config"
    empty_config.write_text(config.model_config([]))
    flags = [f"--model_config_file={empty_config}", *config.FLAGS]
    if engine == "tf-serving":
        # TF-Serving can bind a TCP port only on every interface, so it gets a Unix socket.
        socket_path = scratch / "grpc.socket"
        server = [BINARY, "--port=0", f"--grpc_socket_path={socket_path}", *flags]
        return [[*frontend, f"--upstream=unix:{socket_path}"], server]
    # Docker may run the server as another user, and cannot share a socket on every system.
    scratch.chmod(0o755)
    upstream = endpoint("127.0.0.1", _free_port(options))
    folders = dict.fromkeys([scratch, *(model.base for model in options.models)])
    server = [
        # With --init, a signal to `docker run` reaches the server and ends it.
        *("docker", "run", "--rm", "--init", f"--publish={upstream}:8500"),
        *(f"--env={name}" for name in config.ENVIRONMENT),
        *map(_mount, folders),
        *("--entrypoint", BINARY, IMAGE, "--port=8500", *flags),
    ]
    return [[*frontend, f"--upstream={upstream}"], server]


def _free_port(options: ServeOptions) -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := probe.getsockname()[1]) not in (options.port, options.rest_port):
                return port


def _mount(folder: Path) -> str:
    """Returns Docker's option for a read-only mount of `folder`, which it reads as a CSV record."""
    record = io.StringIO()
    csv.writer(record).writerow(["type=bind", f"source={folder}", f"target={folder}", "readonly"])
    return f"--mount={record.getvalue().rstrip()}"
