"""Runs an object in a fresh Python process, and calls it by pickles on its stdin and stdout."""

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

_FORCED_ENV = {"CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}
# With huge pages, gigabytes of weights load in half the time.
_DEFAULT_ENV = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# The return code after SIGKILL, which is how the kernel ends a process that is out of memory.
_KILLED_STATUS = -9
# Only the end of a long TensorFlow message is quoted.
_MAX_MESSAGE_CHARACTERS = 400


class Subprocess:
    """This context manager runs a child process, whose failures raise `VerificationError`.

    Only one thread at a time may use it.
    """

    def __init__(self, module: str, python: str = sys.executable) -> None:
        """The child serves the `Worker` class of `module`."""
        self._module, self._python = module, python
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        return self

    def start(self) -> subprocess.Popen[bytes]:
        """Returns the child. Call this before the first `ask`, to have it import meanwhile."""
        if self._child:
            return self._child
        # The path is appended, so that the child finds this package but keeps its own libraries.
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
            env=_DEFAULT_ENV | os.environ | _FORCED_ENV,
        )
        return self._child

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.kill()
            with suppress(OSError):
                self._child.communicate()
        self._log.close()

    def ask(self, what: str, method: str, *arguments: Any) -> Any:
        """Calls a method of the child's `Worker`. `what` names the work in an error."""
        child = self.start()
        assert child.stdin and child.stdout
        try:
            pickle.dump((method, arguments), child.stdin)
            child.stdin.flush()
            result, failure = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = child.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = "It may have run out of memory." if status == _KILLED_STATUS else last_line
            raise VerificationError(
                f"{what} ended the checking process with status {status}. {cause}"
            ) from error
        if failure:
            raise VerificationError(f"{what} failed: {failure}")
        return result


def serve() -> None:
    """Answers the parent's calls until stdin closes. This is the child's main function."""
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
            message = " ".join(getattr(error, "message", "").split())
            reply = None, message[-_MAX_MESSAGE_CHARACTERS:] or brief(error)
        pickle.dump(reply, replies)
        replies.flush()
