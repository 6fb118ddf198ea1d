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
from dataclasses import replace
from pathlib import Path

from tfexport.client.address import endpoint
from tfexport.client.api import Client
from tfexport.contract.versions import versions
from tfexport.errors import InputError, ServerError, TfexportError
from tfexport.progress import log, step
from tfexport.server import engines
from tfexport.server.config import BINARY, ServedModel
from tfexport.server.engines import FALLING_BACK, Engine, Plan

_STOP_SECONDS = 15
# TF-Serving reports a failed load in one way while it runs, and in another as it starts.
_FAILED_LOAD = re.compile(
    r"\{name: (\S+) version: (\d+)\} (?:failed|due to error): (.*?)(?:\}, |$)"
)


def resolve(host: str) -> str:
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

    def __init__(self, command: list[str], verbose: bool, needs_watching: bool) -> None:
        self._verbose, self._tail = verbose, deque[str](maxlen=2)
        # The name and version of each that TF-Serving could not load.
        self.broken: set[tuple[str, int]] = set()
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
        self._watchdog = _watchdog(self._child.pid) if needs_watching else None
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _relay(self) -> None:
        for line in map(str.rstrip, self._child.stdout or ()):
            if line.startswith(engines.NOTE_PREFIX):
                level, _, message = line.removeprefix(engines.NOTE_PREFIX).partition(" ")
                log.log(logging.getLevelNamesMapping().get(level, logging.INFO), "%s", message)
            elif self._verbose:
                print(line, file=sys.stderr)
            for name, number, reason in _FAILED_LOAD.findall(line):
                self.broken.add((name, int(number)))
                log.warning("Version %s of %s is not served. %s", number, name, reason)
            self._tail.append(line)

    def check(self, wait: float | None) -> None:
        """Raise if the engine ends within `wait` seconds."""
        with suppress(subprocess.TimeoutExpired):
            status = self._child.wait(wait)
            self._reader.join(5)
            last = "\n".join(self._tail)
            raise TfexportError(f"The server ended with status {status}. Its last lines:\n{last}")

    def stop(self) -> None:
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()
        self._child.terminate()
        try:
            self._child.wait(_STOP_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt, SystemExit):
            self._child.kill()
            self._child.wait()


def _watchdog(pid: int) -> "subprocess.Popen[bytes]":
    """Ends the engine when our end of its pipe closes, as it does even if we are killed."""
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line; kill "$0"', str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


@contextmanager
def running(engine: Engine, plan: Plan, verbose: bool = False) -> Iterator[Server]:
    """Start `engine`, wait until its models are available, and stop it on the way out."""
    is_native = engine == "tf-serving"
    _check_ports(plan, "0.0.0.0" if is_native else plan.host)
    if is_native:
        log.warning(
            "%s listens on every interface, whatever --host says, and has no authentication. "
            "To stay on loopback, use --engine docker or --engine embedded.",
            BINARY,
        )
    elif not ipaddress.ip_address(plan.host).is_loopback:
        log.warning("Other machines can reach %s, and there is no authentication.", plan.host)

    with tempfile.TemporaryDirectory() as scratch:
        # Docker may run the server as another user.
        Path(scratch).chmod(0o755)
        step(f"Starting the {engine} engine and loading {', '.join(m.name for m in plan.models)}")
        server = _start(engine, plan, Path(scratch), verbose)
        try:
            yield server
        finally:
            server.stop()


def _start(engine: Engine, plan: Plan, scratch: Path, verbose: bool) -> Server:
    """TF-Serving ends if a version fails at start, so it is started again without that one."""
    broken: set[tuple[str, int]] = set()
    models = list(plan.models)
    while True:
        engines.write_configs(engine, models, scratch)
        polling = ["--model_config_file_poll_wait_seconds=1"] * bool(broken)
        command = engines.command(engine, plan, scratch) + polling
        server = Server(command, verbose, needs_watching=engine != "embedded")
        try:
            for model in models:
                address = f"http://{endpoint(reachable_host(plan), plan.rest_port)}/{model.name}"
                while not _is_available(address):
                    server.check(wait=0.2)
            break
        except BaseException as error:
            server.stop()
            if not isinstance(error, TfexportError) or engine == "embedded":
                raise
            if server.broken <= broken:
                raise TfexportError(f"{error}\nTo do without it, use --engine embedded.") from error
            broken |= server.broken
            models = [_without(broken, model) for model in plan.models]
    for wanted, model in zip(plan.models, models, strict=True):
        if wanted != model:
            log.warning(FALLING_BACK, model.name, max(model.pinned))
    # A running server keeps its version when a newer one is broken, and follows the next good one.
    engines.write_configs(engine, plan.models, scratch)
    log.info("The model%s available", " is" if len(models) == 1 else "s are")
    return server


def _without(broken: set[tuple[str, int]], model: ServedModel) -> ServedModel:
    numbers = sorted(model.pinned or versions(model.base))
    good = [number for number in numbers if (model.name, number) not in broken]
    if not good:
        raise TfexportError(
            f"No version of {model.name} could be loaded. Check it with `tfexport verify`, or use "
            "--engine embedded."
        )
    if good == numbers:
        return model
    return replace(model, pinned=tuple(good if model.all_versions else good[-1:]))


def _is_available(address: str) -> bool:
    try:
        with Client(address, timeout=5, retries=0) as client:
            return bool(client.signatures())
    except ServerError:
        return False
