import ast
import re

import pytest

from tests.support.commands import ROOT
from tfexport.tools.ui.messages import for_page

# What the page can reach, less the checks of options that it never sets.
MODULES = (
    "data/readers/*",
    "client/transport",
    "tokenizer/reading/refusal",
    "models/kerashub/tokenizer_kinds",
)


def test_no_message_of_the_readers_keeps_a_flag_or_a_timeout():
    files = [file for name in MODULES for file in (ROOT / "tfexport").glob(f"{name}.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    foreign = re.compile(r" --[a-z]|the timeout").search
    messages = list(filter(foreign, strings))
    assert len(messages) > 10
    assert list(filter(foreign, map(for_page, messages))) == []


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("It is cut. Use --match original.", "It is cut. Choose the match original."),
        (
            "It has no inspect. Give its source, or an export made without --tokenizer-only or "
            "--cache track.",
            "It has no inspect. Give its source.",
        ),
        (
            "a or b refused it: it is long; split it, or export with a higher --max-text-bytes.",
            "a or b refused it: it is long; split it.",
        ),
        (
            "a.json is odd. Use --tokenizer-only to export the tokenizer alone. Upgrade Keras.",
            "a.json is odd. Choose another model. Upgrade Keras.",
        ),
    ],
)
def test_a_flag_becomes_a_field_or_its_advice_goes(message, wanted):
    assert for_page(message) == wanted


def test_names_and_cells_that_look_like_flags_stay():
    message = (
        "Line 1 of models--a--split/--column, 'tea, or use --match --now', is the header. "
        "Its columns are '--config', \"it's with --split\"."
    )
    assert for_page(message) == message
