"""`tfexport bundle`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfexport.cli.serve_command import AllVersions, Labels, Names
from tfexport.cli.terminal import Json, Verbose, say, say_json, working
from tfexport.server import config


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
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a Dockerfile, a Compose file and Kubernetes manifests for exports."""
    from tfexport.server.bundle import gateway_image, image_name, write_bundle

    with working(verbose):
        models = config.served_models(out, names or [], all_versions, labels or [])
        models = write_bundle(models, folder, force, gateway)
    held, image = {model.name: list(model.pinned) for model in models}, image_name(models)
    if as_json:
        say_json({"path": folder, "image": image, "models": held})
        return
    say(f"Wrote {folder}", "bold")
    for name, numbers in held.items():
        say(f"  {name}: version{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}")
    second = ["docker", "build", "-t", gateway_image(models), folder / "gateway"]
    for purpose, command in {
        "Run it": ["docker", "compose", "-f", folder / "compose.yaml", "up", "--build"],
        "Build the image": ["docker", "build", "-t", image, folder],
        **({"Build the gateway's": second} if gateway else {}),
        "Push that, name it in deployment.yaml, and deploy": [
            *("kubectl", "apply", "-f", folder / "kubernetes")
        ],
    }.items():
        say(f"{purpose}: {shlex.join(map(str, command))}")
