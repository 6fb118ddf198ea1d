"""Defines `tfexport gateway`, which serves OpenAI's API in front of models."""

import json
import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tfexport.cli import serve_command
from tfexport.cli.terminal import CaCert, Json, Verbose, end_step, say, working
from tfexport.client.address import endpoint
from tfexport.errors import InputError
from tfexport.serve.gateway.settings import (
    API_KEY_VARIABLE,
    DEFAULT_MAX_BODY_BYTES,
    DEFAULT_MAX_IN_FLIGHT,
    DEFAULT_MAX_REPLY_BYTES,
    Settings,
)

if TYPE_CHECKING:
    from tfexport.serve.gateway.backend import Backend


def run(
    target: Annotated[
        list[str],
        Argument(
            help="The models to serve. Each is an export's folder, or the address of a served "
            "model."
        ),
    ],
    names: Annotated[
        list[str] | None,
        Option(
            "--name",
            help="The name by which callers ask for a model. Give it once for each TARGET.",
            show_default="the model's own name",
        ),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    max_body_bytes: Annotated[
        int, Option(metavar="N", min=1, help="Refuse a request whose body has more than N bytes.")
    ] = DEFAULT_MAX_BODY_BYTES,
    max_reply_bytes: Annotated[
        int,
        Option(
            metavar="N", min=1, help="Refuse a request that asks for a reply of more than N bytes."
        ),
    ] = DEFAULT_MAX_REPLY_BYTES,
    max_in_flight: Annotated[
        int,
        Option(
            metavar="N", min=1, help="Work on at most N requests at once, and refuse the others."
        ),
    ] = DEFAULT_MAX_IN_FLIGHT,
    truncate: Annotated[
        bool,
        Option(
            "--truncate",
            help="When a text to embed or classify is longer than the model's window, truncate "
            "it instead of refusing it.",
        ),
    ] = False,
    allow_no_key: Annotated[
        bool,
        Option(
            "--allow-no-key",
            help="Allow a --host that other machines can reach even though TFEXPORT_API_KEY is "
            "not set.",
        ),
    ] = False,
    allowed_hosts: Annotated[
        list[str] | None,
        Option(
            "--allowed-host",
            metavar="NAME",
            help="When listening on loopback, accept this name in the Host and Origin headers, "
            "as a proxy may send it. It may be repeated.",
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        Option(min=1, max=65535, help="Also serve /metrics on this port, where it needs no key."),
    ] = None,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve OpenAI's API in front of models. With TFEXPORT_API_KEY set, callers need that key."""
    with working(verbose):
        import asyncio

        from tfexport.serve.gateway.backend import Backend
        from tfexport.serve.gateway.running import require_key, serve

        if names and len(names) != len(target):
            raise InputError("Give --name once for each TARGET, or not at all.")
        settings = Settings(
            host=host,
            port=port,
            metrics_port=metrics_port,
            api_key=os.environ.get(API_KEY_VARIABLE, "").strip(),
            allow_no_key=allow_no_key,
            allowed_hosts=[name.lower() for name in allowed_hosts or ()],
            max_body_bytes=max_body_bytes,
            max_reply_bytes=max_reply_bytes,
            max_in_flight=max_in_flight,
            truncate=truncate,
        )
        require_key(settings)
        model_names: Sequence[str | None] = names or [None] * len(target)
        backends = [
            Backend(location, name, ca_cert)
            for location, name in zip(target, model_names, strict=True)
        ]
        end_step()
        url = f"http://{endpoint(host, port)}/v1"

        def announce() -> None:
            if as_json:
                print(json.dumps({"url": url, "models": [x.name for x in backends]}), flush=True)
                return
            say(f"OpenAI's API is at {url}, with {', '.join(x.name for x in backends)}.", "bold")
            header = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if settings.api_key else ""
            for backend in backends:
                if backend.is_ready:
                    say(f"  {shlex.join(_curl_example(backend, url))}{header}")
            say("Ctrl-C stops it.", "bold")

        asyncio.run(serve(backends, settings, announce))


def _curl_example(backend: "Backend", url: str) -> list[str]:
    """Returns a curl command that asks the model to do its task."""
    manifest = backend.default.manifest
    route = backend.default.route.removeprefix("/v1")
    _, row = serve_command.example(manifest)
    text = row["text"]
    bodies: dict[str, dict[str, Any]] = {
        "/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
        "/completions": {"prompt": text},
        "/rerank": {"query": "When?", "documents": ["At seven.", "By ferry."]},
        "/embeddings": {"input": text},
        "/classify": {"input": text},
        "/answer": {"inputs": {"question": text, "context": row.get("text_pair")}},
        "/predict": {"inputs": [row]},
        "/tokenize": {"prompt": text},
    }
    if route == "/completions" and manifest.chat:
        route = "/chat/completions"
    body = {"model": backend.name} | bodies.get(route, {"inputs": text})
    return ["curl", "-s", url + route, "-d", json.dumps(body)]
