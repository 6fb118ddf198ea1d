"""Runs an export as TF-Serving does: a fresh process, a Session, XLA off, no KerasHub."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tfexport.archive.contract import Tensors
from tfexport.errors import VerificationError


class StockProcess:
    """A context manager, for one thread at a time. Failures raise `VerificationError`."""

    def __init__(self, python: str = sys.executable) -> None:
        self._python = python

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        # Appended, so that the child finds this very package but keeps its own TensorFlow.
        home = str(Path(__file__).parents[2])
        start = "import sys; sys.path.append(sys.argv[1]); import tfexport.checks.worker as w"
        # The collector would otherwise slow down the import of TensorFlow.
        start = f"import gc; gc.set_threshold(50_000, 20, 100); {start}"
        self._child = subprocess.Popen(
            [self._python, "-P", "-c", f"{start}; w.main()", home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"},
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        with suppress(OSError):
            self._child.communicate()
        self._log.close()

    def open(self, folder: Path, allow_mutable_tables: bool = False) -> list[str]:
        """Audit, load and warm up a version. Returns its ops."""
        ops, problems = self._ask("The op audit", "audit", folder, allow_mutable_tables)
        if problems:
            raise VerificationError(
                f"A stock TF-Serving could not run this export: {'; '.join(problems)}."
            )
        self._ask("Loading", "load", folder)
        return ops

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        return self._ask(f"The signature {signature}", "call", signature, tensors)

    def _ask(self, what: str, method: str, *arguments: Any) -> Any:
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
