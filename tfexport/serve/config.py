"""Resolves the models of `serve` and `bundle`, and gives TF-Serving's flags and configs."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tfexport.errors import InputError
from tfexport.format.manifest import Manifest
from tfexport.format.versions import find_version, versions

BINARY = "tensorflow_model_server"
IMAGE = "tensorflow/serving:2.20.0"
MONITORING = 'prometheus_config {\n  enable: true\n  path: "/monitoring/prometheus/metrics"\n}\n'
# Generation can outlast TF-Serving's default of 30 seconds.
REQUEST_SECONDS = 300

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
# A `--label` is [NAME:]LABEL=VERSION.
_LABEL = re.compile(r"(?:(.+):)?([A-Za-z0-9_]+)=([0-9]+)")
# TF-Serving gets more request threads than a model's queues admit requests. So it is the queues
# that refuse an overload, and health probes still get a thread.
REQUEST_THREADS = 320
# Each running batch holds one or two inter-op threads, and the default is one a core. More than
# are needed slow a lone request: by a third, with 32 threads on two cores.
_MIN_INTER_OP_THREADS = 8
INTER_OP_THREADS = max(_MIN_INTER_OP_THREADS, os.cpu_count() or 1)
# glibc gives each of hundreds of threads an arena, and each arena keeps what old versions freed.
ENVIRONMENT = {"MALLOC_ARENA_MAX": "2"}


@dataclass(frozen=True)
class ServedModel:
    """Says which versions under the folder `base` are served, and under what name."""

    base: Path
    name: str
    all_versions: bool = False
    labels: dict[str, int] = field(default_factory=dict)
    # If there are any, just these versions are served, and no new ones.
    pinned: tuple[int, ...] = ()

    def versions(self) -> list[int]:
        """Returns the numbers of the versions that a server would load now."""
        if self.pinned:
            return sorted(self.pinned)
        numbers = sorted(versions(self.base))
        return numbers if self.all_versions else numbers[-1:]

    def manifest(self) -> Manifest | None:
        """Returns the manifest of the newest version that has one.

        There may be none, since any SavedModel may be served.
        """
        for number, folder in sorted(versions(self.base).items(), reverse=True):
            if not self.pinned or number in self.pinned:
                with suppress(InputError):
                    return Manifest.read(folder)
        return None


def served_models(
    outs: Sequence[Path], names: Sequence[str], all_versions: bool, labels: Sequence[str]
) -> list[ServedModel]:
    """Returns a model for each of `outs`, with the command line's names and labels."""
    if names and len(names) != len(outs):
        raise InputError(f"Give --name once for each of the {len(outs)} models, or not at all.")
    models = [_served_model(out, all_versions) for out in outs]
    if not names:
        names = [model.name for model in models]
        # Two exports of one source go by their folders.
        names = [
            _url_safe(model.base.name) if names.count(model.name) > 1 else model.name
            for model in models
        ]
    for name in names:
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot go in a URL. Give a --name of letters, digits, . _ and -."
            )
        if names.count(name) > 1:
            raise InputError(f"Two models would be named {name}. Give each a --name of its own.")
    named = {name: replace(model, name=name) for name, model in zip(names, models, strict=True)}
    for label in labels:
        model = _with_label(named, label)
        named[model.name] = model
    for model in named.values():
        if model.pinned and model.all_versions:
            raise InputError(f"--all-versions and --label need the base path, {model.base}.")
    return list(named.values())


def _served_model(out: Path, all_versions: bool) -> ServedModel:
    folder = find_version(out).absolute()
    if folder not in versions(folder.parent).values():
        raise InputError(f"{out} is a SavedModel with no version number. Move it to {out}/1.")
    pinned = (int(folder.name),) if folder == out.absolute() else ()
    model = ServedModel(folder.parent, "", all_versions, pinned=pinned)
    manifest = model.manifest()
    return replace(model, name=_url_safe(manifest.name if manifest else folder.parent.name))


def _url_safe(name: str) -> str:
    return "_".join(_NAME.findall(name)) or "model"


def _with_label(models: Mapping[str, ServedModel], label: str) -> ServedModel:
    """Returns the model that a `--label` is for, with that label added."""
    match = _LABEL.fullmatch(label)
    name = match[1] if match else None
    if not name and len(models) == 1:
        (name,) = models
    if not name or name not in models:
        raise InputError(
            f"--label {label} must be NAME:LABEL=VERSION, with one of {', '.join(models)}."
        )
    model = models[name]
    numbers = sorted(versions(model.base))
    if not match or int(match[3]) not in numbers:
        raise InputError(f"--label {label} must be LABEL=VERSION, with one of {numbers}.")
    return replace(model, all_versions=True, labels=model.labels | {match[2]: int(match[3])})


def _flags(inter_op_threads: int) -> list[str]:
    """Returns the flags that TF-Serving gets both from `serve` and in a bundle."""
    return [
        # A broken version would otherwise hold up start-up, and other loads, for five minutes.
        "--max_num_load_retries=0",
        f"--grpc_max_threads={REQUEST_THREADS}",
        f"--tensorflow_inter_op_parallelism={inter_op_threads}",
    ]


FLAGS = _flags(INTER_OP_THREADS)
BUNDLE_FLAGS = [
    "--port=8500",
    "--rest_api_port=8501",
    "--model_config_file=/config/models.config",
    "--monitoring_config_file=/config/monitoring.config",
    "--enable_grpc_healthcheck_service=true",
    "--allow_version_labels_for_unavailable_models=true",
    f"--rest_api_timeout_in_ms={1000 * REQUEST_SECONDS}",
    f"--rest_api_num_threads={REQUEST_THREADS}",
    # A gRPC client then connects anew now and then, and so leaves a pod that is stopping.
    "--grpc_channel_arguments=grpc.max_connection_age_ms=30000",
    # A bundle does not run on the machine that writes it.
    *_flags(_MIN_INTER_OP_THREADS),
]


def model_config(models: Sequence[ServedModel], root: str | None = None) -> str:
    """Returns TF-Serving's model config file. With `root`, a model's base path is `root/NAME`."""
    lines = ["model_config_list {"]
    for model in models:
        path = os.fspath(model.base) if root is None else f"{root}/{model.name}"
        fields = [f"name: {_quoted(model.name)}", f"base_path: {_quoted(path)}"]
        fields.append('model_platform: "tensorflow"')
        if model.pinned:
            numbers = " ".join(f"versions: {number}" for number in model.pinned)
            fields.append(f"model_version_policy {{ specific {{ {numbers} }} }}")
        elif model.all_versions:
            fields.append("model_version_policy { all {} }")
        for label, number in model.labels.items():
            fields.append(f"version_labels {{ key: {_quoted(label)} value: {number} }}")
        lines += ["  config {", *(f"    {line}" for line in fields), "  }"]
    return "\n".join([*lines, "}\n"])


def _quoted(text: str) -> str:
    """Returns `text` as a string of protobuf's text format, with octal escapes."""
    plain = set(range(0x20, 0x7F)) - set(b"\"'\\")
    escaped = "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(text))
    return f'"{escaped}"'
