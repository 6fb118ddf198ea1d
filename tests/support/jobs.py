"""Runs `apply` and `distill` in this process, and reads what they wrote."""

import json
from pathlib import Path

from pyarrow import parquet
from typer.testing import CliRunner

from tfexport.cli.app import app, with_default_command


def write_rows(path, rows):
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in rows))
    return path


def invoke(*arguments):
    return CliRunner().invoke(
        app, with_default_command([*map(str, arguments)]), env={"COLUMNS": "300"}
    )


def run(*arguments):
    """The summary."""
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def records(out):
    if lines := sorted(Path(out).glob("*.jsonl")):
        return [json.loads(line) for file in lines for line in file.read_bytes().splitlines()]
    return parquet.read_table(out).to_pylist()
