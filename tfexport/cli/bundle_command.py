"""`tfexport bundle`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfexport.cli.serve_command import AllVersions, Labels, Names
from tfexport.cli.terminal import Json, Verbose, say, say_json, working
from tfexport.serve import config


def run(
    out: Annotated[list[Path], Argument(help="Each holds numbered versions, or is one of them.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the bundle.")],
    names: Names = None,
    all_versions: AllVersions = False,
    labels: Labels = None,
    force: Annotated[
        bool, Option("--force", help="Overwrite the files of an earlier bundle in DIR.")
    ] = False,
    gateway: Annotated[
        bool, Option("--gateway", help="Put OpenAI's API in front, as a second image.")
    ] = False,
    image: Annotated[
        str | None,
        Option(
            metavar="REGISTRY/NAME",
            help="The image's name, with no tag.",
            show_default="the one given last, or the models' names",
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
    held = {model.name: list(model.pinned) for model in bundle.models}
    if as_json:
        images = {"image": bundle.image, "gateway_image": bundle.gateway_image}
        say_json({"path": folder, **images, "models": held})
        return
    say(f"Wrote {folder}", "bold")
    for name, numbers in held.items():
        say(f"  {name}: version{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}")
    # With this option, Compose also reads the user's compose.override.yaml.
    compose = "docker", "compose", "--project-directory", str(folder)
    steps = [("Run it", [*compose, "up", "--build"])]
    for tagged, context in ((bundle.image, folder), (bundle.gateway_image, folder / "gateway")):
        if tagged:
            steps.append(("Build", ["docker", "build", "-t", tagged, str(context)]))
            steps += [("Push", ["docker", "push", tagged])] if "/" in tagged else []
    steps.append(("Deploy", ["kubectl", "apply", "-k", str(folder / "kubernetes")]))
    for purpose, command in steps:
        say(f"{purpose}: {shlex.join(command)}")
    if "/" not in bundle.image:
        say("A cluster pulls from a registry. Name yours with --image REGISTRY/NAME.")
    if gateway:
        secret = f"{app_name(bundle.models)}-gateway"
        say("The gateway needs a key: TFEXPORT_API_KEY for Compose, and for Kubernetes a Secret:")
        say(f"  kubectl create secret generic {secret} --from-literal=api-key=KEY")
