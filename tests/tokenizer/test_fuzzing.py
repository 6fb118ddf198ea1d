"""A short, seeded run of scripts/fuzz.py, and inputs that once got through."""

import json
import random

import pytest

from tests.support import fuzzing
from tfexport.errors import ServerError
from tfexport.serve.frontend.json_tensors import parse_body


def test_damaged_bodies():
    generator = random.Random(0)
    read = [fuzzing.check_body(fuzzing.mutated(fuzzing.BODIES, generator)) for _ in range(3000)]
    assert 100 < sum(read) < 2900


def test_damaged_tokenizer_files():
    generator, seeds = random.Random(0), fuzzing.tokenizer_files()
    read = [fuzzing.check_tokenizer(fuzzing.mutated(seeds, generator), False) for _ in range(300)]
    assert 5 < sum(read) < 295


@pytest.mark.parametrize("escape", ["\\udcc3\\udca9", "\\uDC80", "\\\\\\ud800", "\\ud800\\ud800"])
def test_escaped_surrogates_do_not_become_bytes(escape):
    with pytest.raises(ServerError, match="surrogate"):
        parse_body(f'{{"inputs": ["{escape}"]}}'.encode())


def test_what_only_looks_like_a_lone_surrogate():
    body = b'{"inputs": ["\\ud83d\\ude00", "\\\\ud800", "\\ud7ff"]}'
    assert parse_body(body) == {"inputs": ["😀", "\\ud800", "\ud7ff"]}


def test_a_file_on_which_tokenizers_panics():
    file = json.loads(json.dumps(fuzzing.tokenizer_files()[0]))
    file["model"]["continuing_subword_prefix"] = "Sequence"
    assert not fuzzing.check_tokenizer(json.dumps(file).encode(), False)
