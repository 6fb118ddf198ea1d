"""Renders the text files of a bundle: Dockerfiles, configs, and Kubernetes manifests."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from tfexport.format.versions import versions
from tfexport.serve import config
from tfexport.serve.config import ServedModel
from tfexport.serve.deploy.memory import pod_memory
from tfexport.templates import templates_of

# This file belongs to the user once it has been written, and is never written again.
OVERLAY = "kubernetes/kustomization.yaml"
# The gateway's image installs these, at the versions that are installed here.
GATEWAY_LIBRARIES = (
    "aiohttp",
    "filelock",
    "jinja2",
    "llguidance",
    "numpy",
    "prometheus-client",
    "pydantic",
    "regex",
    "rich",
    "typer",
    "urllib3",
    "webencodings",
)
_RESOURCES = ("deployment", "service", "autoscaler", "disruption-budget", "network-policy")
# A stopping server serves callers that keep sending for this long.
_BUSY_SECONDS = 40
# A pod's grace period is this much longer than that time and its longest request together.
_GRACE_MARGIN_SECONDS = 20
# This leaves room for a suffix within the 63 characters of a Kubernetes name.
_MAX_APP_NAME_LENGTH = 50
_TAG_LENGTH = 16


class BundleFiles(NamedTuple):
    """Holds each file's text by its path in the bundle, and the images' tagged names."""

    files: dict[str, str]
    image: str
    gateway_image: str | None


def app_name(models: Sequence[ServedModel]) -> str:
    """Returns a name that Docker and Kubernetes both take."""
    words = re.findall("[a-z0-9]+", " ".join(model.name for model in models).lower())
    name = "-".join(words)
    if not name[0].isalpha():
        name = f"model-{name}"
    return name[:_MAX_APP_NAME_LENGTH].rstrip("-")


def bundle_files(
    models: Sequence[ServedModel], checksums: Mapping[str, Any], repository: str, gateway: bool
) -> BundleFiles:
    """Returns the text files that deploy `models`.

    `checksums` are those of all the models' files, and `repository` is the image's name.
    """
    memory = pod_memory(versions(model.base)[number] for model in models for number in model.pinned)
    values = {
        "models": models,
        "app": app_name(models),
        "gateway": gateway,
        "gateway_requirements": [f"{name}=={version(name)}" for name in GATEWAY_LIBRARIES],
        "base_image": config.IMAGE,
        "binary": config.BINARY,
        "flags": config.BUNDLE_FLAGS,
        "environment": config.ENVIRONMENT,
        "resources": _RESOURCES,
        "busy_seconds": _BUSY_SECONDS,
        "grace_seconds": config.REQUEST_SECONDS + _BUSY_SECONDS + _GRACE_MARGIN_SECONDS,
        "memory": memory.request,
        "memory_limit": memory.limit,
    }

    def rendered(*names: str) -> dict[str, str]:
        templates = templates_of(__package__, is_html=False)
        return {name: templates.get_template(f"{name}.jinja").render(values) for name in names}

    files = rendered("Dockerfile", "Dockerfile.dockerignore", "config/start.sh") | {
        "config/models.config": config.model_config(models, "/models"),
        "config/monitoring.config": config.MONITORING,
    }
    image = f"{repository}:{_tag(files, checksums)}"
    gateway_image = None
    if gateway:
        gateway_files = rendered("gateway/Dockerfile") | _source_files()
        files |= gateway_files
        gateway_image = f"{repository}-gateway:{_tag(gateway_files)}"
    values |= {"image": image, "gateway_image": gateway_image}
    base_manifests = (f"kubernetes/base/{name}.yaml" for name in ("kustomization", *_RESOURCES))
    files |= rendered("compose.yaml", OVERLAY, *base_manifests)
    return BundleFiles(files, image, gateway_image)


def _tag(*content: Mapping[str, Any]) -> str:
    """Returns a hash of `content`, so that applying the manifests rolls any change out."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:_TAG_LENGTH]


def _source_files() -> dict[str, str]:
    """Returns tfexport's source, so that the gateway runs the very code that wrote the bundle."""
    package = Path(__file__).parents[2]
    return {
        f"gateway/tfexport/{file.relative_to(package).as_posix()}": file.read_text("utf-8")
        for file in sorted(package.rglob("*.py"))
    }
