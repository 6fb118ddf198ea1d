"""The embedded server's process. It takes those of TF-Serving's flags that apply to it.

Like TF-Serving, it opens its ports only once its models are loaded, and ends if that fails.
"""

import argparse
import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf
from aiohttp import web
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tfexport.client.address import endpoint
from tfexport.progress import log
from tfexport.runtime.session import disable_xla
from tfexport.server.engines import NOTE_PREFIX
from tfexport.server.grpc_api import GrpcServer
from tfexport.server.rest_api import application
from tfexport.server.service import Service
from tfexport.server.store import Store

_GRACE_SECONDS = 10


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model_config_file", type=Path, required=True)
    parser.add_argument("--parent", type=int, default=os.getppid())
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--rest_api_port", type=int, required=True)
    parser.add_argument("--rest_api_timeout_in_ms", type=int, default=30_000)
    parser.add_argument("--max_in_flight", type=int, default=64)
    parser.add_argument("--tensorflow_inter_op_parallelism", type=int, default=0)
    return parser.parse_known_args()[0]


def _watch(stores: Sequence[Store], server: GrpcServer) -> None:
    while True:
        time.sleep(1)
        for store in stores:
            try:
                store.refresh()
            except OSError as error:
                log.warning("Cannot list the versions of %s: %s", store.name, error)
        server.report_health(all(store.loaded for store in stores))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    # Whoever started us was killed, and would leave the ports taken.
    os.kill(os.getpid(), signal.SIGTERM)


async def _serve(service: Service, flags: argparse.Namespace) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    grpc_server = GrpcServer(service, endpoint(flags.host, flags.port))
    app = application(service, flags.rest_api_timeout_in_ms / 1000)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_GRACE_SECONDS)
    await runner.setup()
    await web.TCPSite(runner, flags.host, flags.rest_api_port).start()
    threading.Thread(target=_watch, args=(service.stores, grpc_server), daemon=True).start()
    await stopping.wait()
    await asyncio.gather(runner.cleanup(), asyncio.to_thread(grpc_server.stop, _GRACE_SECONDS))


def main() -> None:
    flags = _flags()
    threading.Thread(target=_end_with, args=(flags.parent,), daemon=True).start()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{NOTE_PREFIX}%(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    disable_xla()
    config = model_server_config_pb2.ModelServerConfig()
    text_format.Parse(flags.model_config_file.read_text(), config)
    session = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=flags.tensorflow_inter_op_parallelism
    )
    stores = [Store(model, session) for model in config.model_config_list.config]
    for store in stores:
        store.refresh()
        if not store.loaded:
            sys.exit(f"No version of {store.name} could be loaded.")
    asyncio.run(_serve(Service(stores, flags.max_in_flight), flags))
    # A request past the grace period, or a load, may still hold a thread.
    os._exit(0)


if __name__ == "__main__":
    main()
