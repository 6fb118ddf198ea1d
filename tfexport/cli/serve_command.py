"""`tfexport serve`."""

import json
import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tfexport.cli.terminal import Json, Verbose, say, working
from tfexport.client.address import endpoint
from tfexport.contract.manifest import Manifest
from tfexport.contract.versions import find_version
from tfexport.errors import InputError
from tfexport.server import engines


def run(
    out: Annotated[Path, Argument(help="The folder that holds the numbered versions.")],
    name: Annotated[
        str | None, Option(help="The model's name.", show_default="the preset's")
    ] = None,
    engine: Annotated[
        engines.Engine,
        Option(help="auto takes tensorflow_model_server, else Docker, else the embedded server."),
    ] = "auto",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The gRPC port.")] = 8500,
    rest_port: Annotated[int, Option(min=1, max=65535, help="The REST port.")] = 8501,
    all_versions: Annotated[
        bool, Option("--all-versions", help="Serve every version, not only the newest.")
    ] = False,
    label: Annotated[
        list[str] | None,
        Option(metavar="LABEL=VERSION", help="Name a version. Implies --all-versions."),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve an export over gRPC and REST until stopped."""
    from tfexport.server import launch

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with working(verbose), suppress(KeyboardInterrupt):
        plan = launch.make_plan(out, name, host, (port, rest_port), all_versions, label or [])
        chosen = engines.choose(engine)
        with launch.running(chosen, plan, verbose) as server:
            _announce(chosen, plan, launch.reachable_host(plan), as_json)
            server.check(wait=None)


def _example(plan: engines.Plan) -> Any:
    """One row for `serving_default`, which may take a Keras model's other inputs too."""
    import numpy as np

    text = "Hello, my name is"
    with suppress(InputError):
        folder = find_version(plan.base / ("" if plan.version is None else str(plan.version)))
        if len(inputs := (Manifest.read(folder).predictor or {}).get("inputs", {})) > 1:
            return {
                name: text if x["dtype"] == "string" else np.zeros(x["shape"], x["dtype"]).tolist()
                for name, x in inputs.items()
            }
    return text


def _announce(engine: str, plan: engines.Plan, host: str, as_json: bool) -> None:
    grpc, rest = endpoint(host, plan.port), endpoint(host, plan.rest_port)
    url = f"http://{rest}/v1/models/{plan.name}:predict"
    curl = shlex.join(["curl", "-s", url, "-d", json.dumps({"instances": [_example(plan)]})])
    facts = {
        "engine": engine,
        "grpc": f"grpc://{grpc}/{plan.name}",
        "rest": f"http://{rest}/{plan.name}",
        "curl": curl,
    }
    if as_json:
        print(json.dumps(facts), flush=True)
        return
    say(f"Serving {plan.name} with the {engine} engine. Ctrl-C stops it.", "bold")
    say(f"  gRPC: {facts['grpc']}\n  REST: {facts['rest']}\nTry it:\n  {curl}")
    say(f"  tfexport call {shlex.quote(facts['grpc'])} tokenize 'Hello, world'")
