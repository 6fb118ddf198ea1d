"""This module runs in the child process of `ServingSubprocess`."""

import sys
from collections.abc import Callable
from pathlib import Path

from tfexport.client.runtime.session import ModelSession, disable_xla
from tfexport.errors import TfexportError
from tfexport.exporting.verification.op_audit import audit
from tfexport.format.payloads import Tensors
from tfexport.ops.buffers import return_freed_memory


class Worker:
    """Answers the parent's requests: `audit`, then `load`, and then any number of `call`s."""

    audit = staticmethod(audit)

    def load(self, folder: Path) -> None:
        """Loads and warms up the version in `folder`, after which `call` exists."""
        disable_xla()
        model = ModelSession(folder)
        return_freed_memory()
        model.warm_up()
        return_freed_memory()
        if "keras_hub" in sys.modules:
            raise TfexportError("KerasHub was imported, so this is no test of a stock server")
        self.call: Callable[[str, Tensors], Tensors] = model.call
