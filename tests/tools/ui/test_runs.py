import threading

import pytest

from tests.support.commands import until
from tfexport.tools.ui import runs
from tfexport.tools.ui.runs import Result, Run


def computing(model, began):
    def work(run):
        with run.computing("local", model):
            began.append(model)
            return Result(model, {})

    return Run(work)


def test_with_no_place_free_an_address_goes_on_and_a_stopped_run_never_begins(monkeypatch):
    monkeypatch.setattr(runs, "_COMPUTING", places := threading.Semaphore(0))
    began, address = [], "grpc://127.0.0.1/m"
    stopped, waiting, served = (computing(name, began) for name in ("stopped", "waiting", address))
    until(lambda: served.outcome and "Waiting" in stopped.progress.message)
    stopped.stop()
    places.release()
    until(lambda: waiting.outcome)
    assert began == [address, "waiting"] and stopped.outcome is None


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_a_fault_ends_the_run_and_is_told_only_to_the_terminal(kind, caplog):
    def work(_):
        raise kind("a private path")

    run = Run(work)
    until(lambda: run.outcome)
    assert run.outcome == "The run failed. The server's terminal gives the cause."
    assert "a private path" in caplog.text
