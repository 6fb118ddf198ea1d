"""The command line that starts each engine."""

import csv
import io
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tfexport.client.address import endpoint
from tfexport.errors import InputError
from tfexport.server import config
from tfexport.server.config import BINARY, IMAGE, ServedModel

Engine = Literal["auto", "tf-serving", "docker", "embedded"]

# Starts the embedded server's lines that are meant for the user.
NOTE_PREFIX = "tfexport: "
FALLING_BACK = (
    "%s is served from version %d, its last good one. Retire the broken one with `tfexport "
    "versions`, or export again."
)


@dataclass(frozen=True)
class Plan:
    models: Sequence[ServedModel]
    host: str
    port: int
    rest_port: int


def choose(engine: Engine) -> Engine:
    if engine in ("auto", "tf-serving") and shutil.which(BINARY):
        return "tf-serving"
    # The image is for x86 alone, and emulators lack the AVX that it needs.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if (engine == "docker" or (engine == "auto" and is_x86)) and _docker_answers():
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


def write_configs(engine: Engine, models: Sequence[ServedModel], scratch: Path) -> None:
    (scratch / "monitoring.config").write_text(config.MONITORING)
    # A running server may be reading the last one.
    draft = scratch / "draft"
    draft.write_text(config.model_config(models, "/models" if engine == "docker" else None))
    draft.replace(scratch / "models.config")


def command(engine: Engine, plan: Plan, scratch: Path) -> list[str]:
    """`scratch` holds the configs."""
    flags = config.flags(scratch, plan.port, plan.rest_port)
    if engine == "embedded":
        own = f"--host={plan.host}", f"--parent={os.getpid()}"
        return [sys.executable, "-m", "tfexport.server.embedded", *own, *flags]
    if engine == "tf-serving":
        return [BINARY, *flags]
    return [
        # With --init, a signal to `docker run` reaches the server and ends it.
        *("docker", "run", "--rm", "--init"),
        f"--publish={endpoint(plan.host, plan.port)}:8500",
        f"--publish={endpoint(plan.host, plan.rest_port)}:8501",
        *(_mount(model.base, f"/models/{model.name}") for model in plan.models),
        *(_mount(scratch, "/config"), "--entrypoint", BINARY, IMAGE, *config.flags("/config")),
    ]


def _mount(source: Path, target: object) -> str:
    """Docker reads this option as one CSV record."""
    record = io.StringIO()
    csv.writer(record).writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    return f"--mount={record.getvalue().rstrip()}"
