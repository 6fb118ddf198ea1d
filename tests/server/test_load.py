import json
import subprocess
import sys

import pytest

from tests.support import commands

pytestmark = pytest.mark.slow


def test_the_short_form_of_the_load_test(tiny_out):
    file = commands.ROOT / "scripts/benchmarks/load_test.py"
    script = [sys.executable, file, tiny_out, "--seconds", "5"]
    result = subprocess.run(script, capture_output=True, text=True)
    assert not result.returncode, result.stdout + result.stderr
    found = json.loads(result.stdout)
    assert found["right"] > 100 and (found["wrong"], found["lost"]) == (0, 0)
    assert len(found["megabytes by version"]) == 2
