import json
import subprocess
import sys

import pytest

import tfexport
from tests.support import commands
from tfexport.format import versions


def publish(base, number=None):
    with versions.staging(base) as folder:
        (folder / "saved_model.pb").write_text("model")
        assert not any(path.name.isdigit() for path in (folder, folder.parent))
        return versions.publish(folder, base, number)


def test_numbers_follow_the_highest_and_are_never_reused(tmp_path):
    (tmp_path / "007").mkdir()
    assert [publish(tmp_path).name, publish(tmp_path, 3).name] == ["8", "3"]
    with pytest.raises(tfexport.InputError, match="never overwritten"):
        publish(tmp_path, 7)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["007", "3", "8"]


def test_two_exports_at_once_both_land(tmp_path):
    with versions.staging(tmp_path) as first:
        (first / "saved_model.pb").write_text("first")
        publish(tmp_path)
        assert (versions.publish(first, tmp_path, None) / "saved_model.pb").read_text() == "first"
    assert sorted(versions.versions(tmp_path)) == [1, 2]


def test_the_next_export_clears_what_a_killed_one_left(tmp_path):
    script = (
        "import os, sys, pathlib; from tfexport.format.versions import staging\n"
        "with staging(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert list(tmp_path.iterdir()) and not versions.versions(tmp_path)
    publish(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_a_newer_format_is_refused(tiny_copy):
    file = tiny_copy / "1/assets.extra/tfexport.json"
    file.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(tfexport.InputError, match="Upgrade tfexport"):
        tfexport.verify(tiny_copy)


def test_retiring_can_be_undone_and_pruning_frees_no_number(tmp_path):
    for _ in range(4):
        publish(tmp_path)

    def states(*flags):
        rows = json.loads(commands.succeed("versions", tmp_path, "--json", *flags).stdout)
        return {row["version"]: row["state"] for row in rows}

    assert states("--retire", 4) == {1: "older", 2: "older", 3: "newest", 4: "retired"}
    assert versions.find_version(tmp_path).name == "3"
    assert states("--keep", 1) == {3: "newest", 4: "retired"}
    for number in (1, 4):
        with pytest.raises(tfexport.InputError, match="once published"):
            publish(tmp_path, number)
    for flags, message in [
        (["--retire", 3], "would be left with no model"),
        (["--retire", 9], "has no version 9"),
        (["--restore", 1], "has no retired version 1"),
    ]:
        result = commands.run("versions", tmp_path, *flags)
        assert result.returncode == 2 and message in result.stderr
    assert publish(tmp_path).name == "5"
    assert states("--restore", 4) == {3: "older", 4: "older", 5: "newest"}
    assert (tmp_path / "4/saved_model.pb").read_text() == "model"
