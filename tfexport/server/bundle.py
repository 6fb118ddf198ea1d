"""A folder that deploys exports: an image with the versions being served, and its manifests."""

import math
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from tfexport.contract.manifest import Manifest, checksums
from tfexport.contract.versions import versions
from tfexport.errors import InputError
from tfexport.progress import step
from tfexport.server import config
from tfexport.server.config import ServedModel
from tfexport.templates import templates_of
from tfexport.version import VERSION

_TEMPLATES = (
    *("Dockerfile", "Dockerfile.dockerignore", "compose.yaml", "config/start.sh"),
    *(f"kubernetes/{name}.yaml" for name in ("deployment", "service", "autoscaler")),
)
GATEWAY_LIBRARIES = (
    *("aiohttp", "filelock", "jinja2", "numpy", "prometheus-client", "pydantic", "regex", "rich"),
    *("typer", "urllib3"),
)
_GIB = 2**30
# The server itself, each version's graph and tables, and two of the largest requests at once.
_SERVER_BYTES, _GRAPH_BYTES, _REQUESTS_BYTES = _GIB // 2, _GIB // 2, 2 * _GIB


def write_bundle(
    models: Sequence[ServedModel], folder: Path, force: bool, gateway: bool = False
) -> list[ServedModel]:
    """The models, each pinned to the versions that the bundle holds. Nothing is ever deleted."""
    if versions(folder) or (folder / "saved_model.pb").exists():
        raise InputError(f"{folder} is an export. End the command with a folder for the bundle.")
    models = [replace(model, pinned=tuple(model.versions())) for model in models]
    copies = {
        folder / "models" / model.name / str(number): versions(model.base)[number]
        for model in models
        for number in model.pinned
    }
    for target, source in copies.items():
        _require_whole(source, manifest := Manifest.read(source))
        if target.exists() and Manifest.read(target) != manifest:
            raise InputError(f"{target} is another model than {source}. Move it away.")
    files = rendered(models, gateway)
    try:
        changed = [name for name, text in files.items() if _differs(folder / name, text)]
        if changed and not force:
            raise InputError(
                f"This would overwrite {', '.join(changed[:12])} in {folder}. "
                "Use --force, or choose another folder."
            )
        for target, source in copies.items():
            if not target.exists():
                step(f"Adding {source}")
                partial = target.with_name(f".unpublished-{target.name}")
                shutil.rmtree(partial, ignore_errors=True)
                shutil.copytree(source, partial, copy_function=_link_or_copy).rename(target)
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8", newline="\n")
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror or error}. Choose another folder."
        ) from error
    return models


def _require_whole(folder: Path, manifest: Manifest) -> None:
    step(f"Checking the files of {folder}")
    found = checksums(folder)
    if changed := [name for name, digest in manifest.files.items() if found.get(name) != digest]:
        raise InputError(
            f"{folder} is damaged: {', '.join(changed)} changed or went missing since the export. "
            "Name another version, or retire this one with `tfexport versions`."
        )


def _differs(file: Path, text: str) -> bool:
    return file.exists() and file.read_bytes() != text.encode()


def _link_or_copy(source: str, target: str) -> None:
    """A version never changes, so it need not take its room twice."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def app_name(models: Sequence[ServedModel]) -> str:
    """One that Docker and Kubernetes both take."""
    words = re.findall("[a-z0-9]+", " ".join(model.name for model in models).lower())
    name = "-".join(words)
    return (name if name[0].isalpha() else f"model-{name}")[:50].rstrip("-")


def image_name(models: Sequence[ServedModel]) -> str:
    """A new version gives a new tag, so that applying the manifests rolls it out."""
    return f"{app_name(models)}:{'-'.join(str(max(model.pinned)) for model in models)[:128]}"


def gateway_image(models: Sequence[ServedModel]) -> str:
    return f"{app_name(models)}-gateway:{VERSION}"


def rendered(models: Sequence[ServedModel], gateway: bool = False) -> dict[str, str]:
    manifests = [Manifest.read(versions(m.base)[number]) for m in models for number in m.pinned]
    memory = _SERVER_BYTES + sum(map(_memory_of, manifests))
    values = {
        "models": models,
        "app": app_name(models),
        "image": image_name(models),
        "gateway": gateway,
        "gateway_image": gateway_image(models),
        "gateway_requirements": [f"{name}=={version(name)}" for name in GATEWAY_LIBRARIES],
        "base_image": config.IMAGE,
        "binary": config.BINARY,
        "flags": config.flags("/config"),
        "grace_seconds": config.REQUEST_SECONDS + 15,
        # In hundredths of a core. A batch thread polls its queue even when that is empty.
        "idle_percent": 20 + 5 * len(manifests),
        "memory": _mebibytes(memory),
        "memory_limit": _mebibytes(memory + _REQUESTS_BYTES),
    }
    templates = templates_of(__package__, is_html=False)
    names = _TEMPLATES + ("gateway/Dockerfile",) * gateway
    files = {name: templates.get_template(f"{name}.jinja").render(values) for name in names}
    if gateway:
        # The gateway's image gets the very code that wrote this bundle.
        package = Path(__file__).parents[1]
        for file in sorted(package.rglob("*.py")):
            files[f"gateway/tfexport/{file.relative_to(package).as_posix()}"] = file.read_text(
                "utf-8"
            )
    return files | {
        "config/models.config": config.model_config(models, "/models"),
        "config/monitoring.config": config.MONITORING,
    }


def _memory_of(manifest: Manifest) -> int:
    parts = manifest.encoder, manifest.model, manifest.predictor
    parameters = max((part["parameters"] for part in parts if part), default=0)
    # The KV cache at its fullest, and its copy while rows join or leave.
    cache = 2 * max(_GIB, parameters) if manifest.model else 0
    size = 2 if manifest.dtype == "bfloat16" else 4
    return _GRAPH_BYTES + size * parameters + cache


def _mebibytes(size: int) -> int:
    return 256 * math.ceil(size / 2**28)
