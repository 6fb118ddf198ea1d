"""Whole exports of real task models, beside what scripts/record_tasks.py recorded."""

import json
import shlex
import subprocess
from functools import partial

import openai
import pytest

import tfexport
from tests.support import bad_requests, commands, task_parity
from tests.support import task_cases as cases
from tests.support.encoders import assert_close

pytestmark = pytest.mark.slow

# The arguments of `tfexport call`, and a part of what it prints.
CALLS = {
    cases.NER: (["tag", cases.SENTENCES[0]], "in [London](LOC 1.00)."),
    cases.SQUAD: (["answer", "Where?", "--text-pair", cases.SENTENCES[0]], "in [London](0."),
    cases.MASKED_LM: (["fill_mask", "The capital of France is [MASK]."], "paris 0."),
    cases.RERANKER: (["rerank", cases.QUERY, *cases.SENTENCES[:2], "--top-n", "1"], "#1  🤦 Zoë"),
    cases.EMBEDDERS[0]: (["chunks", "One. Two.", "--max-tokens", "2"], '{"start": 0, "end": 4}'),
    cases.EMBEDDERS[1]: (["encode", cases.SENTENCES[0], "--truncate-dim", "1"], "[0.0264"),
}


@pytest.mark.parametrize("repo", CALLS)
def test_a_real_model(repo, task_server):
    (ways,) = (model for model in task_server.models if model["name"] == cases.SERVED[repo])
    for protocol in ("grpc", "rest"):
        with tfexport.Client(ways[protocol], timeout=600) as client:
            task_parity.check(client, cases.recorded()[repo])
    arguments, wanted = CALLS[repo]
    assert wanted in commands.succeed("call", ways["rest"], *arguments).stdout
    printed = subprocess.run(shlex.split(ways["curl"]), capture_output=True, check=True).stdout
    assert json.loads(printed)["predictions"][0]["error"] == ""


@pytest.mark.parametrize(
    "address",
    ["ner tag", "ner tag_document", "squad answer", "squad answer_document", "embedder encode"],
)
def test_bad_requests(address, task_server):
    name, signature = address.split()
    with tfexport.Client(f"grpc://127.0.0.1:{task_server.port}/{name}") as client:
        bad_requests.check(client, signature)


def test_show_leads_to_encode(task_server):
    assert "call encode" in commands.succeed("show", f"{task_server.rest[:-3]}embedder").stdout


def test_embeddings_and_reranking_through_the_gateway(task_server):
    targets = (f"grpc://127.0.0.1:{task_server.port}/{name}" for name in ("embedder", "reranker"))
    made, ranking = (
        cases.recorded()[cases.EMBEDDERS[0]],
        cases.recorded()[cases.RERANKER]["ranking"],
    )
    # As at OpenAI, an empty text is refused.
    pairs = zip(made["texts"], made["embeddings"][0][1], strict=True)
    texts, wanted = zip(*(pair for pair in pairs if pair[0]), strict=True)
    with commands.gateway(*targets) as gateway:
        create = partial(gateway.client.embeddings.create, model="embedder", input=list(texts))
        # Without a format, the client asks for base64.
        for asked in ({}, {"encoding_format": "float"}):
            reply = create(**asked, extra_body={"truncate": True})
            assert_close([row.embedding for row in reply.data], list(wanted))
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            create(input=cases.DOCUMENT)
        documents = [*cases.SENTENCES[:-1], cases.DOCUMENT]
        body = {"model": "reranker", "query": cases.QUERY, "documents": documents, "top_n": 3}
        results = gateway.client.post("/rerank", body=body, cast_to=object)["results"]
    assert [(x["index"], x["document"]["text"]) for x in results] == [
        (index, documents[index]) for index, _ in ranking[:3]
    ]
    assert_close([x["relevance_score"] for x in results], [score for _, score in ranking[:3]])
