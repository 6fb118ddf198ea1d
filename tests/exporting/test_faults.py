"""Whatever befalls an export, the versions stay whole, and the user learns what to do."""

import errno
import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

import tfexport
from tests.support import checkpoints, commands
from tfexport.format import versions
from tfexport.format.manifest import checksums

WRITER = """
import itertools, os, signal, sys
from pathlib import Path
from tfexport.format import versions

def export(base):
    with versions.staging(base) as folder:
        for name in ("saved_model.pb", "variables"):
            (folder / name).write_text("whole")
        versions.publish(folder, base, None)

def in_child(work):
    if not (child := os.fork()):
        work()
        os._exit(0)
    return child

base = Path(sys.argv[1])
"""
KILLED_AT_EACH_LINE = """
def killed_at(last):
    lines = itertools.count()
    def trace(frame, *_):
        is_ours = frame.f_code.co_filename in (versions.__file__, "<string>")
        if is_ours and next(lines) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if is_ours else None
    sys.settrace(trace)
    export(base / str(last))

for last in itertools.count():
    export(base / str(last))
    if not os.waitpid(in_child(lambda: killed_at(last)), 0)[1]:
        break
    export(base / str(last))
"""
AT_ONCE = """
children = [in_child(lambda: [export(base) for _ in range(15)]) for _ in range(6)]
sys.exit(any(os.waitpid(child, 0)[1] for child in children))
"""


def run_python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def whole_versions(base):
    for folder in base.iterdir():
        assert {path.name: path.read_text() for path in folder.iterdir()} == dict.fromkeys(
            ["saved_model.pb", "variables"], "whole"
        )
    return sorted(int(folder.name) for folder in base.iterdir())


@pytest.mark.slow
def test_killed_at_each_line_of_publishing(tmp_path):
    assert not run_python(WRITER + KILLED_AT_EACH_LINE, tmp_path).stderr
    found = [whole_versions(base) for base in tmp_path.iterdir()]
    assert len(found) > 50 and {tuple(numbers) for numbers in found} == {(1, 2), (1, 2, 3)}


def test_many_exports_at_once_all_land(tmp_path):
    result = run_python(WRITER + AT_ONCE, tmp_path)
    assert not result.returncode, result.stderr
    assert whole_versions(tmp_path) == list(range(1, 91))


def test_a_folder_that_another_export_clears_as_it_is_made(tmp_path, monkeypatch):
    mkdir, cleared = os.mkdir, []

    def racing(path, *mode):
        if path != tmp_path and not cleared:
            cleared.append(path)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        mkdir(path, *mode)

    monkeypatch.setattr(os, "mkdir", racing)
    with versions.staging(tmp_path) as folder:
        assert versions.publish(folder, tmp_path, None) == tmp_path / "1" and cleared


@pytest.mark.slow
def test_a_killed_export_and_then_a_full_disk(tiny_copy, pair_files):
    before, arguments = checksums(tiny_copy), [pair_files[0], str(tiny_copy)]
    with subprocess.Popen([*commands.PROGRAM, *arguments], stderr=subprocess.PIPE) as process:
        assert any(b"Starting TensorFlow" in line for line in process.stderr)
        process.send_signal(signal.SIGKILL)
    assert len(list(tiny_copy.iterdir())) == 2 and list(versions.versions(tiny_copy)) == [1]

    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    result = commands.run(*arguments, "--teacher-match", "original", preexec_fn=with_little_room)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.endswith("Nothing was published. Check the free disk space.\n")
    assert [path.name for path in tiny_copy.iterdir()] == ["1"] and checksums(tiny_copy) == before


def test_a_disk_with_no_room_is_refused_before_the_weights_are_read(tmp_path, monkeypatch):
    folder = checkpoints.write_folder(tmp_path / "source", "gpt2")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr("tfexport.models.checkpoints.safetensors._read", pytest.fail)
    with pytest.raises(tfexport.InputError, match=r"has 0 MB free\. Make room"):
        tfexport.export(folder, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_a_disk_that_fills_as_the_files_are_flushed(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"), versions.staging(tmp_path) as folder:
        versions.publish(folder, tmp_path, None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o555, 0o000])
def test_a_folder_that_cannot_be_written(mode):
    script = (
        "import os, sys, tfexport; export = tfexport.export\n"
        "if not os.getuid(): os.setuid(65534)\n"
        "try: export('gpt2_base_en', sys.argv[1])\n"
        "except tfexport.InputError as error: print(error)"
    )
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(mode)
        result = run_python(script, home)
    assert result.stdout == f"Cannot write in {home}: Permission denied. Choose another folder.\n"


@pytest.mark.parametrize("damage", ["truncated", "changed", "missing"])
def test_verify_names_a_damaged_file(tiny_copy, damage, monkeypatch):
    monkeypatch.setattr("tfexport.exporting.verification.verify._symptom", lambda *_: "")
    for name in checksums(folder := tiny_copy / "1"):
        data = (file := folder / name).read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) * (damage == "changed"))
        if damage == "missing":
            file.unlink()
        with pytest.raises(tfexport.VerificationError, match=f"is damaged: {name} changed"):
            tfexport.verify(tiny_copy)
        file.write_bytes(data)


FILES = {"config.json": b"{}", "tokenizer.json": b"{}", "tokenizer_config.json": b" " * 5000}


class Hub(BaseHTTPRequestHandler):
    """Hugging Face, where the last file breaks off and `gated` models are refused."""

    def do_HEAD(self):
        self.reply()

    def do_GET(self):
        self.wfile.write(self.reply()[:2000])

    def reply(self):
        path, name = self.path.partition("?")[0], self.path.rpartition("/")[2]
        body = json.dumps(
            [{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in FILES.items()]
            if "/tree/" in path
            else {"id": "a/b", "sha": "1" * 40, "siblings": [{"rfilename": n} for n in FILES]}
        ).encode()
        is_file = "/resolve/" in path
        body, is_gated = FILES[name] if is_file else body, is_file and "gated" in path
        self.send_response(401 if is_gated else 200)
        headers = {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body + name.encode()).hexdigest(),
        }
        headers |= {"X-Repo-Commit": "1" * 40} | ({"X-Error-Code": "GatedRepo"} if is_gated else {})
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        return b"" if self.headers["Range"] else body

    def log_message(self, *_):
        pass


def fetch(name, port, home):
    script = (
        "import sys, time, tfexport; from tfexport.sources.locate import locate\n"
        "time.sleep = lambda _: None\n"
        "try: print(locate(sys.argv[1], 'auto', False))\n"
        "except tfexport.InputError as error: print(error)"
    )
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home)}
    (line,) = run_python(script, name, env=env).stdout.splitlines()
    return line


def test_a_gated_model_a_cut_off_download_and_no_network(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        port = hub.server_address[1]
        assert "Accept its terms" in fetch("org/gated", port, tmp_path)
        assert "Check the network" in fetch("org/model", port, tmp_path)
        hub.shutdown()
    # What did arrive is not taken for the whole model.
    assert list(tmp_path.glob("hub/models--org--model/snapshots/*/config.json"))
    for name in ("org/model", "org/other"):
        assert "Check the network" in fetch(name, port, tmp_path)


def test_a_missing_extra():
    script = "import sys; sys.modules['gradio'] = None; from tfexport.cli.app import main; main()"
    result = run_python(script, "ui")
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert line.endswith("pip install '.[ui]'")
