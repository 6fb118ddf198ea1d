"""Runs the gateway until a signal, and then lets the requests under way end."""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable, Sequence

from aiohttp import web

from tfexport.client.address import endpoint, is_loopback
from tfexport.errors import InputError
from tfexport.gateway.backend import Backend
from tfexport.gateway.door import KEY_VARIABLE, DoorLimits
from tfexport.gateway.routes import Gateway
from tfexport.progress import log

_DRAIN_SECONDS = 300


async def serve(
    backends: Sequence[Backend],
    host: str,
    port: int,
    limits: DoorLimits,
    announce: Callable[[], None],
) -> None:
    if twice := [name for name, count in Counter(x.name for x in backends).items() if count > 1]:
        raise InputError(f"Two targets are named {twice[0]}. Give each a --name.")
    if not (is_loopback(host) or limits.api_key):
        log.warning(
            "Anyone who can reach %s can use these models. Set %s.",
            host or "this machine",
            KEY_VARIABLE,
        )
    app = Gateway(backends, limits).application()
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_SECONDS
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise InputError(
                f"Cannot listen on {endpoint(host, port)}. Choose another --port or --host."
            ) from error
        stopping, loop, signals = (
            asyncio.Event(),
            asyncio.get_running_loop(),
            (signal.SIGINT, signal.SIGTERM),
        )
        for number in signals:
            loop.add_signal_handler(number, stopping.set)
        announce()
        await stopping.wait()
        # A second signal does not wait.
        for number in signals:
            loop.remove_signal_handler(number)
    finally:
        await runner.cleanup()
