"""A few texts are compared without TensorFlow, and get what the graph would give them."""

import json
import string

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tests.sources.test_hf_tokenizers import write
from tests.support import commands, pairs, texts, tiny
from tfexport.sources.references.hard_texts import hard_texts
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tools.diff import without_tensorflow
from tfexport.tools.diff.hf_tokenizers import library_side
from tfexport.tools.targets import open_side

# Both tokenizers can spell these, and the WordPiece one cannot spell the others.
SPELLED = ["Hello, World!\n 12345", " a[MASK] B ", ""]
NOT_SPELLED = ["Hello, Wörld!\n 12345 你好 🤦", f" a{tiny.END}[MASK] B "]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "teacher_engine"), [(SPELLED, "tokenizers"), (NOT_SPELLED, "graph")]
)
def test_the_command_gives_the_graphs_groups_without_tensorflow_if_it_can(
    tmp_path, rows, teacher_engine
):
    kinds = "special tokens as text", "a class that lower-cases by default"
    folders = [str(write(tmp_path / str(i), kind)) for i, kind in enumerate(kinds)]
    arguments = [part for row in rows for part in ("--text", row)]
    # Without --verbose, the list of imports would be hushed with the libraries' noise.
    result = commands.succeed(
        "diff", *folders, *arguments, "--json", "--verbose", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tokenizers" in imported
    assert bool(imported & {"tensorflow", "keras"}) == (teacher_engine == "graph")

    found = json.loads(result.stdout)
    wanted = pairs.as_json(pairs.report(*map(open_side, folders), rows))
    for role, folder in zip(("student", "teacher"), folders, strict=True):
        engines = [report["summary"][role].pop("engine") for report in (found, wanted)]
        assert engines == [teacher_engine if role == "teacher" else "tokenizers", "graph"]
        ids = AutoTokenizer.from_pretrained(folder)(rows, add_special_tokens=False)["input_ids"]
        assert [row[f"{role}_ids"] for row in found["texts"]] == ids
    assert found == wanted


def test_the_other_matches_are_left_to_keras_hub(tmp_path):
    folder = str(write(tmp_path / "gpt2", "a start token that only the config asks for"))
    side = open_side(folder, "preset", texts=["a"])
    assert (side.engine, side.match) == ("graph", "preset")


def byte_level(normalizer=None):
    # Like SmolLM2's, this vocabulary lacks a byte: 0x04.
    symbols = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {"Ą"})
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.ByteLevel()
    return tokenizer


def like_bert():
    characters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = ["[UNK]", "你", *characters, *(f"##{character}" for character in characters)]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def quick_side(tokenizer, text):
    return without_tensorflow.checked_side(
        "it", Pipeline.from_tokenizer(tokenizer), tokenizer, [text]
    )


@pytest.mark.parametrize(
    ("tokenizer", "spelled", "not_spelled"),
    [
        (byte_level(), "Hello  你好\n", "\x04."),
        (byte_level(normalizers.NFKC()), "fi", "ﬁ"),
        (like_bert(), " Hello,\n你 123 ", "café"),
    ],
    ids=["a missing byte", "an expanded character", "a stripped accent"],
)
def test_tokenizers_answers_only_if_its_tokens_spell_the_text(tokenizer, spelled, not_spelled):
    assert quick_side(tokenizer, spelled).engine == "tokenizers"
    assert quick_side(tokenizer, not_spelled) is None


@pytest.mark.parametrize(
    "tokenizer",
    [byte_level(), byte_level(normalizers.NFKC()), like_bert()],
    ids=["bytes", "NFKC", "BERT"],
)
def test_a_text_gets_the_graphs_ids_and_offsets_or_is_left_to_the_graph(tmp_path, tokenizer):
    graph = open_side(pairs.saved(tokenizer, tmp_path / "tokenizer.json"))
    library = library_side("it", "original", tokenizer, graph.entries)
    rows = ["\x04.", "\u2003\u3099", "ﬁ", *hard_texts([])]
    rows += [*texts.tricky(200), *texts.unicode_soup(200)]
    answered = 0
    for row, wanted, got in zip(rows, graph.encode(rows), library.encode(rows), strict=True):
        assert got.ids.tolist() == wanted.ids.tolist(), repr(row)
        if side := quick_side(tokenizer, row):
            (got,) = side.encode([row])
            assert [x.tolist() for x in got] == [x.tolist() for x in wanted], repr(row)
            answered += 1
    assert graph.engine == "graph" and len(rows) / 5 < answered < len(rows)
