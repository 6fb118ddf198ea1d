"""`compare`. Two whole exports that differ are compared in tests/test_exporting.py."""

import json
import math
from types import SimpleNamespace

import pytest

from tests.support import commands
from tfexport.client.results import Classification, Embedding, Score
from tfexport.errors import RowError
from tfexport.tools.compare import ModelComparison, Thresholds


def model(**answers):
    """Each signature is a table from a text to its answer, or to the code of its error."""

    def method(table):
        def call(texts):
            found = enumerate(map(table.get, texts))
            return [RowError(i, f"{x}: why") if isinstance(x, str) else x for i, x in found]

        return call

    methods = {name: method(table) for name, table in answers.items()}
    info = {"predictor": {"inputs": ["text"]}}
    return SimpleNamespace(signatures=lambda: list(answers), info=lambda: info, **methods)


def compared(a, b, **thresholds):
    comparison = ModelComparison(a, b, Thresholds(**thresholds), 2)
    assert list(comparison.reading("xyz")) == [3]
    return json.loads(json.dumps(comparison.to_json(), allow_nan=False))


def test_ids_and_refusals():
    a = model(tokenize={"x": [1, 2, 3, 4], "y": "text_too_long", "z": [5]}, pieces={})
    b = model(tokenize={"x": [1, 2, 3, 9], "y": "text_too_long", "z": "invalid_utf8"})
    result = compared(a, b, ids=1)
    ids = result["measures"]["ids"]
    assert (ids["rows"], ids["differing"], ids["skipped"], ids["passed"]) == (2, 2, 1, True)
    assert [(row["row"], row["a"], row["b"]) for row in ids["worst"]] == [
        (2, "an answer", "invalid_utf8"),
        (0, [4], [9]),
    ]
    assert (result["only_a"], result["passed"]) == (["pieces"], False)
    assert compared(b, a, ids=1)["passed"] and not compared(b, a, ids=0.9)["passed"]


def test_labels_embeddings_and_log_probabilities():
    def side(chance, vector, logprob, ids):
        best = int(chance > 0.5)
        label = Classification("NP"[best], best, [1 - chance, chance], [], False)
        return model(
            classify=dict.fromkeys("xy", Classification("P", 1, [0, 1], [], False)) | {"z": label},
            embed={text: Embedding([1, 0], 0, False, vector) for text in "xyz"},
            score=dict.fromkeys("xy", Score([1, 2], [0, logprob], 1)) | {"z": Score(ids, [-1], 0)},
            predict={text: {"out": [0, chance], "name": "a"} for text in "xyz"},
        )

    found = compared(side(0.9, [1, 0], -1, [1]), side(0.2, [1, 1], -1.5, [2]))["measures"]
    assert [(row["a"], row["b"]) for row in found["labels"]["worst"]] == [
        ("P (0.900)", "N (0.800)")
    ]
    assert [found["probabilities"]["largest"], found["outputs"]["mean"]] == pytest.approx([0.7] * 2)
    assert found["embeddings"]["largest"] == pytest.approx(1 - math.sqrt(0.5))
    assert (found["logprobs"]["mean"], found["logprobs"]["skipped"]) == (0.5, 1)
    assert not any(measure["passed"] for measure in found.values())
    for vector in ([1, 0, 0], [math.nan, 0], None):
        other = side(0.9, vector, -1, [1])
        assert not compared(side(0.9, [1, 0], -1, [1]), other, embeddings=2)["passed"]


@pytest.mark.slow
def test_one_model_over_two_protocols(embedded, tmp_path):
    (file := tmp_path / "rows.csv").write_text(f"id,text\n1,Hello there\n2,{'a ' * 3000}\n")
    result = commands.succeed("compare", embedded.grpc, embedded.rest, "--dataset", file)
    assert "ids            0 of 2 rows differ" in result.stdout
    assert "0 of 1 row past 0.01; 1 could not be compared" in result.stdout
    assert result.stdout.endswith("B is within the thresholds of A.\n")
