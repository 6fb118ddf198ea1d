"""Holds a `Client` to what scripts/record_tasks.py recorded."""

import json
import shlex
import subprocess

import pytest

import tfexport
from tests.support import task_cases as cases
from tests.support.encoders import assert_close


def entities(client, made):
    for how in ("simple", "first"):
        rows = client.entities(made["texts"], how, made["overlap"])
        assert any(made[how])
        for text, row, wanted in zip(made["texts"], rows, made[how], strict=True):
            assert [[x.label, x.start, x.end] for x in row] == [x[:3] for x in wanted], (how, text)
            assert [x.text for x in row] == [text[start:end] for _, start, end, _ in wanted]
            assert_close([x.score for x in row], [x[3] for x in wanted])


def answers(client, made, mode="never"):
    questions, contexts = ([x[name] for x in made["answers"]] for name in ("question", "context"))
    rows = client.answer(questions, contexts, made["overlap"])
    for row, case in zip(rows, made["answers"], strict=True):
        start, end, score = case[mode]
        assert (row.start, row.end, row.answer) == (start, end, case["context"][start:end])
        assert row.score == pytest.approx(score, abs=1e-4)


def masks(client, made):
    rows = client.fill_mask([case["text"] for case in made["masks"]])
    assert [row.truncated for row in rows] == [False, False, False, True]
    for row, case in zip(rows, made["masks"], strict=True):
        assert (row.top_ids, row.pieces) == (case["top_ids"], case["pieces"])
        assert_close(row.probabilities, case["probabilities"])


def ranking(client, made):
    documents = [*cases.SENTENCES[:-1], cases.DOCUMENT]
    rows = client.rerank(cases.QUERY, documents)
    assert [(x.index, x.document) for x in rows] == [(i, documents[i]) for i, _ in made["ranking"]]
    assert_close([row.score for row in rows], [score for _, score in made["ranking"]])
    assert [x.index for x in client.rerank(cases.QUERY, documents, top_n=2)] == [
        index for index, _ in made["ranking"][:2]
    ]


def embeddings(client, made):
    for name, wanted in made["embeddings"]:
        assert_close(client.encode(made["texts"], prompt_name=name), wanted)
    assert_close(client.encode(made["texts"][:1], truncate_dim=4), [made["truncated_to_4"]])


def check(client, made):
    kinds = {"simple": entities, "answers": answers, "masks": masks}
    kinds |= {"ranking": ranking, "embeddings": embeddings}
    (checker,) = (checker for key, checker in kinds.items() if key in made)
    checker(client, made)


def check_served(ways, made):
    """`ways` has the addresses and the curl command that `serve` announced for one model."""
    for protocol in ("grpc", "rest"):
        with tfexport.Client(ways[protocol], timeout=600) as client:
            check(client, made)
    printed = subprocess.run(shlex.split(ways["curl"]), capture_output=True, check=True).stdout
    assert json.loads(printed)["predictions"][0]["error"] == ""
