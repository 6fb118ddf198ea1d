"""LangChain, LlamaIndex and lm-evaluation-harness, unmodified, before real models."""

import json
from typing import Literal

import pydantic
import pytest

from tests.support import commands

pytestmark = pytest.mark.frameworks

# LlamaIndex asks for these two unless it is told otherwise.
CHAT, EMBEDDER = "gpt-3.5-turbo", "text-embedding-ada-002"


@pytest.fixture(scope="module")
def url(smol_out, retrieval_outs):
    targets = smol_out, smol_out, retrieval_outs["embedder"]
    names = "--name", "smollm2", "--name", CHAT, "--name", EMBEDDER
    with commands.gateway(*targets, *names, "--truncate") as gateway:
        yield gateway.url


class Capital(pydantic.BaseModel):
    """A country's capital."""

    city: Literal["Oslo", "Paris", "Bern"]
    is_in_europe: bool


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output(url, method):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="smollm2", base_url=url, api_key="none", temperature=0)
    asked = model.with_structured_output(Capital, method=method)
    assert asked.invoke("What is the capital of France?").city == "Paris"


def test_llamaindexs_default_index_and_query(url, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    from llama_index.core import Document, VectorStoreIndex

    texts = ["The ferry to Oslo leaves at seven.", "Cats sleep a lot. " * 150, "Bread is baked."]
    index = VectorStoreIndex.from_documents([Document(text=text) for text in texts])
    response = index.as_query_engine().query("When does the ferry to Oslo leave?")
    assert response.source_nodes[0].text == texts[0] and str(response).strip()


def test_lm_evaluation_harness_scores_as_on_transformers(url, tmp_path):
    import lm_eval

    cities = {"France": "Paris", "Norway": "Oslo", "Peru": "Lima", "Laos": "Vientiane"}
    cities |= {"Palau": "Ngerulmud", "Australia": "Canberra"}
    rows = [{"country": x, "city": city, "index": i} for i, (x, city) in enumerate(cities.items())]
    (file := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}}
    shared |= {"test_split": "test", "doc_to_text": "The capital of {{country}} is"}
    choosing = {"task": "choose", "output_type": "multiple_choice", "doc_to_target": "index"}
    choosing |= {"doc_to_choice": list(cities.values()), "metric_list": [{"metric": "acc"}]}
    writing = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{city}}"}
    writing["generation_kwargs"] = {"until": [".", ","], "max_gen_toks": 10, "do_sample": False}
    writing["metric_list"] = [{"metric": "exact_match"}]

    def evaluate(model, arguments, tasks, **options):
        found = lm_eval.simple_evaluate(model, arguments, [shared | x for x in tasks], **options)
        scores = {
            k: v.get("acc,none", v.get("exact_match,none")) for k, v in found["results"].items()
        }
        return scores, [sample["filtered_resps"] for sample in found["samples"]["write"]]

    ours = {"model": CHAT, "tokenizer": commands.SMOL, "base_url": f"{url}/completions"}
    theirs = {"pretrained": commands.SMOL, "dtype": "float32"}
    wanted = evaluate("hf", theirs, [choosing, writing], device="cpu")
    assert evaluate("local-completions", ours, [choosing, writing]) == wanted
    assert wanted[0]["choose"] > 0.5

    ours = {"model": CHAT, "base_url": f"{url}/chat/completions"}
    wanted = evaluate("hf", theirs, [writing], device="cpu", apply_chat_template=True)
    assert evaluate("local-chat-completions", ours, [writing], apply_chat_template=True) == wanted
