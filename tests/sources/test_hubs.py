"""What a failed download blames. The hub is a server on loopback."""

import errno
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from tfexport.errors import InputError
from tfexport.sources import hubs


class Mirror(BaseHTTPRequestHandler):
    """Answers with the status in the model's name, and with none of Hugging Face's headers."""

    def do_GET(self):
        self.send_response(int(self.path.partition("org/model-")[2][:3]))
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_address[1]}"
        for name in ("hf_hub_download", "snapshot_download"):
            real = getattr(huggingface_hub, name)
            bound = partial(real, endpoint=endpoint, cache_dir=tmp_path, token=False)
            monkeypatch.setattr(huggingface_hub, name, bound)
        # The library waits between its attempts.
        monkeypatch.setattr("time.sleep", lambda _: None)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "fix"), [(403, "Check the name"), (404, "Check the name"), (503, "Try again later")]
)
def test_a_mirrors_refusal_blames_neither_the_disk_nor_the_network(mirror, status, fix):
    with pytest.raises(InputError, match=rf"org/model-{status} \(HTTP {status}\)\. {fix}") as found:
        hubs.hugging_face(f"org/model-{status}", with_weights=False)
    assert "disk" not in str(found.value) and "network" not in str(found.value)


def test_a_full_disk(monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InputError, match=r"No space left on device\. Check that its cache"):
        hubs.hugging_face("org/model", with_weights=False)


@pytest.mark.slow
def test_offline_a_cache_that_another_library_filled_is_refused(tmp_path):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(repo, name, cache_dir=tmp_path)

    def fetch(offline):
        script = f"from tfexport.sources import hubs; print(hubs.hugging_face({repo!r}, False))"
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": str(offline)}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert "may be incomplete" in fetch(offline=1).stderr
    assert (folder := fetch(offline=0).stdout) and fetch(offline=1).stdout == folder
    assert (Path(folder.strip()) / "1_Pooling/config.json").is_file()
