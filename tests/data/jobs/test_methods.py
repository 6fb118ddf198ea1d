"""`apply` under the names of `Client`'s methods, beside what Transformers gave."""

from contextlib import ExitStack
from dataclasses import asdict

import pytest
import tensorflow as tf

from tests.support import seeded
from tests.support import task_cases as cases
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tests.support.jobs import invoke, records, run, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    """Returns a recorded case and its client, and has any folder answer as that model."""
    (folder := tmp_path / "model").mkdir()
    (folder / "saved_model.pb").touch()
    with ExitStack() as stack:

        def opened(name):
            recipe = cases.recorded()[name]
            ours = InProcess(seeded.write_folder(tmp_path / "source", recipe))
            stack.enter_context(ours.as_every_export())
            return recipe, ours.client()

        yield opened


@pytest.fixture
def apply(tmp_path):
    def apply(name, rows, *flags, out="out"):
        dataset = write_rows(tmp_path / "rows.jsonl", rows)
        run(
            "apply", tmp_path / "model", name, "--dataset", dataset, "--out", tmp_path / out, *flags
        )
        return tmp_path / out

    return apply


def test_an_answer_comes_from_the_whole_context(model, apply):
    recipe, _ = model("BertForQuestionAnswering")
    rows = [{"question": x["question"], "text": x["context"]} for x in recipe["answers"]]
    flags = "--input-column", "text_pair=text", "--overlap", recipe["overlap"]
    *found, bad = records(apply("answer", [*rows, {"question": "Why?"}], *flags))
    for record, case in zip(found, recipe["answers"], strict=True):
        assert_close([record[name] for name in ("start", "end", "score")], case["never"])
        assert record["answer"] == case["context"][record["start"] : record["end"]]
    assert "has no 'text'" in bad["error"]


def test_entities_tags_and_chunks(model, apply, tmp_path):
    recipe, client = model("BertForTokenClassification")
    rows = [{"text": text} for text in recipe["texts"] if text.strip()]
    wanted = [x for text, x in zip(recipe["texts"], recipe["first"], strict=True) if text.strip()]
    wanted = [[entity[:3] for entity in row] for row in wanted]
    flags = "--aggregation", "first", "--overlap", recipe["overlap"]
    found = records(apply("entities", rows, *flags, "--keep", "text"))
    assert [
        [[x["label"], x["start"], x["end"]] for x in row["entities"]] for row in found
    ] == wanted
    (file,) = apply("entities", rows, *flags, "--format", "tfrecord", out="tf").glob("*.tfrecord")
    examples = [tf.train.Example.FromString(x.numpy()) for x in tf.data.TFRecordDataset(str(file))]
    starts = [list(x.features.feature["entities/start"].int64_list.value) for x in examples]
    assert starts == [[entity[1] for entity in row] for row in wanted]

    text = "Größe und Maße. " * 9
    (record,) = records(apply("tag", [{"text": text}], out="tags"))
    for name, values in asdict(client.tag([text])[0]).items():
        assert record[name] == pytest.approx(values)
    (record,) = records(apply("chunks", [{"text": text}], "--max-tokens", 20, out="chunks"))
    spans = [(x["start"], x["end"]) for x in record["chunks"]]
    assert len(spans) > 1 and [spans] == client.chunks([text], max_tokens=20)

    job = "apply", tmp_path / "model", "chunks", "--dataset", tmp_path / "rows.jsonl"
    result = invoke(*job, "--out", tmp_path / "x", "--top-n", 1)
    assert result.exit_code == 2 and "It takes --max-tokens and --overlap" in result.output


def test_each_querys_documents_are_ranked(model, apply):
    _, client = model("reranker")
    documents = ["The fox ran.", "A dog", "word " * 2000]
    rows = [{"query": "Who ran?", "documents": documents}, {"query": "a", "documents": [7]}]
    good, bad = records(apply("rerank", rows))
    wanted = client.rerank("Who ran?", documents)
    assert good["ranking"] == [asdict(x) | {"score": pytest.approx(x.score)} for x in wanted]
    assert good["truncated"] and "has a number" in bad["error"]


def test_vectors_are_cut_as_the_client_cuts_them(model, apply):
    _, client = model("like_bge")
    (record,) = records(apply("encode", [{"text": "The fox"}], "--truncate-dim", 3))
    assert_close([record["embedding"]], client.encode(["The fox"], truncate_dim=3))
