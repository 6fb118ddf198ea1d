"""A few texts are compared without TensorFlow, and get what the graph would give them."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tests.sources.test_hf_tokenizers import write
from tests.support import commands, pairs, texts, tiny
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tools.diff import quick
from tfexport.tools.targets import open_side

ROWS = ["Hello, Wörld!\n 12345 你好 🤦", f" a{tiny.END}[MASK] B ", ""]


@pytest.mark.slow
def test_the_command_needs_no_tensorflow_and_gives_the_graphs_groups(tmp_path):
    kinds = "special tokens as text", "a class that lower-cases by default"
    folders = [str(write(tmp_path / str(i), kind)) for i, kind in enumerate(kinds)]
    arguments = [part for row in ROWS for part in ("--text", row)]
    # Without --verbose, the list of imports would be hushed with the libraries' noise.
    result = commands.succeed(
        "diff", *folders, *arguments, "--json", "--verbose", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tokenizers" in imported and not imported & {"tensorflow", "keras"}

    found = json.loads(result.stdout)
    wanted = pairs.as_json(pairs.report(*map(open_side, folders), ROWS))
    for role, folder in zip(("student", "teacher"), folders, strict=True):
        engines = [report["summary"][role].pop("engine") for report in (found, wanted)]
        assert engines == ["tokenizers", "graph"]
        ids = AutoTokenizer.from_pretrained(folder)(ROWS, add_special_tokens=False)["input_ids"]
        assert [row[f"{role}_ids"] for row in found["texts"]] == ids
    assert found == wanted


def test_the_other_matches_are_left_to_keras_hub(tmp_path):
    folder = str(write(tmp_path / "gpt2", "a start token that only the config asks for"))
    side = open_side(folder, "preset", texts=["a"])
    assert (side.engine, side.match) == ("graph", "preset")


@pytest.mark.parametrize("normalizer", [None, normalizers.NFKC()], ids=["bytes", "NFKC"])
def test_a_text_gets_the_graphs_offsets_or_is_left_to_the_graph(tmp_path, normalizer):
    # Like SmolLM2's, this vocabulary lacks a byte: 0x04.
    symbols = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {"Ą"})
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.ByteLevel()
    graph = open_side(pairs.saved(tokenizer, tmp_path / "tokenizer.json"))
    pipeline = Pipeline.from_tokenizer(tokenizer)
    rows = ["\x04.", "\u2003\u3099", "ﬁ", *texts.tricky(200), *texts.unicode_soup(200)]
    answered = 0
    for row, wanted in zip(rows, graph.encode(rows), strict=True):
        if side := quick.side_for("it", pipeline, tokenizer, [row]):
            (found,) = side.encode([row])
            assert [x.tolist() for x in found] == [x.tolist() for x in wanted], repr(row)
            answered += 1
    assert graph.engine == "graph" and len(rows) / 3 < answered < len(rows)
