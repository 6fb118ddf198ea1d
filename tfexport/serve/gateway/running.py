"""Runs the gateway until a signal, and then lets the requests under way end."""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from aiohttp import web

from tfexport.client.address import endpoint, is_loopback
from tfexport.errors import InputError
from tfexport.progress import log
from tfexport.serve.gateway.backend import Backend
from tfexport.serve.gateway.routes import Gateway
from tfexport.serve.gateway.settings import API_KEY_VARIABLE, Settings

_DRAIN_SECONDS = 300
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def require_key(settings: Settings) -> None:
    """Refuses to listen beyond loopback without an API key, unless the settings allow it."""
    if is_loopback(settings.host) or settings.api_key:
        return
    danger = f"Anyone who can reach {settings.host or 'this machine'} could use these models"
    if not settings.allow_no_key:
        raise InputError(f"{danger}. Set {API_KEY_VARIABLE}, or give --allow-no-key.")
    log.warning("%s.", danger)


async def serve(
    backends: Sequence[Backend], settings: Settings, announce: Callable[[], None]
) -> None:
    """Serves `backends` until a signal comes. It calls `announce` once the ports are open."""
    name_counts = Counter(backend.name for backend in backends)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise InputError(f"Two targets are named {duplicates[0]}. Give each a --name.")
    gateway = Gateway(backends, settings)
    async with AsyncExitStack() as stack:
        if settings.metrics_port:
            # This port asks for no API key, since Prometheus's pod annotations cannot carry one.
            metrics_app = web.Application()
            metrics_app.router.add_get("/metrics", gateway.recorder.metrics)
            await _listen(
                stack, metrics_app, settings.host, settings.metrics_port, "--metrics-port"
            )
        server = await _listen(stack, gateway.application(), settings.host, settings.port, "--port")
        dropping_idle = asyncio.create_task(gateway.connections.drop_idle(server))
        stack.callback(dropping_idle.cancel)
        stopping = asyncio.Event()
        loop = asyncio.get_running_loop()
        for signal_number in _SIGNALS:
            loop.add_signal_handler(signal_number, stopping.set)
        announce()
        await stopping.wait()
        # A second signal ends the process without waiting for requests.
        for signal_number in _SIGNALS:
            loop.remove_signal_handler(signal_number)


async def _listen(
    stack: AsyncExitStack, app: web.Application, host: str, port: int, flag: str
) -> web.Server:
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_SECONDS
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {endpoint(host, port)}. Choose another {flag} or --host."
        ) from error
    assert runner.server
    return runner.server
