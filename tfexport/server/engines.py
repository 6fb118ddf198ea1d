"""The command line that starts each engine."""

import csv
import io
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tfexport.client.address import endpoint
from tfexport.errors import InputError

Engine = Literal["auto", "tf-serving", "docker", "embedded"]

BINARY = "tensorflow_model_server"
IMAGE = "tensorflow/serving:2.20.0"
# Starts the embedded server's lines that are meant for the user.
NOTE_PREFIX = "tfexport: "

# Generation can outlast TF-Serving's default of 30 seconds.
_REST_TIMEOUT = "--rest_api_timeout_in_ms=300000"


@dataclass(frozen=True)
class Plan:
    base: Path
    name: str
    host: str
    port: int
    rest_port: int
    all_versions: bool = False
    labels: dict[str, int] = field(default_factory=dict)
    # The one version to serve, where the user named it and not its base path.
    version: int | None = None


def choose(engine: Engine) -> Engine:
    if engine in ("auto", "tf-serving") and shutil.which(BINARY):
        return "tf-serving"
    if engine in ("auto", "docker") and _docker_answers():
        return "docker"
    if engine in ("auto", "embedded"):
        return "embedded"
    lacking = f"{BINARY} is not on PATH" if engine == "tf-serving" else "No Docker engine answers"
    raise InputError(f"{lacking}. Set it up, or use --engine embedded.")


def _docker_answers() -> bool:
    try:
        return not subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False


def command(engine: Engine, plan: Plan, scratch: Path) -> list[str]:
    """Writes the engine's configuration into `scratch`."""
    in_docker = engine == "docker"
    base, home = ("/models/model", "/config") if in_docker else (plan.base, scratch)
    (scratch / "models.config").write_text(_model_config(plan, os.fspath(base)))
    (scratch / "monitoring.config").write_text("prometheus_config { enable: true }\n")
    flags = [f"--model_config_file={home}/models.config", _REST_TIMEOUT]
    ports = [f"--port={plan.port}", f"--rest_api_port={plan.rest_port}"]
    if engine == "embedded":
        module = "tfexport.server.embedded"
        return [sys.executable, "-m", module, f"--host={plan.host}", *ports, *flags]

    flags += [
        f"--monitoring_config_file={home}/monitoring.config",
        "--enable_grpc_healthcheck_service=true",
        "--allow_version_labels_for_unavailable_models=true",
        # A broken version would otherwise hold up start-up, and other loads, for five minutes.
        "--max_num_load_retries=0",
        # The default, four a core, refuses requests from as few as 16 clients.
        f"--grpc_max_threads={max(128, 4 * (os.cpu_count() or 1))}",
    ]
    if not in_docker:
        return [BINARY, *ports, *flags]
    return [
        # With --init, a signal to `docker run` reaches the server and ends it.
        *("docker", "run", "--rm", "--init"),
        f"--publish={endpoint(plan.host, plan.port)}:8500",
        f"--publish={endpoint(plan.host, plan.rest_port)}:8501",
        *(_mount(plan.base, base), _mount(scratch, home)),
        *("--entrypoint", BINARY, IMAGE, "--port=8500", "--rest_api_port=8501", *flags),
    ]


def _mount(source: Path, target: object) -> str:
    """Docker reads this option as one CSV record."""
    record = io.StringIO()
    csv.writer(record).writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    return f"--mount={record.getvalue().rstrip()}"


def _model_config(plan: Plan, base_path: str) -> str:
    lines = [f"name: {_quoted(plan.name)}", f"base_path: {_quoted(base_path)}"]
    lines.append('model_platform: "tensorflow"')
    if plan.version is not None:
        lines.append(f"model_version_policy {{ specific {{ versions: {plan.version} }} }}")
    elif plan.all_versions or plan.labels:
        lines.append("model_version_policy { all {} }")
    lines += [f"version_labels {{ key: {_quoted(k)} value: {v} }}" for k, v in plan.labels.items()]
    return f"model_config_list {{ config {{ {' '.join(lines)} }} }}\n"


def _quoted(text: str) -> str:
    """A protobuf text-format string."""
    plain = set(range(0x20, 0x7F)) - set(b"\"'\\")
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(text)) + '"'
