"""Real task models, beside what scripts/record_tasks.py recorded."""

from functools import partial

import openai
import pytest

import tfexport
from tests.support import bad_requests, commands, jobs, task_parity
from tests.support import task_cases as cases
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess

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


@pytest.mark.parametrize("repo", [repo for repo in CALLS if repo not in cases.SERVED])
def test_a_real_model(repo):
    arguments, wanted = CALLS[repo]
    with InProcess(repo).as_every_export():
        task_parity.check(tfexport.Client("it"), cases.recorded()[repo])
        assert wanted in jobs.invoke("call", "it", *arguments).stdout


@pytest.mark.parametrize("repo", cases.SERVED)
def test_a_served_model(repo, retrieval_server):
    (ways,) = (model for model in retrieval_server.models if model["name"] == cases.SERVED[repo])
    task_parity.check_served(ways, cases.recorded()[repo])
    arguments, wanted = CALLS[repo]
    assert wanted in commands.succeed("call", ways["rest"], *arguments).stdout


def test_encode_takes_bad_requests_and_show_leads_to_it(retrieval_server):
    with tfexport.Client(retrieval_server.grpc) as client:
        bad_requests.check(client, "encode")
    assert "call encode" in commands.succeed("show", retrieval_server.rest).stdout


def test_embeddings_and_reranking_through_the_gateway(retrieval_server):
    targets = (model["grpc"] for model in retrieval_server.models)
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
