"""Runs an export as TF-Serving does: a fresh process, a Session, XLA off, no KerasHub."""

import sys
from pathlib import Path

from tfexport.errors import VerificationError
from tfexport.format.signatures import Tensors
from tfexport.subprocesses import Subprocess


class ServingSubprocess(Subprocess):
    def __init__(self, python: str = sys.executable) -> None:
        super().__init__("tfexport.exporting.verification.worker", python)

    def open(self, folder: Path, allow_mutable_tables: bool = False) -> list[str]:
        """Audit, load and warm up a version. Returns its ops."""
        ops, problems = self.ask("The op audit", "audit", folder, allow_mutable_tables)
        if problems:
            raise VerificationError(
                f"A stock TF-Serving could not run this export: {'; '.join(problems)}."
            )
        self.ask("Loading", "load", folder)
        return ops

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        return self.ask(f"The signature {signature}", "call", signature, tensors)
