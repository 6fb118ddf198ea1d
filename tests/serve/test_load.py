import json
import runpy
import subprocess
import sys

import pytest

from tests.support import commands

pytestmark = pytest.mark.slow
SCRIPT = commands.ROOT / "scripts/benchmarks/load_test.py"


def test_the_short_form_of_the_load_test(tiny_out):
    script = [sys.executable, SCRIPT, tiny_out, "--seconds", "5"]
    result = subprocess.run(script, capture_output=True, text=True)
    assert not result.returncode, result.stdout + result.stderr
    found = json.loads(result.stdout)
    assert found["right"] > 100 and (found["wrong"], found["lost"]) == (0, 0)
    assert len(found["megabytes by version"]) == 3


def test_its_gate_can_fail():
    fault_in = runpy.run_path(str(SCRIPT))["fault_in"]
    counts = {"right": 9, "wrong": 0, "lost": 0}
    assert fault_in(counts | {"megabytes by version": [800, 850, 840]}) is None
    assert "grew" in fault_in(counts | {"megabytes by version": [800, 1090, 1100]})
    assert "lost" in fault_in(counts | {"lost": 1, "megabytes by version": [800, 800, 800]})
