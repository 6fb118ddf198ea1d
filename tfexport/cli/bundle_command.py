"""Defines `tfexport bundle`, which writes the files that deploy exports."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfexport.cli.serve_command import AllVersions, Folders, Labels, Names
from tfexport.cli.terminal import Json, Verbose, say, say_json, working
from tfexport.serve import config


def run(
    out: Folders,
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder to write the bundle to.")],
    names: Names = None,
    all_versions: AllVersions = False,
    labels: Labels = None,
    force: Annotated[
        bool, Option("--force", help="Overwrite the files of an earlier bundle in DIR.")
    ] = False,
    gateway: Annotated[
        bool, Option("--gateway", help="Add a second image, which serves OpenAI's API.")
    ] = False,
    image: Annotated[
        str | None,
        Option(
            metavar="REGISTRY/NAME",
            help="The image's name, with no tag.",
            show_default="the earlier bundle's, else the models' names",
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a Dockerfile, a Compose file and a Kustomize base for SavedModels."""
    from tfexport.serve.deploy.bundle import write_bundle
    from tfexport.serve.deploy.bundle_files import app_name

    with working(verbose):
        models = config.served_models(out, names or [], all_versions, labels or [])
        bundle = write_bundle(models, folder, force, gateway, image)
    versions_by_model = {model.name: list(model.pinned) for model in bundle.models}
    if as_json:
        images = {"image": bundle.image, "gateway_image": bundle.gateway_image}
        say_json({"path": folder, **images, "models": versions_by_model})
        return
    say(f"Wrote {folder}", "bold")
    for name, numbers in versions_by_model.items():
        noun = "versions" if len(numbers) > 1 else "version"
        say(f"  {name}: {noun} {', '.join(map(str, numbers))}")
    # With --project-directory, Compose also reads the user's compose.override.yaml.
    compose = "docker", "compose", "--project-directory", str(folder)
    steps = [("Run it", [*compose, "up", "--build"])]
    for image_tag, context in ((bundle.image, folder), (bundle.gateway_image, folder / "gateway")):
        if image_tag:
            steps.append(("Build", ["docker", "build", "-t", image_tag, str(context)]))
            names_a_registry = "/" in image_tag
            if names_a_registry:
                steps.append(("Push", ["docker", "push", image_tag]))
    steps.append(("Deploy", ["kubectl", "apply", "-k", str(folder / "kubernetes")]))
    for purpose, command in steps:
        say(f"{purpose}: {shlex.join(command)}")
    if "/" not in bundle.image:
        say("A cluster pulls from a registry. Name yours with --image REGISTRY/NAME.")
    if gateway:
        secret = f"{app_name(bundle.models)}-gateway"
        say("The gateway needs a key: TFEXPORT_API_KEY for Compose, and for Kubernetes a Secret:")
        say(f"  kubectl create secret generic {secret} --from-literal=api-key=KEY")
