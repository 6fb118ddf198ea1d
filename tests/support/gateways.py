"""A gateway in this process, before signatures that run in it too."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import urllib3

from tests.support import commands
from tfexport.serve.gateway import running
from tfexport.serve.gateway.backend import Backend
from tfexport.serve.gateway.settings import Settings


def backend_of(model, name="m"):
    """`model` is an `InProcess`."""
    backend = Backend("http://127.0.0.1:1/unused", name, None)
    backend._model, backend._status_transport, backend._pin = model.client().model, None, (1, None)
    return backend


@contextmanager
def serving(*backends, **settings):
    (port,), loop, ready = commands.free_ports(1), asyncio.new_event_loop(), threading.Event()
    # Only the main thread may handle signals.
    loop.add_signal_handler = lambda *_: None
    task = loop.create_task(running.serve(backends, Settings(port=port, **settings), ready.set))
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
    thread.start()

    def post(path, **body):
        return urllib3.request("POST", f"http://127.0.0.1:{port}{path}", json=body, retries=False)

    try:
        assert ready.wait(60)
        yield SimpleNamespace(port=port, post=post)
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
