import json
import re
import subprocess
import sys

import pytest

from tests.support import commands

SERVING = commands.ROOT / "serving"


NODE = ["node", SERVING / "clients/node/client.mjs"]


@pytest.mark.parametrize(
    "program",
    [
        pytest.param([sys.executable, SERVING / "clients/grpc_client.py"], id="python"),
        pytest.param(NODE, id="node", marks=pytest.mark.node),
    ],
)
def test_the_grpc_examples(program, server, tiny_client):
    rows = ["Hello", "café 你好", ""]
    assert not re.search("(import|from) .?tfexport", program[1].read_text())
    output = subprocess.check_output([*program, f"127.0.0.1:{server.port}", "tiny", *rows])
    wanted = zip(tiny_client.tokenize(rows), tiny_client.serving_default(rows), strict=True)
    assert [json.loads(line) for line in output.splitlines()] == [
        {"token_ids": ids, "completion": made.completion} for ids, made in wanted
    ]


@pytest.mark.node
@pytest.mark.parametrize(
    ("model", "text", "message"),
    [("tiny", "\x01 " * 700, "Row 1: prompt_too_long"), ("other", "Hello", "NOT_FOUND")],
    ids=["a bad row", "a wrong name"],
)
def test_the_node_example_reports_errors(server, model, text, message):
    command = [*NODE, f"127.0.0.1:{server.port}", model, "Hello", text]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr


def test_the_curl_example(server, tiny_client):
    command = ["sh", SERVING / "clients/rest_client.sh", f"127.0.0.1:{server.rest_port}", "tiny"]
    output = subprocess.check_output(command, text=True)
    tokens, end = json.JSONDecoder().raw_decode(output)
    assert [tokens["predictions"][0]["token_ids"]] == tiny_client.tokenize(["Hello, world"])
    options = {"max_new_tokens": 8, "temperature": 0.8, "top_k": 40, "seed": 1}
    (wanted,) = tiny_client.generate(["Hello, my name is"], **options)
    assert json.loads(output[end:])["outputs"]["completion"] == [wanted.completion]
