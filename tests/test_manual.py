"""Runs the `sh` and `python` blocks of the README and the docs, page by page and in order.

A Python line that ends in a comment with a value must give that value. An export that other tests
share is not made again, a large model of one task runs in this process, and ports are free ones.
"""

import ast
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import tfexport
from scripts import write_reference
from tests.support import checkpoints, commands, jobs, task_cases
from tests.support.commands import ROOT, SMOL
from tests.support.in_process import InProcess

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)

# The start of each line that is run elsewhere, and where.
ELSEWHERE = {
    "python3 -m venv": "scripts/check_installs.py, and its export in conftest.py",
    "python3 scripts/": "these start the tests, or are benchmarks",
    "tfexport serve out/": "the fixture `site`",
    "tfexport serve embedder": "the fixture `retrieval_server`",
    "tfexport gateway": "the fixture `gateway`",
    "tensorflow_model_server": "the serving tests, where it is on PATH",
    "pip install '.[ui]'": "tests/tools/ui",
    "tfexport ui": "tests/tools/ui",
    "npm install": "scripts/test.py",
    "node serving/": "tests/serve/deploy/test_examples.py",
}
SHARED = {
    f"tfexport distilbert/distilgpt2 trained --teacher {SMOL}": ("trained", "distilgpt2_out"),
    f"tfexport {SMOL} teacher": ("teacher", "smol_out"),
    f"tfexport {SMOL} smollm2": ("smollm2", "smol_out"),
    # DistilGPT-2 has GPT-2's tokenizer.
    f"tfexport openai-community/gpt2 out/ --tokenizer-only --teacher {SMOL}": (
        "out",
        "distilgpt2_out",
    ),
}
# These run in this process, with no export. The pages state answers that need their real weights.
IN_PROCESS = (task_cases.NER, task_cases.SQUAD, task_cases.MASKED_LM, "google-t5/t5-small")
IN_PROCESS += ("distilbert/distilbert-base-uncased-finetuned-sst-2-english",)
# The real weights of this one would prove nothing more than a tiny model of the same layout.
NLI = "facebook/bart-large-mnli"
NLI_LABELS = dict(enumerate(["contradiction", "neutral", "entailment"]))
# Each of these pages trains a model or starts a gateway, so they take turns.
COSTLY = ("python.md", "own-model.md", "chat.md", "distillation.md")
TASK_ROW = re.compile(r"\| `(tfexport [^`]*)` \| `(tfexport call [^`]*)` \|")


def blocks_to_run(page):
    """Each block of a page with its language, less the lines that are run elsewhere."""
    for language, block in BLOCK.findall(page.read_text()):
        if lines := [line for line in block.splitlines() if not line.startswith(tuple(ELSEWHERE))]:
            yield language, "\n".join(lines)


@pytest.fixture(scope="module")
def site(gpt2_export):
    with commands.serving(gpt2_export.out) as server:
        yield server


@pytest.fixture
def gateway(smol_out):
    with commands.gateway(smol_out, "--name", "smollm2") as started:
        yield started


class Reader:
    """Someone who has run the README's first line, and then follows a page."""

    def __init__(self, request, home, stack):
        self._fixture, self._home, self._stack = request.getfixturevalue, home, stack
        # Starting TensorFlow takes longer than most commands, so only the README's start programs.
        self._starts_programs = request.node.name == "test_the_examples_run[README.md]"
        self._names = {"tfexport": tfexport}
        self.ran = 0

    def _link(self, name, target):
        (self._home / name).unlink(missing_ok=True)
        (self._home / name).symlink_to(target)

    def _localized(self, code):
        if re.search(r":850[01]\b", code):
            site = self._fixture("retrieval_server" if "/embedder" in code else "site")
            code = code.replace(":8500", f":{site.port}").replace(":8501", f":{site.rest_port}")
        if (
            re.search(r"(call|verify|bundle|versions|apply) out", code)
            and not (self._home / "out").exists()
        ):
            self._link("out", self._fixture("gpt2_export").out)
        if ":8000" in code:
            code = code.replace("http://127.0.0.1:8000/v1", self._fixture("gateway").url)
        if "call smollm2" in code:
            self._link("smollm2", self._fixture("smol_out"))
        return code

    def sh(self, block):
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for line in block.splitlines():
            if line in SHARED:
                name, fixture = SHARED[line]
                self._link(name, self._fixture(fixture))
            elif (words := line.split())[1] in task_cases.SERVED and len(words) == 3:
                assert task_cases.SERVED[words[1]] == words[2]
                self._link(words[2], self._fixture("retrieval_outs")[words[2]])
            elif words[1] in IN_PROCESS and len(words) == 3:
                self._stack.enter_context(InProcess(words[1]).as_every_export())
            elif words[1] == NLI:
                folder = checkpoints.write_folder(
                    self._home / "tiny", "bart_classifier", id2label=NLI_LABELS
                )
                self._stack.enter_context(InProcess(folder).as_every_export())
            elif words[0] == "tfexport" and not self._starts_programs:
                self.ran += 1
                result = jobs.invoke(*shlex.split(self._localized(line), comments=True)[1:])
                assert not result.exit_code and result.stdout, f"{line}\n{result.output}"
            else:
                self.ran += 1
                words = shlex.split(self._localized(line), comments=True)
                result = subprocess.run(words, env=env, capture_output=True, text=True)
                assert not result.returncode and result.stdout, f"{line}\n{result.stderr}"
                assert words[0] != "curl" or '"completion"' in result.stdout

    def python(self, block):
        lines = (block := self._localized(block)).splitlines()
        for statement in ast.parse(block).body:
            self.ran += 1
            stated = re.search(r"  # ([\[{(\d].*)", lines[statement.end_lineno - 1])
            if stated:
                assert eval(ast.unparse(statement), self._names) == ast.literal_eval(stated[1])
            else:
                exec(ast.unparse(statement), self._names)


@pytest.fixture
def reader(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield Reader(request, tmp_path, stack)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.rotating(4)] * (page.name in COSTLY))
        for page in PAGES
        if any(blocks_to_run(page))
    ],
)
def test_the_examples_run(page, reader):
    for language, block in blocks_to_run(page):
        getattr(reader, language)(block)
    assert reader.ran


@pytest.mark.slow
@pytest.mark.parametrize(
    ("export", "call"), TASK_ROW.findall(PAGES[0].read_text()), ids=lambda line: line.split()[2]
)
def test_the_readmes_tasks_run(export, call, reader):
    reader.sh(f"{export}\n{call}")
    assert reader.ran == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    text = page.read_text()
    assert write_reference.renewed(text) == text, "run python -m scripts.write_reference"
    assert not re.search(r"^\| `\w+` \|  \|", text, re.MULTILINE), "describe each new row"


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_readme_starts_with_the_main_job():
    first = BLOCK.search(PAGES[0].read_text())[2]
    assert first.endswith("pip install . && python -m tfexport gpt2_base_en out/\n")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
