"""What an export says of the version before it. That one is a copy, edited to differ."""

import json
import shutil

import pytest

import tfexport
from tests.support import tiny
from tfexport.exporting.compatibility import breaking_changes

MANIFEST, EXPECTED = "assets.extra/tfexport.json", "assets.extra/reference/expected.json"


def each_vector(change):
    def edit(expected):
        for case in expected["encoder"]["texts"]:
            case["embedding"] = change(case["embedding"])

    return edit


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        (MANIFEST, lambda m: None, None),
        (MANIFEST, lambda m: m["limits"].update(max_rows=5), None),
        (MANIFEST, lambda m: m["limits"].update(max_rows=40_000), "max_rows 32,768, not 40,000"),
        (MANIFEST, lambda m: m["model"].update(context_window=2000), "context_window 1,100, not"),
        (MANIFEST, lambda m: m["encoder"].update(width=64), "the width of embed: 32, not 64"),
        (MANIFEST, lambda m: m["limits"].update(sequence_length=9), "of preprocess: 16, not 9"),
        (MANIFEST, lambda m: m["tokenizer"].update(fingerprint="x"), "or merges changed"),
        (EXPECTED, lambda e: e["ids"][3].append(1), "tokenizes differently from version 1, on 1"),
        (EXPECTED, lambda e: e["teacher_ids"][3].append(1), "other teacher ids"),
        (EXPECTED, each_vector(lambda v: [x * 1.00001 for x in v]), None),
        (EXPECTED, each_vector(lambda v: [-x for x in v]), "a cosine as low as -1.0000"),
        (EXPECTED, each_vector(lambda v: v[:8]), "of 32 values, where version 1 gives 8"),
    ],
)
def test_each_kind_of_change(tiny_report, tiny_copy, file, edit, message):
    content = json.loads((file := tiny_copy / "1" / file).read_text())
    edit(content)
    file.write_text(json.dumps(content))
    stored = json.loads((tiny_report.path / EXPECTED).read_text())
    found = breaking_changes(
        tiny_copy, tiny_report.path, tiny_report.manifest, lambda _: stored["ids"]
    )
    assert [message in change for change in found] == [True] * bool(message)


def test_other_labels_and_pooling(tiny_report, tiny_copy):
    def with_head(labels, pooling):
        content = json.loads((tiny_report.path / MANIFEST).read_text())
        content["encoder"]["sentence_pooling"] = [pooling]
        return json.dumps(content | {"classifier": {"labels": labels, "activation": "softmax"}})

    (tiny_copy / "1" / MANIFEST).write_text(with_head(["no", "yes"], "mean"))
    now = type(tiny_report.manifest).from_json(with_head(["yes", "no"], "cls"), "it")
    stored = json.loads((tiny_report.path / EXPECTED).read_text())
    pooling, labels = breaking_changes(tiny_copy, tiny_report.path, now, lambda _: stored["ids"])
    assert "['cls'], not ['mean']" in pooling and "['yes', 'no'], not ['no', 'yes']" in labels


def test_a_model_from_elsewhere_is_compared_by_its_signatures(tiny_report, toy_out, tmp_path):
    shutil.copytree(toy_out / "2", tmp_path / "2")
    lost, outputs = breaking_changes(tmp_path, tiny_report.path, tiny_report.manifest, None)
    assert "lacks signatures that version 2 has: echo, lone" in lost
    assert outputs.endswith("lacks outputs of serving_default that version 2 has: version.")


@pytest.mark.slow
def test_a_tokenizer_on_top_of_a_model_is_refused(tiny_copy):
    with pytest.raises(tfexport.VerificationError) as refusal:
        tfexport.export(tiny.tokenizer(), tiny_copy, max_text_bytes=200, require_compatible=True)
    assert "lacks signatures that version 1 has: embed, generate" in str(refusal.value)
    assert "serving_default that version 1 has: completion" in str(refusal.value)
    assert [path.name for path in tiny_copy.iterdir()] == ["1"]
