"""The child process of `StockProcess`. It answers pickled requests from its parent on stdin."""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfexport.checks.audit import audit
from tfexport.errors import TfexportError, brief
from tfexport.runtime.session import Model, disable_xla


class _Worker:
    audit = staticmethod(audit)

    def load(self, folder: Path) -> None:
        disable_xla()
        model = Model(folder)
        model.warm_up()
        if "keras_hub" in sys.modules:
            raise TfexportError("KerasHub was imported, so this is no test of a stock server")
        self.call: Callable[..., Any] = model.call


def main() -> None:
    # Keep the pipe to ourselves: a stray print must not land in it.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    worker = _Worker()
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


if __name__ == "__main__":
    main()
