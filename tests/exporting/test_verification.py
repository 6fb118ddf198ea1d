import gzip
import hashlib
import json
import subprocess
import sys
from dataclasses import replace

import keras_hub
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.protobuf import saved_model_pb2

import tfexport
from tests.support import commands, texts, tiny
from tfexport.data.readers.selection import Selection
from tfexport.exporting import plan
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.continuations import agreed_ids
from tfexport.exporting.verification.op_audit import audit
from tfexport.exporting.verification.serving_subprocess import ServingSubprocess
from tfexport.exporting.verification.verify import check_signatures, checks_of, corpus_texts
from tfexport.format.manifest import Manifest, checksums
from tfexport.sources.references.drift import find_drift
from tfexport.sources.references.expected import Continuation, Expected


@pytest.mark.slow
def test_a_corrupted_merge_table_publishes_nothing(tmp_path, monkeypatch):
    compile_graph = plan.GraphTokenizer

    def corrupted(description, **kwargs):
        merges = tuple(pair for pair in description.model.merges if pair != (b"t", b"h"))
        model = replace(description.model, merges=merges)
        return compile_graph(replace(description, model=model), **kwargs)

    monkeypatch.setattr(plan, "GraphTokenizer", corrupted)
    tokenizer = tiny.tokenizer()
    t, h, th = (tokenizer.token_to_id(piece) for piece in ("t", "h", "th"))
    with pytest.raises(tfexport.VerificationError) as failure:
        tfexport.export(tokenizer, tmp_path / "out")
    shown = f"text:      'th'\n  export:    [{t}, {h}]\n  reference: [{th}]\nNothing was published."
    assert shown in str(failure.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_later_damage_is_named_and_shown(tiny_copy):
    file = tiny_copy / "1/saved_model.pb"
    model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    end_id = tiny.tokenizer().end_token_id
    for function in model.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            # The list of added tokens' ids. A scalar of that value may be a table's size.
            value = node.attr["value"].tensor if node.op == "Const" else None
            if value and value.int_val == [end_id] and value.tensor_shape.dim:
                value.int_val[0] = 7
    file.write_bytes(model.SerializeToString())
    result = commands.run("verify", tiny_copy)
    assert result.returncode == 1
    assert "is damaged: saved_model.pb changed" in result.stderr
    assert "text:      '<|endoftext|>'\n  export:    [7]" in result.stderr


@pytest.mark.slow
def test_verify_works_moved_and_offline_with_a_corpus(tiny_copy, tmp_path):
    moved = tiny_copy.rename(tmp_path / "it's 移動")
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(texts.prose()[:50_000], encoding="utf-16")
    empty = {name: str(tmp_path / "none") for name in ("HF_HOME", "KAGGLEHUB_CACHE", "KERAS_HOME")}
    env = empty | {"HF_HUB_OFFLINE": "1", "KERAS_BACKEND": "jax"}
    report = json.loads(
        commands.succeed("verify", moved, "--corpus", corpus, "--json", env=env).stdout
    )
    assert report["drift"] is None
    assert report["texts"] >= report["manifest"]["verification"]["texts"] + 13
    for name, digest in report["manifest"]["files"].items():
        assert hashlib.sha256((moved / "1" / name).read_bytes()).hexdigest() == digest


def test_drift_in_keras_hub_is_not_damage(tiny_report, monkeypatch):
    # As in keras-hub 0.17, where a direct call runs the graph.
    monkeypatch.delattr(keras_hub.tokenizers.BytePairTokenizer, "_tokenize_tokenizers")
    drift = find_drift(tiny_report.manifest, Expected.read(tiny_report.path))
    assert drift.startswith("The installed keras-hub")
    assert "The export is intact" in drift


def test_other_greedy_ids_fail(tiny_report, tiny_client):
    expected = Expected.read(tiny_report.path)
    next(iter(expected.continuations.values())).ids[2] += 1
    run = CheckRun(tiny_client.model.transport, tiny_report.manifest, expected)
    for name in ("serving_default", "generate", "generate_ids", "score_ids"):
        with pytest.raises(tfexport.VerificationError, match="differs from its reference"):
            checks_of(run.manifest)[name](run)


def with_manifest(folder, **changes):
    manifest = Manifest.read(folder)
    replace(manifest, **changes | {"files": checksums(folder)}).write(folder)


def test_a_newer_export_is_not_taken_for_a_damaged_one(tiny_copy):
    manifest = Manifest.read(folder := tiny_copy / "1")
    for changes in {"signatures": [*manifest.signatures, "sing"]}, {"match": "future"}:
        with_manifest(folder, **changes)
        with pytest.raises(tfexport.InputError, match=r"too old.*(sing|future).*Upgrade tfexport"):
            tfexport.verify(tiny_copy)
        manifest.write(folder)

    stored = json.loads((file := folder / "assets.extra/reference/expected.json").read_text())
    file.write_text(json.dumps(stored | {"songs": []}))
    with_manifest(folder)
    with pytest.raises(tfexport.InputError, match=r"too old.*songs.*not damaged"):
        tfexport.verify(tiny_copy)


@pytest.mark.parametrize(
    ("got", "passes"),
    [
        ([1, 2], True),
        ([1, 8, 5], True),
        ([1, 6], False),
        ([7, 2], False),
        ([1], False),
        ([1, 2, 3], False),
    ],
)
def test_a_difference_passes_only_at_a_tie(got, passes):
    wanted = Continuation(
        [0], [1, 2, 99], [0.0] * 3, runners_up=[7, 8, 3], margins=[0.5, 1e-5, 0.5]
    )
    assert (agreed_ids(wanted, got, end_ids=[99]) == got) == passes


def test_the_audit_finds_what_a_stock_server_refuses(tmp_path):
    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(text):
        size = module.table.lookup(text)
        return {
            "python": tf.py_function(len, [text], tf.int32),
            "jit": tf.function(tf.square, jit_compile=True)(size),
            "xla": xla.dynamic_update_slice(size, size, [0]),
            "ragged": tf.strings.split(text),
        }

    tf.saved_model.save(module, tmp_path, serve)
    problems = "\n".join(audit(tmp_path).problems)
    for fault in (
        "EagerPyFunc",
        "jit_compile",
        "XlaDynamicUpdateSlice",
        "MutableHashTable",
        "ragged",
    ):
        assert fault in problems


@pytest.mark.slow
def test_xla_is_really_off():
    script = (
        "import tensorflow as tf\n"
        "from tfexport.client.runtime.session import disable_xla; disable_xla()\n"
        "tf.function(tf.square, jit_compile=True)(tf.ones(2))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "XLA compilation disabled" in result.stderr


def test_every_signature_runs_on_tensorflow_2_20(gpt2_export, gpt2, other_python):
    python, folder = other_python("tf220"), gpt2_export.out / "1"
    script = (
        "from importlib.metadata import version as v; print(v('tensorflow'), v('tensorflow-text'))"
    )
    assert subprocess.check_output([python, "-c", script], text=True).count("2.20.") == 2
    with ServingSubprocess(python) as served:
        served.open(folder)
        check_signatures(served, gpt2.model.transport.manifest, Expected.read(folder), None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_corpus_reads_the_same_in_each_encoding(tmp_path, encoding):
    text = "café 你好\r\n" * 1000 + "x" * 9000
    (file := tmp_path / "corpus").write_bytes(text.encode(encoding))
    selection = Selection(reads_all_text=True, encoding=encoding if encoding == "utf-32" else None)
    assert "".join(corpus_texts(str(file), selection, 2**20)) == text


@pytest.mark.parametrize(
    ("row", "texts"),
    [({"id": "x", "text": "é\n"}, ["é\n"]), ({"q": "a", "r": ["b", 1]}, ["a", "b"])],
)
def test_a_corpus_of_json_lines_gives_its_texts_and_not_its_bytes(tmp_path, row, texts):
    (file := tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    assert list(corpus_texts(str(file), Selection(reads_all_text=True), 2**20)) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"ok\n" * 10**5 + b"caf\xe9", "Line 100001 .* is not UTF-8"), (b"", "holds no text")],
    ids=["bytes", "empty"],
)
def test_a_bad_corpus_is_explained(tiny_out, tmp_path, content, message):
    (file := tmp_path / "corpus").write_bytes(content)
    with pytest.raises(tfexport.InputError, match=message):
        tfexport.verify(tiny_out, file)
