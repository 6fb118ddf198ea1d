import io
import json
import re
import sys

import pytest

from tests.support import commands, pairs, texts
from tfexport import extras
from tfexport.cli.app import app
from tfexport.progress import log
from tfexport.tools import targets

TEXT = "The return value of a function, when 你好 café 🤦 is called"


@pytest.fixture
def program(capfd, monkeypatch, sides):
    """The command line in this process, which has TensorFlow and the pair loaded already."""
    loaded, load = {side.name: side for side in sides}, targets.open_side
    monkeypatch.setattr(targets, "open_side", lambda name, *a: loaded.get(name) or load(name, *a))
    # Left alone, `working` would silence this process's loggers for the tests that follow.
    monkeypatch.setattr("tfexport.cli.terminal._hushed", io.StringIO)
    monkeypatch.setattr(log, "propagate", log.propagate)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            app([str(argument) for argument in arguments])
        return stopped.value.code, *capfd.readouterr()

    level = log.level
    yield run
    log.setLevel(level)


def test_the_terminal_names_each_split_span_with_both_sides_pieces(program, pair_files):
    text = TEXT.replace("你好 café 🤦", "it")
    code, out, _ = program("diff", *pair_files, "--text", text)
    references = pairs.byte_level(**pairs.STUDENT), pairs.byte_level(**pairs.TEACHER)
    pieces = [reference.encode(text).tokens for reference in references]
    assert code == 0 and f"│ {text}\n" in out and "\x1b" not in out
    assert f"Student {len(pieces[0])} tokens · teacher {len(pieces[1])} tokens" in out
    listed = [re.split(" {2,}", line.strip()) for line in out.partition("Summary")[0].splitlines()]
    labels = {"student": "Student splits", "teacher": "Teacher splits", "both": "Both split"}
    wanted = [
        [
            labels[pairs.naive_kind(*members).partition("_")[0]],
            data.decode().replace(" ", "·"),
            *(" ".join(side[i] for i in at) for side, at in zip(pieces, members, strict=True)),
        ]
        for data, *members in pairs.naive_groups(*references, text)
        if max(map(len, members)) > 1
    ]
    wanted = list({row[1]: row for row in wanted}.values())[:12]
    assert len(wanted) > 3 and listed[3 : 3 + len(wanted)] == wanted


def test_text_from_options_standard_input_and_a_file(program, pair_files, tmp_path):
    def read(*arguments, **stdin):
        code, out, err = program("diff", *pair_files, "--json", *arguments, **stdin)
        assert code == 0, err
        result = json.loads(out)
        return result["summary"]["texts"], [row["text"] for row in result["texts"]]

    assert read("--text", TEXT, "--text", "") == (2, [TEXT, ""])
    assert read(stdin=f"{TEXT}\r\nmore".encode("utf-16")) == (1, [f"{TEXT}\r\nmore"])
    rows = [f"Row {number}" for number in range(25)]
    (file := tmp_path / "rows.csv").write_text("id;Body\n" + "".join(f"1;{r}\n" for r in rows))
    assert read("--dataset", file, "--column", "body") == (25, rows[:10])
    assert read("--dataset", file, "--column", "body", "--limit", 20, "--show", 2) == (20, rows[:2])


def test_white_space_can_be_made_visible(program, pair_files):
    out = program("diff", *pair_files, "--whitespace", "--text", "a b\tc\n\nd")[1]
    assert "  │ a·b→c↵\n  │ ↵\n  │ d\n" in out


def test_html_writes_the_page_and_prints_the_summary(program, pair_files, tmp_path):
    code, out, _ = program("diff", *pair_files, "--text", TEXT, "--html", tmp_path / "a.html")
    assert code == 0 and out.startswith("Summary")
    assert "Text 1 of 1" in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --text or --dataset, or pipe a text in"),
        (["--text", "a", "--dataset", "a.txt"], "not both"),
        (["--text", "a", "--column", "b"], "--column needs --dataset"),
        (["--text", "\udcff"], "Text 1 is not valid UTF-8"),
        (["--dataset", "b.txt"], "There is no file or folder 'b.txt'"),
        (["--dataset", "a.txt", "--limit", "0"], "--limit"),
        (["--dataset", "a.txt", "--html", "a.txt"], "a.txt is the dataset"),
        (["--text", "a", "--html", "no/a.html"], "a folder that exists"),
        (["--text", "a"], "There is no file or folder './student'"),
    ],
)
def test_bad_input_exits_2(program, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("a")
    code, out, err = program("diff", "./student", "./teacher", *arguments)
    assert (code, out) == (2, "") and message in err


def test_ui_without_its_extra_gives_the_fix_in_one_line(program, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    code, _, err = program("ui")
    assert code == 2 and err.count("\n") == 1 and "pip install '.[ui]'" in err


def test_a_terminal_gets_colours_and_a_bar_but_no_escapes_from_a_text(
    program, pair_files, monkeypatch
):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    rows = ["--text", pairs.HOSTILE + "\x9b\x07", "--text", texts.prose()[:400]]
    _, out, err = program("diff", *pair_files, *rows)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", out)
    assert not set("\x1b\x9b\x07") & set(plain)
    assert pairs.HOSTILE.replace("\x1b", "\\x1b") + "\\x9b\\x07" in plain
    assert all(f"48;5;{colour}m" in out for colour in (214, 75, 177))
    assert "100%" in err and "2 texts" in err


def test_two_rest_addresses_need_no_tensorflow(embedded, tiny_client):
    # Without --verbose, the list of imports would be hushed with the libraries' noise.
    arguments = ["diff", embedded.rest, embedded.rest, "--json", "--verbose"]
    result = commands.succeed(*arguments, input=TEXT, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "urllib3" in imported and not imported & {"tensorflow", "keras", "pyarrow"}
    assert [json.loads(result.stdout)["texts"][0]["teacher_ids"]] == tiny_client.tokenize([TEXT])


@pytest.mark.parametrize("command", ["diff", "ui"])
def test_help_imports_nothing_heavy(command):
    result = commands.succeed(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout and "typer" in imported
    assert not imported & {"tensorflow", "numpy", "gradio"}
