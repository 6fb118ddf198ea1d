"""Runs an engine as a child process, from checking the ports to stopping it."""

import ipaddress
import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfexport.client.address import endpoint
from tfexport.client.api import Client
from tfexport.contract.manifest import Manifest
from tfexport.contract.versions import find_version, versions
from tfexport.errors import InputError, ServerError, TfexportError
from tfexport.progress import log, step
from tfexport.server import engines
from tfexport.server.engines import Engine, Plan

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_STOP_SECONDS = 15


def make_plan(
    out: Path,
    name: str | None,
    host: str,
    ports: tuple[int, int],
    all_versions: bool,
    labels: list[str],
) -> Plan:
    folder = find_version(out).absolute()
    base, known = folder.parent, versions(folder.parent)
    if folder not in known.values():
        raise InputError(f"{out} is a SavedModel with no version number. Move it to {out}/1.")
    if name is None:
        name = base.name
        with suppress(InputError):
            name = Manifest.read(folder).name
        name = "_".join(_NAME.findall(name)) or "model"
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot go in a URL. Give a --name of letters, digits, . _ and -."
        )

    numbers = {}
    for label in labels:
        found = re.fullmatch(r"([A-Za-z0-9_]+)=([0-9]+)", label)
        if not found or int(found[2]) not in known:
            raise InputError(f"--label {label} must be LABEL=VERSION, with one of {sorted(known)}.")
        numbers[found[1]] = int(found[2])
    only = int(folder.name) if folder == out.absolute() else None
    if only is not None and (all_versions or labels):
        raise InputError(f"--all-versions and --label need the base path, {out.parent}.")
    return Plan(base, name, _resolve(host), *ports, all_versions, numbers, only)


def _resolve(host: str) -> str:
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address. Try 127.0.0.1.") from error


def reachable_host(plan: Plan) -> str:
    """Where a client on this machine finds the server."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(plan.host, plan.host)


def _check_ports(plan: Plan, host: str) -> None:
    if plan.port == plan.rest_port:
        raise InputError("--port and --rest-port must differ.")
    for flag, port in (("--port", plan.port), ("--rest-port", plan.rest_port)):
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise InputError(
                f"Cannot listen on {endpoint(host, port)}: {os.strerror(error.errno or 0)}. "
                f"Stop what uses it, or choose another {flag} or --host."
            ) from error


class Server:
    """A running engine. Its output is kept, to explain an early end."""

    def __init__(self, command: list[str], verbose: bool) -> None:
        self._verbose, self._tail = verbose, deque[str](maxlen=2)
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Ctrl-C then reaches us alone, and we stop the engine in order.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _relay(self) -> None:
        for line in map(str.rstrip, self._child.stdout or ()):
            if line.startswith(engines.NOTE_PREFIX):
                level, _, message = line.removeprefix(engines.NOTE_PREFIX).partition(" ")
                log.log(logging.getLevelNamesMapping().get(level, logging.INFO), "%s", message)
            elif self._verbose:
                print(line, file=sys.stderr)
            elif re.search("Loading servable: .* failed", line):
                log.warning("%s", line.partition("] ")[2])
            self._tail.append(line)

    def check(self, wait: float | None) -> None:
        """Raise if the engine ends within `wait` seconds."""
        with suppress(subprocess.TimeoutExpired):
            status = self._child.wait(wait)
            self._reader.join(5)
            last = "\n".join(self._tail)
            raise TfexportError(f"The server ended with status {status}. Its last lines:\n{last}")

    def stop(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(_STOP_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt, SystemExit):
            self._child.kill()
            self._child.wait()


@contextmanager
def running(engine: Engine, plan: Plan, verbose: bool = False) -> Iterator[Server]:
    """Start `engine`, wait until the model is available, and stop it on the way out."""
    is_native = engine == "tf-serving"
    _check_ports(plan, "0.0.0.0" if is_native else plan.host)
    if is_native:
        log.warning(
            "%s listens on every interface, whatever --host says, and has no authentication. "
            "To stay on loopback, use --engine docker or --engine embedded.",
            engines.BINARY,
        )
    elif not ipaddress.ip_address(plan.host).is_loopback:
        log.warning("Other machines can reach %s, and there is no authentication.", plan.host)

    with tempfile.TemporaryDirectory() as scratch:
        # Docker may run the server as another user.
        Path(scratch).chmod(0o755)
        step(f"Starting the {engine} engine and loading {plan.name}")
        server = Server(engines.command(engine, plan, Path(scratch)), verbose)
        try:
            address = f"http://{endpoint(reachable_host(plan), plan.rest_port)}/{plan.name}"
            while not _is_available(address):
                server.check(wait=0.2)
            log.info("The model is available")
            yield server
        finally:
            server.stop()


def _is_available(address: str) -> bool:
    try:
        with Client(address, timeout=5, retries=0) as client:
            return bool(client.signatures())
    except ServerError:
        return False
