"""Runs an export as TF-Serving does: a fresh process, a Session, XLA off, no KerasHub."""

import sys
from pathlib import Path

from tfexport.errors import VerificationError
from tfexport.format.payloads import Tensors
from tfexport.subprocesses import Subprocess


class ServingSubprocess(Subprocess):
    """This is the checking process, which loads one version and calls its signatures."""

    def __init__(self, python: str = sys.executable) -> None:
        super().__init__("tfexport.exporting.verification.worker", python)

    def open(self, folder: Path, allow_mutable_tables: bool = False) -> list[str]:
        """Audits, loads and warms up a version. Returns the names of its ops."""
        ops, problems = self.ask("The op audit", "audit", folder, allow_mutable_tables)
        if problems:
            raise VerificationError(
                f"A stock TF-Serving could not run this export: {'; '.join(problems)}."
            )
        self.ask("Loading", "load", folder)
        return ops

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        """Returns a signature's outputs for `tensors`. All have the shape `[rows, ...]`."""
        return self.ask(f"The signature {signature}", "call", signature, tensors)
