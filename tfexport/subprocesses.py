"""An object in a fresh Python process, called through pickles on its stdin and stdout."""

import gc
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tfexport.errors import VerificationError, brief

_SETTINGS = {"CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}
# With huge pages, gigabytes of weights load in half the time.
_DEFAULTS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Subprocess:
    """A context manager, for one thread at a time. Failures raise `VerificationError`."""

    def __init__(self, module: str, python: str = sys.executable) -> None:
        """The child serves the `Worker` class of `module`."""
        self._module, self._python = module, python

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        # Appended, so that the child finds this very package but keeps its own libraries.
        start = "import sys; sys.path.append(sys.argv[1]); from tfexport.subprocesses import serve"
        self._child = subprocess.Popen(
            [
                self._python,
                "-P",
                "-c",
                f"{start}; serve()",
                Path(__file__).parents[1],
                self._module,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=_DEFAULTS | os.environ | _SETTINGS,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        with suppress(OSError):
            self._child.communicate()
        self._log.close()

    def ask(self, what: str, method: str, *arguments: Any) -> Any:
        """`what` names the work in an error."""
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            result, failure = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self._child.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = "It may have run out of memory." if status == -9 else last
            raise VerificationError(
                f"{what} ended the checking process with status {status}. {cause}"
            ) from error
        if failure:
            raise VerificationError(f"{what} failed: {failure}")
        return result


def serve() -> None:
    # Keep the pipe to ourselves: a stray print must not land in it.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # The collector would otherwise slow down the import of a large library.
    gc.set_threshold(50_000, 20, 100)
    worker = importlib.import_module(sys.argv[2]).Worker()
    reply: tuple[Any, str | None]
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = getattr(worker, method)(*arguments), None
        except Exception as error:
            reply = None, " ".join(getattr(error, "message", "").split())[-400:] or brief(error)
        pickle.dump(reply, replies)
        replies.flush()
