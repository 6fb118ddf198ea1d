"""Entities, answers, masks, reranking and `encode` of tiny models, beside their recordings."""

from dataclasses import asdict

import keras_hub
import numpy as np
import pytest

from tests.support import encoders, seeded, task_parity, tiny
from tests.support import task_cases as cases
from tests.support.in_process import InProcess
from tfexport import InputError, RowError
from tfexport.cli.show_view import describe

TINY = {name: made for name, made in cases.recorded().items() if "config" in made}
TAGGER, ANSWERER, MASKED = (
    f"BertFor{head}" for head in ("TokenClassification", "QuestionAnswering", "MaskedLM")
)
SENTENCE_CONFIG = "config_sentence_transformers.json"
QUICK = (TAGGER, ANSWERER, MASKED, "unpooled_prompt", "reranker")


@pytest.fixture
def opened(tmp_path):
    def open_(name, config=None, files=None, **options):
        made = TINY[name] | {"config": TINY[name]["config"] | (config or {})}
        made["files"] = made["files"] | (files or {})
        return InProcess(seeded.write_folder(tmp_path, made), **options)

    return open_


def codes(rows):
    return [getattr(row, "code", None) for row in rows]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in TINY]
)
def test_the_recorded_answers(opened, name):
    task_parity.check((ours := opened(name)).client(), TINY[name])
    assert not ours.manifest.left_out
    ours.verify("serving_default", "tag_document", "answer_document", "fill_mask", "encode")


def test_no_answer_is_for_models_that_know_it(opened, tmp_path):
    made = TINY[name := f"Distil{ANSWERER}"]
    assert any(case["allow"] != case["never"] for case in made["answers"])
    (tmp_path / "README.md").write_text("---\ndatasets:\n- rajpurkar/squad_v2\n---\n")
    task_parity.answers(opened(name).client(), made, "allow")
    assert not opened(name, no_answer="never").manifest.token_head.no_answer
    (tmp_path / "README.md").write_text("---\ndatasets: [squad\n---\nIt fails on squad_v2.")
    assert not opened(name).manifest.token_head.no_answer
    assert opened(name, {"_name_or_path": "org/bert-squad2"}).manifest.token_head.no_answer


def test_one_window_says_that_it_cut(opened):
    made, ours = TINY[ANSWERER]["answers"], opened(ANSWERER)
    reply = ours.ask(
        "answer", [x["question"] for x in made], text_pair=[x["context"] for x in made]
    )
    assert reply["truncated"].any() and not reply["truncated"].all()
    for case, answer in zip(made, reply["answer"], strict=True):
        assert answer.decode() == case["context"][slice(*case["first_window"][:2])]
    long = "why " * 20
    rows = ours.client(errors="return").answer([long, long, "a", b"\xff"], [long, "a", "", "a"])
    assert codes(rows) == ["question_too_long", None, None, "invalid_utf8"]
    assert asdict(rows[2]) == {"answer": "", "start": 0, "end": 0, "score": 0}


def test_tags_are_in_characters(opened):
    ours, text = opened(TAGGER, labels=list("abcde")), "🤦 zoë " + "a " * 40
    tags, bad = ours.client(errors="return").tag([text, b"\xff"])
    assert [text[a:b] for a, b in zip(tags.start, tags.end, strict=True)][:3] == ["🤦", "zoë", "a"]
    assert tags.truncated and len(tags.label_id) == 30 and bad.row == 1
    assert ours.manifest.token_head.labels == list("abcde")
    assert ours.ask("tag_document", ["a"], overlap=-1)["error"][0].startswith(b"invalid_option")


def test_no_mask_is_lost(opened):
    rows = opened(MASKED).client(errors="return").fill_mask(["a", "a " * 40 + "[MASK]", "[MASK]"])
    assert codes(rows) == ["no_mask", "mask_past_window", None]


@pytest.mark.parametrize("graph", ["tuned", "traced"])
def test_a_keras_masked_lm_whose_tokenizer_reads_masks_as_text(graph):
    parts = encoders.classifier(parse_special=False)
    preprocessor = keras_hub.models.BertMaskedLMPreprocessor(parts.preprocessor.tokenizer, 16)
    task = tiny.randomized(keras_hub.models.BertMaskedLM(parts.backbone, preprocessor))
    words = ["[CLS]", "the", "[MASK]", "[MASK]", "film", "[SEP]"]
    ids = np.array([[encoders.VOCABULARY.index(word) for word in words]])
    given = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": ids > 0}
    logits = np.array(task(given | {"mask_positions": np.array([[2, 3]])}))[0]
    ours = InProcess(task, graph=graph)
    _, row = ours.client(errors="return").fill_mask(["", "the [MASK][MASK] film"])
    assert row.top_ids == np.argsort(-logits)[:, :5].tolist()
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    encoders.assert_close(row.probabilities, -np.sort(-chances)[:, :5])


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (TAGGER, {"config": {"architectures": ["BertForMultipleChoice"]}}, "no signature"),
        (TAGGER, {"config": {"architectures": [MASKED]}}, "no weights"),
        (TAGGER, {"config": {"architectures": [ANSWERER]}}, "no weights"),
        (MASKED, {"special_tokens": "text"}, "plain text"),
        ("like_bge", {"files": {SENTENCE_CONFIG: {"model_type": "CrossEncoder"}}}, "CrossEncoder"),
        (
            TAGGER,
            {"match": "preset", "files": {"tokenizer_config.json": {"do_lower_case": True}}},
            "--match original",
        ),
        (
            "like_bge",
            {"files": {"sentence_bert_config.json": {"processing_kwargs": {"a": 1}}}},
            "sets",
        ),
    ],
)
def test_a_head_that_cannot_be_served_stops_the_export(opened, name, changes, reason):
    with pytest.raises(InputError, match=f"cannot be served, since .*{reason}.*--backbone-only"):
        opened(name, **changes)
    manifest = opened(name, **changes, backbone_only=True).manifest
    assert manifest.left_out and manifest.default_signature == "embed"
    assert describe(manifest).keys().isdisjoint({"Reranking", "Entities", "Answers", "Masks"})


def test_sentence_embedding_is_only_given_where_it_is_right(opened):
    ours, made = opened("like_bge"), TINY["like_bge"]
    found = ours.ask("embed", made["texts"])["sentence_embedding"]
    encoders.assert_close(found, made["embeddings"][0][1])
    with pytest.raises(RowError, match="one of query, document, passage"):
        ours.client().encode(["a"], prompt_name="Query")
    with pytest.raises(InputError, match="from 1 to 32"):
        ours.client().encode(["a"], truncate_dim=33)


def test_a_random_masked_lm_head_is_not_served():
    parts = encoders.classifier()
    preprocessor = keras_hub.models.BertMaskedLMPreprocessor(parts.preprocessor.tokenizer, 16)
    task = keras_hub.models.BertMaskedLM(parts.backbone, preprocessor)
    with pytest.raises(InputError, match=r"untrained.*--backbone-only"):
        InProcess(task)
    manifest = InProcess(task, backbone_only=True).manifest
    assert list(manifest.left_out) == ["BertMaskedLM"] and not manifest.token_head


@pytest.mark.slow
def test_decoders_that_embed(opened):
    ours = opened("like_qwen3", {"tie_word_embeddings": False})
    task_parity.check(ours.client(), TINY["like_qwen3"])
    assert not ours.manifest.model and not ours.manifest.left_out
    with pytest.raises(InputError, match="is_causal=False"):
        opened("like_qwen3", {"is_causal": False})


def test_a_default_prompt_is_for_encode_alone(opened):
    assert "sentence_embedding" not in opened("unpooled_prompt").ask("embed", ["a"])


def test_what_rerank_follows_and_refuses(opened):
    linear = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    client = opened("reranker", linear).client(errors="return")
    row, bad = client.rerank(cases.QUERY, [b"\xff", cases.SENTENCES[0]])
    assert 1 / (1 + np.exp(-row.score)) == pytest.approx(
        dict(TINY["reranker"]["ranking"])[0], abs=1e-4
    )
    assert (row.index, bad.row) == (1, 0)
    with pytest.raises(InputError, match=r"activation torch\.nn\.ELU"):
        opened("reranker", {"sbert_ce_default_activation_function": "torch.nn.ELU"})


def test_labels_name_a_keras_classifiers_classes():
    task, names = tiny.randomized(encoders.classifier()), ["bad", "so, so", "good"]
    (row,) = InProcess(task, labels=names).client().classify(["good film"])
    assert row.label == names[np.argmax(task(task.preprocessor(["good film"])))]
    for options, message in (
        ({"labels": names[:2]}, "2 names, and the model has 3"),
        ({"labels": "a,b,c"}, "Give a list"),
        ({"labels": ["a", "a", "b"]}, "of its own"),
        ({"labels": names, "tokenizer_only": True}, "no classify or tag"),
        ({"no_answer": "allow"}, "answers questions"),
    ):
        with pytest.raises(InputError, match=message):
            InProcess(task, **options)
