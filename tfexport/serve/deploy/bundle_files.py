"""The text files of a bundle: the images' recipes, the configs and the manifests."""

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

# The user's own, once it has been written.
OVERLAY = "kubernetes/kustomization.yaml"
GATEWAY_LIBRARIES = (
    *("aiohttp", "filelock", "jinja2", "numpy", "prometheus-client", "pydantic", "regex", "rich"),
    *("typer", "urllib3", "webencodings"),
)
_RESOURCES = ("deployment", "service", "autoscaler", "disruption-budget", "network-policy")
# A stopping server serves callers that keep sending for this long.
_BUSY_SECONDS = 40


class BundleFiles(NamedTuple):
    files: dict[str, str]
    image: str
    gateway_image: str | None


def app_name(models: Sequence[ServedModel]) -> str:
    """Returns a name that Docker and Kubernetes both take."""
    words = re.findall("[a-z0-9]+", " ".join(model.name for model in models).lower())
    name = "-".join(words)
    return (name if name[0].isalpha() else f"model-{name}")[:50].rstrip("-")


def bundle_files(
    models: Sequence[ServedModel], checksums: Mapping[str, Any], repository: str, gateway: bool
) -> BundleFiles:
    """`checksums` are those of all the models' files, and `repository` is the image's name."""
    memory = pod_memory(versions(m.base)[number] for m in models for number in m.pinned)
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
        "grace_seconds": config.REQUEST_SECONDS + _BUSY_SECONDS + 20,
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
    image, gateway_image = f"{repository}:{_tag(files, checksums)}", None
    if gateway:
        own = rendered("gateway/Dockerfile") | _source_files()
        files, gateway_image = files | own, f"{repository}-gateway:{_tag(own)}"
    values |= {"image": image, "gateway_image": gateway_image}
    base = (f"kubernetes/base/{name}.yaml" for name in ("kustomization", *_RESOURCES))
    return BundleFiles(files | rendered("compose.yaml", OVERLAY, *base), image, gateway_image)


def _tag(*content: Mapping[str, Any]) -> str:
    """Other content gives another tag, so that applying the manifests rolls it out."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _source_files() -> dict[str, str]:
    """The gateway's image gets the very code that wrote the bundle."""
    package = Path(__file__).parents[2]
    return {
        f"gateway/tfexport/{file.relative_to(package).as_posix()}": file.read_text("utf-8")
        for file in sorted(package.rglob("*.py"))
    }
