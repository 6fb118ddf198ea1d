"""The routes for each kind of model, beside what Transformers gave for it."""

import pytest

from tests.support import gateways, seeded
from tests.support import task_cases as cases
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess

pytestmark = pytest.mark.slow

RECIPES = {
    "classifier": seeded.recorded()["bert_pairs"],
    "reranker": cases.recorded()["reranker"],
    "embedder": cases.recorded()["like_bge"],
    "tagger": cases.recorded()["BertForTokenClassification"],
    "reader": cases.recorded()["BertForQuestionAnswering"],
    "masks": cases.recorded()["BertForMaskedLM"],
}


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    models = {name: InProcess(seeded.write_folder(home / name, x)) for name, x in RECIPES.items()}
    models["headless"] = InProcess(home / "embedder", backbone_only=True)
    return [gateways.backend_of(model, name) for name, model in models.items()]


@pytest.fixture(scope="module")
def post(backends):
    with gateways.serving(*backends) as gateway:
        yield gateway.post


def test_classes_in_the_shapes_of_vllm_and_tei(post):
    texts, (pair, *_) = RECIPES["classifier"]["texts"], RECIPES["classifier"]["pairs"]
    given = {"model": "classifier", "truncate": True}
    data = post("/classify", input=[x["text"] for x in texts], **given).json()["data"]
    assert [row["label"] for row in data] == [case["label"] for case in texts]
    assert_close([row["probs"] for row in data], [case["probabilities"] for case in texts])

    both = [pair["text"], pair["text_pair"]]
    alone = post("/predict", inputs=both, **given).json()
    assert alone[0]["label"] == pair["label"]
    assert_close([x["score"] for x in alone], sorted(pair["probabilities"], reverse=True))
    batch = post("/predict", inputs=[both, [texts[0]["text"]]], raw_scores=True, **given).json()
    assert_close([row[0]["score"] for row in batch], [max(x["logits"]) for x in (pair, texts[0])])
    assert post("/predict", inputs=["a", "b", "c"], **given).status == 400


def test_entities_answers_and_masks(post):
    made = RECIPES["tagger"]
    options = {"aggregation_strategy": "first", "stride": made["overlap"]}
    rows = post("/entities", model="tagger", inputs=made["texts"], parameters=options).json()
    found = [[[x["entity_group"], x["start"], x["end"]] for x in row] for row in rows]
    assert found == [[entity[:3] for entity in row] for row in made["first"]]

    case = RECIPES["reader"]["answers"][0]
    asked = {name: case[name] for name in ("question", "context")}
    options = {"doc_stride": RECIPES["reader"]["overlap"]}
    reply = post("/answer", model="reader", inputs=asked, parameters=options).json()
    assert_close([reply[name] for name in ("start", "end", "score")], case["never"])

    case = RECIPES["masks"]["masks"][0]
    reply = post("/fill_mask", model="masks", inputs=case["text"]).json()
    assert [x["token"] for x in reply] == case["top_ids"][0]


@pytest.mark.parametrize(
    ("path", "body", "served"),
    [
        ("/v1/embeddings", {"input": "a"}, {"embedder"}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, {"reranker"}),
        ("/classify", {"input": "a"}, {"classifier", "reranker"}),
        ("/entities", {"inputs": "a"}, {"tagger"}),
        ("/v1/completions", {"prompt": "a"}, set()),
    ],
)
def test_a_route_serves_only_a_model_whose_task_it_is(post, backends, path, body, served):
    replies = {backend.name: post(path, model=backend.name, **body) for backend in backends}
    assert {name for name, reply in replies.items() if reply.status == 200} == served
    refusals = (reply.json()["error"]["code"] for reply in replies.values() if reply.status != 200)
    assert set(refusals) == {"unsupported_model"}


def test_truncate_sets_the_default(post, backends):
    body = {"model": "embedder", "input": cases.DOCUMENT}
    assert post("/v1/embeddings", **body).json()["error"]["code"] == "context_length_exceeded"
    with gateways.serving(*backends, truncate=True) as lenient:
        assert lenient.post("/v1/embeddings", **body).status == 200
        assert lenient.post("/v1/embeddings", **body, truncate=False).status == 400
