"""`compare`. Two whole exports that differ are compared in tests/exporting/test_exporting.py."""

import json
import math
from dataclasses import asdict, is_dataclass, replace
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

from tests.support import checkpoints, commands, seeded
from tests.support import task_cases as cases
from tests.support.in_process import InProcess
from tfexport.client.results import Classification, Embedding, Score
from tfexport.errors import RowError
from tfexport.format.manifest import Manifest
from tfexport.format.signatures import SIGNATURES
from tfexport.tools.compare import ModelComparison, Thresholds


def outputs(result):
    """Returns a row as `Client.call` gives it."""
    if is_dataclass(result):
        return {name: value for name, value in asdict(result).items() if value is not None}
    return result if isinstance(result, dict) else {"token_ids": result}


@pytest.fixture
def model(stored):
    """Each signature is a table from a text to its answer, or to the code of its error."""
    manifest = Manifest.read(stored / "predictor/1")
    manifest = replace(manifest, predictor=replace(manifest.predictor, examples={}))

    def make(**answers):
        def call(signature, texts, **_):
            rows = enumerate(map(answers[signature].get, texts))
            return [RowError(i, f"{x}: why") if isinstance(x, str) else outputs(x) for i, x in rows]

        own = replace(manifest, signatures=list(answers), default_signature=next(iter(answers)))
        served = SimpleNamespace(find_manifest=lambda: own, manifest_with=lambda _: own)
        return SimpleNamespace(signatures=lambda: ["info", *answers], model=served, call=call)

    return make


def compared(a, b, texts="xyz", **thresholds):
    comparison = ModelComparison(a, b, Thresholds(**thresholds), 2)
    assert list(comparison.add_texts(texts)) == [len(texts)]
    return json.loads(json.dumps(comparison.to_json(), allow_nan=False))


def test_ids_and_refusals(model):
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


def test_labels_embeddings_and_log_probabilities(model):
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


def test_it_fails_if_no_row_of_the_task_was_compared(model):
    side = model(classify=dict.fromkeys("xyz", "text_too_long"), tokenize=dict.fromkeys("xyz", ()))
    result = compared(side, side)
    assert all(measure["passed"] for measure in result["measures"].values())
    assert (result["task"], result["compared_task"], result["passed"]) == ("classify", False, False)


def test_every_signature_is_measured():
    unmeasured = {name for name, record in SIGNATURES.items() if not record.comparisons}
    assert unmeasured == {"info", "serving_default"}


@pytest.mark.slow
def test_two_t5s_with_different_decoders(tmp_path):
    first, second = (checkpoints.write_folder(tmp_path / name, "t5") for name in "ab")
    weights = load_file(file := second / "model.safetensors")
    weights["decoder.final_layer_norm.weight"] *= -1
    save_file(weights, file)
    a, b = (
        InProcess(folder, signatures=["generate", "embed"]).client(errors="return")
        for folder in (first, second)
    )
    measures = compared(a, b, ["Hi"])["measures"]
    failed = {name for name, measure in measures.items() if not measure["passed"]}
    assert failed == {"completions", "serving_default"}


@pytest.mark.slow
@pytest.mark.parametrize("head", ["TokenClassification", "QuestionAnswering", "MaskedLM"])
def test_a_token_head_is_compared(head, tmp_path):
    made = cases.recorded()[f"BertFor{head}"]
    first, second = (seeded.write_folder(tmp_path / name, made) for name in "ab")
    weights = load_file(file := second / "model.safetensors")
    own = {name: -3 * x for name, x in weights.items() if not name.startswith("bert.")}
    save_file(weights | own, file)
    a, b = (InProcess(folder).client(errors="return") for folder in (first, second))
    same, other = (compared(a, side, cases.SENTENCES[:1]) for side in (a, b))
    assert same["passed"] and other["measures"]["embeddings"]["passed"]
    failed = {name for name, measure in other["measures"].items() if not measure["passed"]}
    assert not other["passed"] and "serving_default" in failed, other["measures"]["serving_default"]


@pytest.mark.slow
def test_one_model_over_two_protocols(embedded, tmp_path):
    (file := tmp_path / "rows.csv").write_text(f"id,text\n1,Hello there\n2,{'a ' * 3000}\n")
    result = commands.succeed("compare", embedded.grpc, embedded.rest, "--dataset", file)
    assert "ids                 0 of 2 rows differ" in result.stdout
    assert "0 of 1 row past 0.01; 1 could not be compared" in result.stdout
    assert result.stdout.endswith("B is within the thresholds of A.\n")
