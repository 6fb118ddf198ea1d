import json
import os
import subprocess

import pytest

from tests.support import commands


@pytest.mark.parametrize("command", [[], ["export"], ["verify"], ["serve"], ["call"], ["show"]])
def test_help_imports_nothing_heavy(command):
    result = commands.succeed(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout and "typer" in imported
    assert not imported & {"tensorflow", "keras", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verfy", "out"], "Did you mean 'verify'"),
        (["gpt2_base_en"], "Missing argument"),
        (["gpt2_base_en", "out", "--match", "python"], "'preset', 'tf-data', 'original'"),
        (["gpt2_bse_en", "out"], "Did you mean gpt2_base_en"),
        (["verify", "out"], "out is not a folder"),
        (["verify", "out", "--server", "localhost:8500"], "is not an address"),
    ],
)
def test_bad_usage_exits_2_and_leaves_nothing(tmp_path, arguments, message):
    result = commands.run(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_show(tiny_out, embedded):
    local = commands.succeed("show", tiny_out).stdout
    assert local == commands.succeed("show", embedded.rest).stdout
    assert "GPT2Backbone" in local and "generate_ids" in local
    manifest = json.loads((tiny_out / "1/assets.extra/tfexport.json").read_text())
    assert json.loads(commands.succeed("show", embedded.rest, "--json").stdout) == manifest


def test_call(embedded, tiny_client):
    def call(*arguments, **kwargs):
        return commands.succeed("call", embedded.rest, *arguments, **kwargs).stdout

    rows = ["Hello", "[red]\t\x1b[2J"]
    ids = tiny_client.tokenize(rows)
    assert [json.loads(line) for line in call("tokenize", *rows).splitlines()] == ids
    assert json.loads(call("tokenize", "--json", input=rows[0])) == ids[:1]
    assert call("detokenize", " ".join(map(str, ids[0])), str(ids[1])) == "Hello\n[red]\t\x1b[2J\n"
    (wanted,) = tiny_client.generate(["Hi"], temperature=1, seed=3, max_new_tokens=4)
    flags = ["--temperature", 1, "--seed", 3, "--max-new-tokens", 4, "--json"]
    assert json.loads(call("generate", "Hi", *flags)) == [vars(wanted)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["close", "a"], "There is no signature close"),
        (["tokenize", "a", "--top-k", "3"], "tokenize takes no --top-k"),
        (["detokenize", "a b"], "not a list of ids"),
        (["generate", "a", "--top-p", "2"], "Row 0: invalid_option: top_p"),
    ],
)
def test_call_with_bad_input(embedded, arguments, message):
    result = commands.run("call", embedded.rest, *arguments)
    assert result.returncode == 2 and message in result.stderr


def test_a_terminal_gets_no_escapes_from_a_model(embedded, tiny_client):
    (ids,) = tiny_client.tokenize(["a\x1b[2J"])
    reader, terminal = os.openpty()
    subprocess.run(
        [*commands.PROGRAM, "call", embedded.rest, "detokenize", str(ids)], stdout=terminal
    )
    assert os.read(reader, 100).strip() == b"a\\x1b[2J"
    os.close(reader), os.close(terminal)
