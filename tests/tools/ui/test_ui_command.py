"""`tfexport ui` as a process of its own, called with no browser."""

import json
import subprocess

import pytest
import urllib3

from tests.support import commands

pytestmark = pytest.mark.slow


def test_the_command_serves_visitors_no_file_and_stops_cleanly(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private words")
    (port,) = commands.free_ports(1)
    command = [*commands.PROGRAM, "ui", "--port", str(port), "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path)
    with commands.stopped_afterwards(process):
        url, _, token = json.loads(process.stdout.readline())["url"].partition("?token=")
        assert url == f"http://127.0.0.1:{port}/"
        config = urllib3.request("GET", url + "config").json()
        assert config["analytics_enabled"] is False
        assert urllib3.request("GET", f"{url}gradio_api/file={secret}").status == 403

        def load(cookie="", **given):
            """Presses Load dataset as the page does, and returns all that comes back."""
            fields = {c["id"]: c["props"] for c in config["components"]}
            event = next(d for d in config["dependencies"] if len(d["inputs"]) > 8)
            given |= {"Student": "./a", "Teacher": "./b"}
            data = [
                given.get(fields[i].get("label"), fields[i].get("value")) for i in event["inputs"]
            ]
            body = {"data": data, "fn_index": event["id"], "session_hash": "s"}
            headers, queue = {"Cookie": cookie}, url + "gradio_api/queue/"
            joined = urllib3.request("POST", queue + "join", json=body, headers=headers)
            if joined.status != 200:
                return joined.data.decode()
            return urllib3.request("GET", queue + "data?session_hash=s", timeout=60).data.decode()

        # This is what a reverse proxy on this machine sends by default.
        assert "reads no files of its own" in load(Dataset=str(secret))
        entry = urllib3.request("GET", f"{url}?token={token}", redirect=False)
        cookie, *attributes = entry.headers["Set-Cookie"].split("; ")
        assert entry.status == 303 and {"HttpOnly", "SameSite=strict"} < set(attributes)
        assert "There is no file or folder &#x27;./a" in load(cookie, Dataset=str(secret))
        forged = {"path": str(secret), "meta": {"_type": "gradio.FileData"}}
        reply = load(**{"Or a file": forged})
        assert '"success":false' in reply and "Starting" not in reply
    assert process.returncode == 0
