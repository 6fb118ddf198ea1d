"""This process holds the ports of `serve`, and speaks TF-Serving's protocol on them.

It runs the models itself, as the embedded engine, or has a TF-Serving behind it run them. Like
TF-Serving, it opens its ports only once its models are loaded, and ends if that fails.
"""

import argparse
import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import tensorflow as tf
from aiohttp import web
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tfexport.client.address import endpoint, is_loopback
from tfexport.client.runtime.session import ModelSession, disable_xla
from tfexport.errors import TfexportError
from tfexport.progress import log
from tfexport.serve.config import INTER_OP_THREADS, REQUEST_SECONDS, REQUEST_THREADS
from tfexport.serve.engines import NOTE_PREFIX
from tfexport.serve.frontend.grpc_api import GrpcServer
from tfexport.serve.frontend.rest_api import application
from tfexport.serve.frontend.service import Service
from tfexport.serve.frontend.upstream import Upstream
from tfexport.serve.frontend.version_store import Model, VersionStore

_EMBEDDED_IN_FLIGHT = 64
# TF-Serving needs a few threads for itself, and refuses every call when it has none left.
_UPSTREAM_IN_FLIGHT = REQUEST_THREADS - 16


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--scratch", type=Path, required=True, help="holds models.config")
    parser.add_argument("--parent", type=int, required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--rest-port", type=int, required=True)
    parser.add_argument("--upstream", help="the gRPC address of a TF-Serving")
    return parser.parse_args()


def _load_embedded(folder: Path) -> ModelSession:
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=INTER_OP_THREADS)
    model = ModelSession(folder, config)
    model.warm_up()
    return model


def _watch_versions(
    stores: Sequence[VersionStore], server: GrpcServer, unload_unused: Callable[[], None]
) -> None:
    while True:
        time.sleep(1)
        for store in stores:
            try:
                store.refresh()
                unload_unused()
            except (OSError, TfexportError) as error:
                log.warning("Cannot follow the versions of %s: %s", store.name, error)
        server.report_health(all(store.loaded for store in stores))


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    # Whoever started us was killed, and would leave the ports taken.
    os.kill(os.getpid(), signal.SIGTERM)


async def _serve(
    service: Service, flags: argparse.Namespace, unload_unused: Callable[[], None]
) -> None:
    stopping = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stopping.set)
    grpc_server = GrpcServer(service, endpoint(flags.host, flags.port))
    app = application(service, REQUEST_SECONDS, is_loopback(flags.host))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=REQUEST_SECONDS)
    await runner.setup()
    await web.TCPSite(runner, flags.host, flags.rest_port).start()
    threading.Thread(
        target=_watch_versions, args=(service.stores, grpc_server, unload_unused), daemon=True
    ).start()
    await stopping.wait()
    await asyncio.gather(runner.cleanup(), asyncio.to_thread(grpc_server.stop, REQUEST_SECONDS))


def main() -> None:
    flags = _parse_flags()
    threading.Thread(target=_exit_with_parent, args=(flags.parent,), daemon=True).start()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{NOTE_PREFIX}%(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    config = model_server_config_pb2.ModelServerConfig()
    text_format.Parse((flags.scratch / "models.config").read_text(), config)
    load: Callable[[Path], Model]
    unload_unused: Callable[[], None]
    if flags.upstream:
        upstream = Upstream(flags.upstream, flags.scratch)
        upstream.wait_until_up()
        load, unload_unused = upstream.load, upstream.unload_unused
        max_in_flight = _UPSTREAM_IN_FLIGHT
    else:
        disable_xla()
        # An embedded model is freed with its last reference, so there is nothing to unload.
        load, unload_unused = _load_embedded, lambda: None
        max_in_flight = _EMBEDDED_IN_FLIGHT
    stores = [VersionStore(model_config, load) for model_config in config.model_config_list.config]
    for store in stores:
        store.refresh()
        if not store.loaded:
            sys.exit(
                f"No version of {store.name} could be loaded. Check it with `tfexport verify`."
            )
    asyncio.run(_serve(Service(stores, max_in_flight), flags, unload_unused))
    # A request past the grace period, or a load, may still hold a thread.
    os._exit(0)


if __name__ == "__main__":
    main()
