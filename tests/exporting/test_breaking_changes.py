"""What an export says of the version before it. That one is a copy, edited to differ."""

import json
import shutil

import pytest

import tfexport
from tests.support import tiny
from tfexport.exporting.breaking_changes import changes_since_last, require_allowed
from tfexport.format.export_options import ExportOptions
from tfexport.format.manifest import Manifest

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
def test_changes_that_break_no_caller(tiny_report, tiny_copy, file, edit, message):
    content = json.loads((file := tiny_copy / "1" / file).read_text())
    edit(content)
    file.write_text(json.dumps(content))
    stored = json.loads((tiny_report.path / EXPECTED).read_text())
    found = changes_since_last(
        tiny_copy, tiny_report.path, tiny_report.manifest, lambda _: stored["ids"]
    )
    assert [message in change.text for change in found] == [True] * bool(message)
    # Each of these comes of retraining a language model, or of options that were asked for.
    require_allowed(found, ExportOptions())
    if message:
        with pytest.raises(tfexport.VerificationError, match="Leave out --require-compatible"):
            require_allowed(found, ExportOptions(require_compatible=True))


def test_other_labels_and_pooling(tiny_report, tiny_copy):
    def with_head(labels, pooling):
        content = json.loads((tiny_report.path / MANIFEST).read_text())
        content["encoder"]["sentence_pooling"] = [pooling]
        classifier = {"labels": labels, "activation": "softmax", "looks_trained": True}
        return json.dumps(content | {"classifier": classifier})

    (tiny_copy / "1" / MANIFEST).write_text(with_head(["no", "yes"], "mean"))
    now = type(tiny_report.manifest).from_json(with_head(["yes", "no"], "cls"), "it")
    stored = json.loads((tiny_report.path / EXPECTED).read_text())
    pooling, labels = changes_since_last(tiny_copy, tiny_report.path, now, lambda _: stored["ids"])
    assert "['cls'], not ['mean']" in pooling.text and not pooling.breaks
    assert "['yes', 'no'], not ['no', 'yes']" in labels.text and labels.breaks
    with pytest.raises(tfexport.VerificationError, match=r"(?s)the labels.*--allow-breaking"):
        require_allowed([pooling, labels], ExportOptions())
    require_allowed([pooling, labels], ExportOptions(allow_breaking=True))


def test_a_model_from_elsewhere_is_compared_by_its_signatures(tiny_report, toy_out, tmp_path):
    shutil.copytree(toy_out / "2", tmp_path / "2")
    lost, outputs = changes_since_last(tmp_path, tiny_report.path, tiny_report.manifest, None)
    assert "lacks signatures that version 2 has: echo, lone" in lost.text
    assert outputs.text.endswith("lacks outputs of serving_default that version 2 has: version.")
    assert lost.breaks and outputs.breaks


@pytest.mark.parametrize(
    ("model", "kind", "output", "breaks"),
    [("embedder", "encode", "embedding", True), ("classifier", "texts", "embedding", False)],
)
def test_new_weights_break_only_an_embedders_callers(stored, tmp_path, model, kind, output, breaks):
    folder = stored / model / "1"
    content = json.loads((folder / EXPECTED).read_text())
    for case in content["encoder"][kind]:
        case[output] = case[output][::-1]
    (shutil.copytree(folder, tmp_path / "1") / EXPECTED).write_text(json.dumps(content))
    found = changes_since_last(tmp_path, folder, Manifest.read(folder), lambda _: content["ids"])
    assert [(f"gives another {output}" in x.text, x.breaks) for x in found] == [(True, breaks)]


@pytest.mark.slow
def test_a_tokenizer_on_top_of_a_model_is_refused(tiny_copy):
    with pytest.raises(tfexport.VerificationError) as refusal:
        tfexport.export(tiny.tokenizer(), tiny_copy, signatures=["tokenize"])
    assert "lacks signatures that version 1 has: align, align_ids" in str(refusal.value)
    assert "serving_default that version 1 has: completion" in str(refusal.value)
    assert [path.name for path in tiny_copy.iterdir()] == ["1"]
