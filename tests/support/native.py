"""A real `tensorflow_model_server`, where one is on PATH."""

import shutil

import pytest

from tests.support import commands


def require():
    if not shutil.which("tensorflow_model_server"):
        pytest.skip("tensorflow_model_server is not on PATH")


def serving(engine, out, name):
    if engine != "embedded":
        require()
    return commands.serving(out, "--engine", engine, "--name", name)
