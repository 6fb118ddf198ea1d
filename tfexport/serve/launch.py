"""Runs an engine's processes, from checking the ports to stopping it."""

import ipaddress
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tfexport.client.address import endpoint
from tfexport.client.api import Client
from tfexport.errors import InputError, ServerError, TfexportError
from tfexport.progress import log, step
from tfexport.serve import config, engines
from tfexport.serve.engines import Engine, ServeOptions

# An engine has this long to stop, so that the calls that are under way can finish.
_STOP_SECONDS = config.REQUEST_SECONDS + 5


def resolve(host: str) -> str:
    """Returns the IP address of `host`."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address. Try 127.0.0.1.") from error


def reachable_host(options: ServeOptions) -> str:
    """Returns the address at which a client on this machine finds the server."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)


def _check_ports(options: ServeOptions) -> None:
    host = options.host
    if options.port == options.rest_port:
        raise InputError("--port and --rest-port must differ.")
    for flag, port in (("--port", options.port), ("--rest-port", options.rest_port)):
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise InputError(
                f"Cannot listen on {endpoint(host, port)}: {os.strerror(error.errno or 0)}. "
                f"Stop what uses it, or choose another {flag} or --host."
            ) from error


class _Child:
    """This is one process of an engine. Its output is kept, to explain an early end."""

    def __init__(self, command: list[str], verbose: bool, needs_watchdog: bool) -> None:
        self._verbose = verbose
        self._tail = deque[str](maxlen=2)
        self._process = subprocess.Popen(
            command,
            env=config.ENVIRONMENT | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Ctrl-C then reaches us alone, and we stop the engine in order.
            start_new_session=True,
        )
        self._watchdog = _watchdog(self._process.pid) if needs_watchdog else None
        self._reader = threading.Thread(target=self._relay_output, daemon=True)
        self._reader.start()

    def _relay_output(self) -> None:
        for line in map(str.rstrip, self._process.stdout or ()):
            if line.startswith(engines.NOTE_PREFIX):
                level, _, message = line.removeprefix(engines.NOTE_PREFIX).partition(" ")
                log.log(logging.getLevelNamesMapping().get(level, logging.INFO), "%s", message)
            elif self._verbose:
                print(line, file=sys.stderr)
            self._tail.append(line)

    def require_running(self) -> None:
        if (status := self._process.poll()) is not None:
            self._reader.join(5)
            last = "\n".join(self._tail)
            raise TfexportError(f"The server ended with status {status}. Its last lines:\n{last}")

    def stop(self) -> None:
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt, SystemExit):
            self._process.kill()
            self._process.wait()


def _watchdog(pid: int) -> "subprocess.Popen[bytes]":
    """Starts a shell that ends `pid` when our pipe to it closes, as it does if we are killed."""
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line; kill "$0"', str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


class Server:
    """This is a running engine."""

    def __init__(self, children: Sequence[_Child]) -> None:
        self._children = children

    def check(self) -> None:
        """Waits a moment, and raises if a process of the engine has ended."""
        time.sleep(0.2)
        for child in self._children:
            child.require_running()


@contextmanager
def running(engine: Engine, options: ServeOptions, verbose: bool = False) -> Iterator[Server]:
    """Starts `engine`, waits until its models are available, and stops it on the way out."""
    _check_ports(options)
    if not ipaddress.ip_address(options.host).is_loopback:
        log.warning("Other machines can reach %s, and there is no authentication.", options.host)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        step(
            f"Starting the {engine} engine and loading {', '.join(m.name for m in options.models)}"
        )
        frontend, *upstreams = engines.commands(engine, options, Path(scratch))
        children = []
        # The frontend starts last and so stops first, which lets its calls finish.
        for command in (*upstreams, frontend):
            # The frontend needs no watchdog, since it watches its parent itself.
            child = _Child(command, verbose, needs_watchdog=command is not frontend)
            children.append(child)
            stack.callback(child.stop)
        server = Server(children)
        try:
            for model in options.models:
                address = (
                    f"http://{endpoint(reachable_host(options), options.rest_port)}/{model.name}"
                )
                while not _is_available(address):
                    server.check()
        except TfexportError as error:
            if not upstreams:
                raise
            raise TfexportError(f"{error}\nTo do without it, use --engine embedded.") from error
        log.info("The model%s available", " is" if len(options.models) == 1 else "s are")
        yield server


def _is_available(address: str) -> bool:
    try:
        with Client(address, timeout=5, retries=0) as client:
            return bool(client.signatures())
    except ServerError:
        return False
