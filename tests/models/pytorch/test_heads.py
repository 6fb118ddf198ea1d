"""Each kind of head on a model that the tuned graph lacks, beside its library's own answer."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer, pipeline

import tfexport
from tests.support import gateways, model_types
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tests.support.traced_parity import TEXTS

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.usefixtures("no_subprocess")]

LONG = "The fox ran over the hill. " * 30
CLASSIFIER = "AutoModelForSequenceClassification"
# These are the built-in architectures in Text Embeddings Inference's list of supported models.
TEI_ENCODERS = ["bert", "camembert", "distilbert", "gte", "modernbert", "mpnet", "nomic_bert"]
TEI_ENCODERS += "roberta", "xlm-roberta", "deberta-v2"
TEI_DECODERS = ["llama", "mistral", "qwen2", "qwen3"]


def output_of(model, folder, *texts):
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, truncation=True, return_tensors="pt")
    with torch.no_grad():
        return model(**inputs)


@pytest.mark.parametrize(
    "name, kind, classes", [("deberta-v2", "masked", 3), ("qwen3", "causal", 1)]
)
@pytest.mark.rotating(2)
def test_classes_regression_and_pairs(name, kind, classes, tmp_path):
    model = model_types.write_folder(tmp_path, name, kind, CLASSIFIER, num_labels=classes)
    client = (ours := InProcess(tmp_path)).client()
    texts = [*TEXTS, LONG]
    rows = client.classify(texts)
    assert [row.truncated for row in rows] == [False, False, False, True]
    assert_close([x.logits for x in rows], [output_of(model, tmp_path, x).logits[0] for x in texts])
    wanted = [output_of(model, tmp_path, x, "Is it so?").logits[0] for x in texts]
    assert_close([x.logits for x in client.classify_pair(texts, ["Is it so?"] * 4)], wanted)
    assert ours.verify() == "transformers"


@pytest.mark.rotating(2)
def test_entities(tmp_path):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    tagger = "AutoModelForTokenClassification"
    model_types.write_folder(tmp_path, "electra", "masked", tagger, id2label=labels)
    wanted = pipeline("ner", str(tmp_path), aggregation_strategy="simple")(TEXTS)
    rows = (ours := InProcess(tmp_path)).client().entities(TEXTS)
    assert any(wanted)
    assert [[(x.label, x.start, x.end) for x in row] for row in rows] == [
        [(x["entity_group"], x["start"], x["end"]) for x in row] for row in wanted
    ]
    ours.verify()


@pytest.mark.rotating(2)
def test_answers(tmp_path):
    model = model_types.write_folder(tmp_path, "albert", "masked", "AutoModelForQuestionAnswering")
    (row,) = (ours := InProcess(tmp_path)).client().answer(["Who left?"], TEXTS[-1:])
    output = output_of(model, tmp_path, "Who left?", TEXTS[-1])
    encoding = AutoTokenizer.from_pretrained(tmp_path)("Who left?", TEXTS[-1])
    inside = [i for i, text in enumerate(encoding.sequence_ids()) if text == 1]
    start, end = max(
        ((i, j) for i in inside for j in inside if i <= j < i + 15),
        key=lambda x: output.start_logits[0, x[0]] + output.end_logits[0, x[1]],
    )
    assert row.start <= encoding.token_to_chars(start).end
    assert row.end >= encoding.token_to_chars(end).start
    assert row.answer == TEXTS[-1][row.start : row.end] != ""
    ours.verify()


@pytest.mark.rotating(2)
def test_electras_discriminator_is_an_encoder(tmp_path):
    model = model_types.write_folder(tmp_path, "electra", "masked", "AutoModelForPreTraining")
    (row,) = InProcess(tmp_path).client().inspect(TEXTS[-1:])
    assert_close(row.token_embeddings, output_of(model.electra, tmp_path, TEXTS[-1])[0][0])


def embedder(home, name, kind, *later, **changes):
    model_types.write_folder(home / "body", name, kind, "AutoModel", **changes)
    pooling = "mean" if kind == "masked" or later else "lasttoken"
    stack = modules.Transformer(str(home / "body")), modules.Pooling(32, pooling), *later
    model = SentenceTransformer(modules=[*stack, modules.Normalize()], prompts={"query": "Find: "})
    model.save(str(home / "source"), create_model_card=False)
    return model


def assert_embeds_as(model, ours):
    texts = [*TEXTS, LONG]
    assert_close(ours.client().encode(texts, "query"), model.encode(texts, prompt_name="query"))
    ours.verify("encode")


@pytest.mark.rotating(7)
@pytest.mark.parametrize("name", TEI_ENCODERS + TEI_DECODERS)
def test_an_embedder(name, tmp_path):
    model = embedder(tmp_path, name, "masked" if name in TEI_ENCODERS else "causal")
    assert_embeds_as(model, InProcess(tmp_path / "source"))


@pytest.mark.rotating(2)
def test_embedding_gemma_with_pickled_weights(tmp_path):
    dense = modules.Dense(32, 48, bias=False, activation_function=torch.nn.Identity())
    model = embedder(tmp_path, "gemma3_text", "causal", dense, use_bidirectional_attention=True)
    for folder, module in (("source", model[0].auto_model), ("source/2_Dense", dense)):
        (tmp_path / folder / "model.safetensors").unlink()
        torch.save(module.state_dict(), tmp_path / folder / "pytorch_model.bin")
    assert_embeds_as(model, InProcess(tmp_path / "source"))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_a_pickle_that_holds_code_is_refused_and_never_run(tmp_path):
    model = model_types.write_folder(tmp_path, "xlm-roberta", "masked", "AutoModel")
    (tmp_path / "model.safetensors").unlink()
    torch.save(
        model.state_dict() | {"x": Payload(tmp_path / "ran")}, tmp_path / "pytorch_model.bin"
    )
    with pytest.raises(tfexport.TfexportError, match=r"pytorch_model\.bin"):
        InProcess(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_splade(name, tmp_path):
    model_types.write_folder(tmp_path / "body", name, "masked")
    model = SparseEncoder(str(tmp_path / "body"))
    model.save(str(tmp_path / "source"), create_model_card=False)
    texts = [*TEXTS, LONG]
    rows = (ours := InProcess(tmp_path / "source")).client().encode_sparse(texts)
    wanted = model.encode(texts, convert_to_sparse_tensor=False).numpy()
    for row, vector in zip(rows, wanted, strict=True):
        assert row.indices == np.flatnonzero(vector).tolist()
        assert_close(row.values, vector[row.indices])
    ours.verify("encode_sparse", "serving_default")

    with gateways.serving(gateways.backend_of(ours)) as gateway:
        (entries,) = gateway.post("/embed_sparse", inputs=TEXTS[0]).json()
        assert [x["index"] for x in entries] == rows[0].indices
        assert gateway.post("/embed_sparse", inputs=LONG).status == 400


@pytest.mark.rotating(2)
def test_a_reranker_that_reads_the_next_token(tmp_path):
    model_types.write_folder(body := tmp_path / "body", "qwen3", "causal", vocab_size=386)
    tokenizer = AutoTokenizer.from_pretrained(body)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = (
        "<s>Judge.\n{% for m in messages %}<{{ m.role }}>: {{ m.content }}\n{% endfor %}</s>Well:"
    )
    tokenizer.save_pretrained(body)
    model = CrossEncoder(str(body), prompts={"query": "Find it."}, default_prompt_name="query")
    model.save(str(source := tmp_path / "source"), create_model_card=False)
    assert "LogitScore" in (source / "modules.json").read_text()

    documents = [*TEXTS, LONG]
    wanted = model.predict([("Who left?", text) for text in documents])
    rows = (ours := InProcess(source)).client().rerank("Who left?", documents)
    assert [row.index for row in rows] == np.argsort(-wanted).tolist()
    assert_close([row.score for row in rows], -np.sort(-wanted))
    ours.verify("classify_pair")


@pytest.mark.parametrize(
    "name", [None, pytest.param("cross-encoder/nli-deberta-v3-xsmall", marks=pytest.mark.large)]
)
def test_zero_shot(name, tmp_path):
    if name is None:
        # This is laid out as bart-large-mnli is.
        names = dict(enumerate(["contradiction", "neutral", "entailment"]))
        classes = {"id2label": names, "label2id": {label: id_ for id_, label in names.items()}}
        model_types.write_folder(name := str(tmp_path), "bart", "seq2seq", CLASSIFIER, **classes)
    labels = ["travel", "cooking", "sport"]
    texts = ["We flew to Zürich for a week.", "Stir the sauce. " * 200]
    ours = InProcess(name)
    classifier, client = pipeline("zero-shot-classification", name), ours.client()
    for options in ({}, {"multi_label": True, "hypothesis_template": "It is about {}."}):
        rows, wanted = (
            client.zero_shot(texts, labels, **options),
            classifier(texts, labels, **options),
        )
        assert [row.labels for row in rows] == [x["labels"] for x in wanted]
        assert_close([row.scores for row in rows], [x["scores"] for x in wanted])
    with pytest.raises(tfexport.InputError, match="hypothesis_template"):
        client.zero_shot(texts, labels, "{0.__class__}")

    with gateways.serving(gateways.backend_of(ours)) as gateway:
        asked = options | {"candidate_labels": "travel, cooking, sport"}
        reply = gateway.post("/zero_shot", inputs=texts[0], parameters=asked).json()
        assert (reply["sequence"], reply["labels"]) == (texts[0], wanted[0]["labels"])
        assert_close(reply["scores"], wanted[0]["scores"])
