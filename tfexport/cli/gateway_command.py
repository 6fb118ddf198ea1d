"""`tfexport gateway`."""

import json
import os
import shlex
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tfexport.cli.terminal import CaCert, Json, Verbose, end_step, say, working
from tfexport.client.address import endpoint
from tfexport.errors import InputError

if TYPE_CHECKING:
    from tfexport.gateway.backend import Backend


def run(
    target: Annotated[list[str], Argument(help="Served addresses, or folders of exports.")],
    names: Annotated[
        list[str] | None,
        Option(
            "--name", help="What callers name a model: one for each TARGET.", show_default="its own"
        ),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port.")] = 8000,
    max_body_bytes: Annotated[int, Option(metavar="N", min=1, help="Of one request.")] = 4 * 2**20,
    max_in_flight: Annotated[
        int, Option(metavar="N", min=1, help="Requests at once. Each choice counts as one.")
    ] = 64,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve OpenAI's API in front of models. With TFEXPORT_API_KEY set, callers need that key."""
    with working(verbose):
        import asyncio

        from tfexport.gateway.backend import Backend
        from tfexport.gateway.door import KEY_VARIABLE, DoorLimits
        from tfexport.gateway.running import serve

        if names and len(names) != len(target):
            raise InputError("Give --name once for each TARGET, or not at all.")
        given: Any = names or [None] * len(target)
        backends = [Backend(*pair, ca_cert) for pair in zip(target, given, strict=True)]
        end_step()
        limits = DoorLimits(max_body_bytes, max_in_flight, os.environ.get(KEY_VARIABLE, "").strip())
        url = f"http://{endpoint(host, port)}/v1"

        def announce() -> None:
            if as_json:
                print(json.dumps({"url": url, "models": [x.name for x in backends]}), flush=True)
                return
            say(f"OpenAI's API is at {url}, with {', '.join(x.name for x in backends)}.", "bold")
            key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' * bool(limits.api_key)
            for backend in (backend for backend in backends if backend.is_ready):
                say(f"  {shlex.join(_example(backend, url))}{key}")
            say("Ctrl-C stops it.", "bold")

        asyncio.run(serve(backends, host, port, limits, announce))


def _example(backend: "Backend", url: str) -> list[str]:
    manifest = backend.version.manifest
    body: dict[str, Any]
    if manifest["model"] and manifest["chat"]:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    elif manifest["model"]:
        route, body = "completions", {"prompt": "Hello, my name is"}
    elif manifest["classifier"] and len(manifest["classifier"]["labels"]) == 1:
        route, body = "rerank", {"query": "When?", "documents": ["At seven.", "By ferry."]}
    else:
        route, body = "embeddings", {"input": "The ferry leaves at seven."}
    return ["curl", "-s", f"{url}/{route}", "-d", json.dumps({"model": backend.name} | body)]
