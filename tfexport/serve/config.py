"""The models that `serve` and `bundle` are given, and TF-Serving's flags and configs for them."""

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
_LABEL = re.compile(r"(?:(.+):)?([A-Za-z0-9_]+)=([0-9]+)")
# More than a model's queues admit, so that it is they that refuse, and probes still get a thread.
REQUEST_THREADS = 320
# Each running batch holds one or two of these, and the default is one a core.
INTER_OP_THREADS = 32
# glibc gives each of hundreds of threads an arena, and each arena keeps what old versions freed.
ENVIRONMENT = {"MALLOC_ARENA_MAX": "2"}


@dataclass(frozen=True)
class ServedModel:
    base: Path
    name: str
    all_versions: bool = False
    labels: dict[str, int] = field(default_factory=dict)
    # Just these versions, and no new ones.
    pinned: tuple[int, ...] = ()

    def versions(self) -> list[int]:
        """Those that a server would load now."""
        return sorted(self.pinned) or sorted(versions(self.base))[0 if self.all_versions else -1 :]

    def manifest(self) -> Manifest | None:
        """Of the newest version that has one. Any SavedModel may be served."""
        for number, folder in sorted(versions(self.base).items(), reverse=True):
            if number in (self.pinned or [number]):
                with suppress(InputError):
                    return Manifest.read(folder)
        return None


def served_models(
    outs: Sequence[Path], names: Sequence[str], all_versions: bool, labels: Sequence[str]
) -> list[ServedModel]:
    if names and len(names) != len(outs):
        raise InputError(f"Give --name once for each of the {len(outs)} models, or not at all.")
    models = [_model(out, all_versions) for out in outs]
    if not names:
        names = [model.name for model in models]
        # Two exports of one source go by their folders.
        names = [_for_url(m.base.name) if names.count(m.name) > 1 else m.name for m in models]
    for name in names:
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot go in a URL. Give a --name of letters, digits, . _ and -."
            )
        if names.count(name) > 1:
            raise InputError(f"Two models would be named {name}. Give each a --name of its own.")
    named = {name: replace(model, name=name) for name, model in zip(names, models, strict=True)}
    for label in labels:
        model = _labelled(named, label)
        named[model.name] = model
    for model in named.values():
        if model.pinned and model.all_versions:
            raise InputError(f"--all-versions and --label need the base path, {model.base}.")
    return list(named.values())


def _model(out: Path, all_versions: bool) -> ServedModel:
    folder = find_version(out).absolute()
    if folder not in versions(folder.parent).values():
        raise InputError(f"{out} is a SavedModel with no version number. Move it to {out}/1.")
    pinned = (int(folder.name),) if folder == out.absolute() else ()
    model = ServedModel(folder.parent, "", all_versions, pinned=pinned)
    manifest = model.manifest()
    return replace(model, name=_for_url(manifest.name if manifest else folder.parent.name))


def _for_url(name: str) -> str:
    return "_".join(_NAME.findall(name)) or "model"


def _labelled(models: Mapping[str, ServedModel], label: str) -> ServedModel:
    found = _LABEL.fullmatch(label)
    name = found[1] if found and found[1] else next(iter(models)) if len(models) == 1 else ""
    if not (model := models.get(name)):
        raise InputError(
            f"--label {label} must be NAME:LABEL=VERSION, with one of {', '.join(models)}."
        )
    known = sorted(versions(model.base))
    if not found or int(found[3]) not in known:
        raise InputError(f"--label {label} must be LABEL=VERSION, with one of {known}.")
    return replace(model, all_versions=True, labels=model.labels | {found[2]: int(found[3])})


# TF-Serving gets these from `serve` and in a bundle.
FLAGS = [
    # A broken version would otherwise hold up start-up, and other loads, for five minutes.
    "--max_num_load_retries=0",
    f"--grpc_max_threads={REQUEST_THREADS}",
    f"--tensorflow_inter_op_parallelism={INTER_OP_THREADS}",
]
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
    *FLAGS,
]


def model_config(models: Sequence[ServedModel], root: str | None = None) -> str:
    """With `root`, each model's versions are in `root/NAME`."""
    lines = ["model_config_list {"]
    for model in models:
        path = os.fspath(model.base) if root is None else f"{root}/{model.name}"
        own = [f"name: {_quoted(model.name)}", f"base_path: {_quoted(path)}"]
        own.append('model_platform: "tensorflow"')
        if model.pinned:
            numbers = " ".join(f"versions: {number}" for number in model.pinned)
            own.append(f"model_version_policy {{ specific {{ {numbers} }} }}")
        elif model.all_versions:
            own.append("model_version_policy { all {} }")
        own += [
            f"version_labels {{ key: {_quoted(k)} value: {v} }}" for k, v in model.labels.items()
        ]
        lines += ["  config {", *(f"    {line}" for line in own), "  }"]
    return "\n".join([*lines, "}\n"])


def _quoted(text: str) -> str:
    """A protobuf text-format string."""
    plain = set(range(0x20, 0x7F)) - set(b"\"'\\")
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(text)) + '"'
