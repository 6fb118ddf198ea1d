import json
import subprocess
import sys

import pytest

from tests.support import commands

SERVING = commands.ROOT / "serving"


@pytest.mark.slow
def test_the_grpc_example(server, tiny_client):
    script, rows = SERVING / "clients/grpc_client.py", ["Hello", "café 你好"]
    assert "tfexport" not in script.read_text()
    output = subprocess.check_output(
        [sys.executable, script, f"127.0.0.1:{server.port}", "tiny", *rows]
    )
    wanted = zip(tiny_client.tokenize(rows), tiny_client.serving_default(rows), strict=True)
    assert [json.loads(line) for line in output.splitlines()] == [
        {"token_ids": ids, "completion": made.completion} for ids, made in wanted
    ]


def test_the_curl_example(server, tiny_client):
    command = ["sh", SERVING / "clients/rest_client.sh", f"127.0.0.1:{server.rest_port}", "tiny"]
    output = subprocess.check_output(command, text=True)
    tokens, end = json.JSONDecoder().raw_decode(output)
    assert [tokens["predictions"][0]["token_ids"]] == tiny_client.tokenize(["Hello, world"])
    options = {"max_new_tokens": 8, "temperature": 0.8, "top_k": 40, "seed": 1}
    (wanted,) = tiny_client.generate(["Hello, my name is"], **options)
    assert json.loads(output[end:])["outputs"]["completion"] == [wanted.completion]
