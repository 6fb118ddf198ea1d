"""keras-hub 0.17.0, Keras 3.7.0 and TensorFlow 2.18.0, where the export fails without us."""

import json
import subprocess

import pytest

import tfexport
from tests.support import commands, tiny

pytestmark = pytest.mark.old_keras


@pytest.fixture(scope="module")
def results(other_python, tmp_path_factory):
    home = tmp_path_factory.mktemp("old")
    (file := home / "vocabulary.json").write_text(json.dumps(tiny.trained()))
    script = commands.ROOT / "tests/support/archive_cases.py"
    output = subprocess.check_output([other_python("keras37"), script, file, home], text=True)
    found = json.loads(output.splitlines()[-1])
    assert found["versions"] == ["0.17.0", "3.7.0", "2.18.0"]
    return found


@pytest.mark.parametrize("case", ["with_archive", "with_model"])
def test_it_fails_bare_and_works_wrapped(results, case):
    assert "'untracked' resource" in results[f"{case} bare"]
    assert results[f"{case} strip"] == results[f"{case} track"] == results["python"]


@pytest.mark.rotating(2)
def test_tokenizer_only(other_python, tmp_path):
    command = ["-m", "tfexport", "gpt2_base_en", tmp_path, "--tokenizer-only", "--hub", "hf"]
    subprocess.run([other_python("keras37"), *command, "--max-text-bytes", "200"], check=True)
    # There, a direct call runs the graph's patterns. Today's KerasHub has drifted from that.
    assert tfexport.Client(tmp_path).tokenize(["('data", "६"]) == [[10786, 7890], [24231, 105]]
    assert "The export is intact" in tfexport.verify(tmp_path).drift
