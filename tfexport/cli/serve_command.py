"""Defines `tfexport serve`, and the options that `bundle` shares with it."""

import json
import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tfexport.cli.terminal import Json, Verbose, say, working
from tfexport.client.address import endpoint
from tfexport.format.manifest import Manifest
from tfexport.serve import config, engines

Folders = Annotated[
    list[Path],
    Argument(
        help="The exports to serve. Each is a folder that holds numbered versions, or the "
        "folder of one version."
    ),
]
Names = Annotated[
    list[str] | None,
    Option(
        "--name",
        help="The name to serve a model under. Give it once for each OUT.",
        show_default="the preset's name",
    ),
]
AllVersions = Annotated[
    bool, Option("--all-versions", help="Serve every version, not only the newest.")
]
Labels = Annotated[
    list[str] | None,
    Option(
        "--label",
        metavar="[NAME:]LABEL=VERSION",
        help="Give a version a label, such as stable=1. All versions are then served. It may "
        "be repeated.",
    ),
]


def run(
    out: Folders,
    names: Names = None,
    engine: Annotated[
        engines.Engine,
        Option(
            help="The server to run. auto takes tensorflow_model_server if it is installed, else "
            "Docker, else tfexport's embedded server."
        ),
    ] = "auto",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on for gRPC.")] = 8500,
    rest_port: Annotated[
        int, Option(min=1, max=65535, help="The port to listen on for REST.")
    ] = 8501,
    all_versions: AllVersions = False,
    labels: Labels = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve exports over gRPC and REST until stopped."""
    from tfexport.serve import launch

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup, a hangup must stay ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with working(verbose), suppress(KeyboardInterrupt):
        models = config.served_models(out, names or [], all_versions, labels or [])
        plan = engines.ServeOptions(models, launch.resolve(host), port, rest_port)
        chosen = engines.choose(engine)
        with launch.running(chosen, plan, verbose) as server:
            _announce(chosen, plan, launch.reachable_host(plan), as_json)
            while True:
                server.check()


def example(manifest: Manifest | None) -> tuple[str, dict[str, Any]]:
    """Returns the signature that does the model's task, and one row of inputs for it."""
    import numpy as np

    if manifest and manifest.predictor:
        text = "The film was a joy to watch."
        row: dict[str, Any] = {}
        for name, port in manifest.predictor.inputs.items():
            fallback = text if port.dtype == "string" else np.zeros((), port.dtype).item()
            value, *_ = manifest.predictor.examples.get(name, [fallback])
            row[name] = np.full(port.shape, value).tolist()
        return "predict", row
    if manifest and manifest.sentence:
        return "encode", {"text": "The ferry leaves at seven.", "prompt_name": ""}
    if manifest and (head := manifest.token_head):
        rows = {
            "tag": {"text": "Ada Lovelace took the ferry to Oslo."},
            "answer": {"text": "When does it leave?", "text_pair": "The ferry leaves at seven."},
            "fill_mask": {"text": f"The ferry leaves at {head.mask_token}."},
        }
        return head.kind, rows[head.kind]
    if not manifest or manifest.model:
        is_seq2seq = manifest and manifest.model and manifest.model.is_seq2seq
        seq2seq_text = "summarize: The ferry leaves at seven, unless the fog is too thick to sail."
        return "serving_default", {"text": seq2seq_text if is_seq2seq else "Hello, my name is"}
    if not manifest.classifier:
        return "embed" if manifest.encoder else "tokenize", {"text": "The ferry leaves at seven."}
    labels = [label.lower() for label in manifest.classifier.labels]
    # A reranker has one score, and a natural language inference model has the label entailment.
    if "classify_pair" in manifest.signatures and (len(labels) == 1 or "entailment" in labels):
        pair = {"text": "When does the ferry leave?", "text_pair": "The ferry leaves at seven."}
        return "classify_pair", pair
    return "classify", {"text": "The film was a joy to watch."}


def _ways_to_call(model: config.ServedModel, grpc: str, rest: str) -> dict[str, str]:
    """Returns the model's addresses, and example commands that call it."""
    manifest = model.manifest()
    signature, row = example(manifest)
    if manifest and signature not in manifest.signatures:
        signature = "serving_default"
    is_default = signature in ("serving_default", "predict", "classify", "embed", "tokenize")
    body = {} if is_default else {"signature_name": signature}
    instances = {"instances": [dict(row) if len(row) > 1 else row["text"]]}
    url = f"http://{rest}/v1/models/{model.name}:predict"
    address = f"grpc://{grpc}/{model.name}"
    call = ["tfexport", "call", address, signature, row.pop("text")]
    if signature == "predict":
        call += [f"--input={name}={json.dumps([value])}" for name, value in row.items()]
    elif "text_pair" in row:
        call += "--text-pair", row["text_pair"]
    return {
        "name": model.name,
        "grpc": address,
        "rest": f"http://{rest}/{model.name}",
        "curl": shlex.join(["curl", "-s", url, "-d", json.dumps(body | instances)]),
        "call": shlex.join(call),
    }


def _announce(engine: str, plan: engines.ServeOptions, host: str, as_json: bool) -> None:
    grpc, rest = endpoint(host, plan.port), endpoint(host, plan.rest_port)
    models = [_ways_to_call(model, grpc, rest) for model in plan.models]
    if as_json:
        print(json.dumps({"engine": engine, **models[0], "models": models}), flush=True)
        return
    for model in models:
        say(f"Serving {model['name']} with the {engine} engine.", "bold")
        say(f"  gRPC: {model['grpc']}\n  REST: {model['rest']}")
        say(f"Try it:\n  {model['curl']}\n  {model['call']}")
    say("Ctrl-C stops it once its calls have finished. A second Ctrl-C stops it at once.", "bold")
